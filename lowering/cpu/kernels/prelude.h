// Constants, layouts and threading that all CPU kernels share. Inductor pastes these headers in front of each kernel, and
// AOTInductor pastes all kernels into one file, hence the include guards.
//
// A GEMM is Y[M][N] = X[M][K] * W[N][K]^T. "Rows" run along M, "columns" and "weight rows" along N, and "codes" are quantized values.
// Weights are [N][K], row-major, with K a multiple of 64. Float and FP8 activations are [M][K]. int8 activations have two layouts:
//   M <= FEW_ROWS   row-major [M][K], for dot products along K;
//   M > FEW_ROWS    interleaved [M / LANES][K / 4][LANES][4], each byte holding code + ROW_OFFSET. One vector then has four values
//                   of K for each of LANES rows, and is multiplied by four broadcast weights.
#ifndef QP_PRELUDE_H
#define QP_PRELUDE_H
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>

#define QP_INLINE inline __attribute__((always_inline))
#define QP_LAMBDA __attribute__((always_inline))
// Compiles a function once for all its callers. g++ would otherwise spend seconds on a clone for each.
#ifdef __clang__
#define QP_SHARED __attribute__((noinline))
#else
#define QP_SHARED __attribute__((noinline, noclone))
#endif
#define QP_UNROLL _Pragma("GCC unroll 16")
#define QP_LOOP _Pragma("GCC unroll 1")

namespace qp {

// A task covers at most BLOCK_M rows. Along N, the dot-product GEMM steps by BLOCK_N, and the tiled GEMM by panels of PANEL_COLS.
constexpr int BLOCK_M = 256, BLOCK_N = 96, PANEL_COLS = 32;
// The epilogue gets the output in strips of at most this many rows, while a strip is still in L1.
constexpr int STRIP_ROWS = 16;

// What is known of M at compile time: FEW takes dot products, MANY takes tiles, and ANY compiles both and chooses at run time.
enum class Rows { FEW, MANY, ANY };

// A length such as K. A compiled graph fixes it at compile time. Size<DYNAMIC> holds it at run time, for code that serves every shape.
constexpr int64_t DYNAMIC = -1;
template <int64_t FIXED>
struct Size {
  constexpr operator int64_t() const { return FIXED; }
};
template <>
struct Size<DYNAMIC> {
  int64_t value;
  constexpr operator int64_t() const { return value; }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// An uninitialized T on the heap. A thread's stack may be as small as 128 KiB, so all large scratch memory goes here.
template <class T>
inline std::unique_ptr<T> on_heap() { return std::unique_ptr<T>(new T); }
template <class T>
inline std::unique_ptr<T[]> on_heap(int64_t count) { return std::unique_ptr<T[]>(count ? new T[count] : nullptr); }

// The number of threads for `work` multiply-adds. Small jobs do not repay waking threads. `limit` is Inductor's cpp.threads, or 0 for none.
inline int team_for(double work, int limit) { return work < 1e5 ? 1 : limit > 0 ? limit : omp_get_max_threads(); }

// One thread's handle on a work-stealing queue. Each thread first takes its own range of consecutive tasks, and then steals from the
// other threads' ranges. A slow thread therefore delays the team by at most one task.
struct Tasks {
  struct alignas(64) Run { int64_t next, end; };
  Run* runs;
  int team, thread, finished = 0;

  bool take(int64_t& task) {
    for (; finished < team; ++finished) {
      Run& run = runs[(thread + finished) % team];
      const bool has_more = __atomic_load_n(&run.next, __ATOMIC_RELAXED) < run.end;
      if (has_more && (task = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED)) < run.end) return true;
    }
    return false;
  }
};

// A non-owning, type-erased function reference. A function that takes one is compiled once for all its callers.
template <class... Arguments>
struct Callback {
  const void* closure;
  void (*call)(const void*, Arguments...);

  template <class F>
  Callback(const F& function) : closure(&function), call([](const void* f, Arguments... given) { (*(const F*)f)(given...); }) {}
  QP_INLINE void operator()(Arguments... given) const { call(closure, given...); }
};

// Runs `body` once on each of up to `team` threads. Between them, their calls of Tasks::take hand out the task numbers 0 to count - 1.
inline QP_SHARED void run_tasks(int64_t count, int team, Callback<Tasks&> body) {
  team = int(std::clamp<int64_t>(count, 1, team));
  if (team == 1) {
    Tasks::Run all = {0, count};
    Tasks tasks = {&all, 1, 0};
    return body(tasks);
  }
  const auto runs = on_heap<Tasks::Run>(team);
  for (int i = 0; i < team; ++i) runs[i] = {count * i / team, count * (i + 1) / team};
#pragma omp parallel num_threads(team)
  {
    Tasks tasks = {runs.get(), team, omp_get_thread_num()};
    body(tasks);
  }
}

}  // namespace qp
#endif
