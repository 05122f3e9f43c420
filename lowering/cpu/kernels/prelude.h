// What the instruction sets and the kernels agree on. Inductor pastes these headers in front of
// each kernel, and AOTInductor pastes all kernels into one file, hence the guards.
//
// Weights are [N][K], row-major, with K a multiple of 64, and so are float and FP8 activations.
// int8 activations have two layouts:
//   up to FEW_ROWS rows   int8 [M][K], for dot products along K;
//   more rows             code + ROW_OFFSET, as [M / LANES][K / 4][LANES][4], so that one vector holds
//                         four bytes of each of LANES rows and meets four broadcast weights.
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
#include <type_traits>
#include <utility>

#define QP_INLINE inline __attribute__((always_inline))
#define QP_LAMBDA __attribute__((always_inline))
// One copy, however many callers: g++ would spend seconds on a clone for each.
#ifdef __clang__
#define QP_SHARED __attribute__((noinline))
#else
#define QP_SHARED __attribute__((noinline, noclone))
#endif
#define QP_UNROLL _Pragma("GCC unroll 16")
#define QP_LOOP _Pragma("GCC unroll 1")

namespace qp {

constexpr int FEW_ROWS = 4;
// A task sums BLOCK_M x BLOCK_N outputs, BLOCK_K deep at a time: the 256 KB of activations stay in
// L2 while panels of a few weight rows pass by them. Every tile width divides BLOCK_N.
constexpr int BLOCK_M = 256, BLOCK_N = 96, BLOCK_K = 1024;
// The epilogue gets this many rows at a time, while they are in L1.
constexpr int STRIP_ROWS = 16;

// What is known of M when the kernel is compiled. Code for the other case is left out.
enum class Rows { FEW, MANY, ANY };

// The length of a row. A graph's kernels know it when they are built. layer.cpp serves every length, and uses Size<GIVEN>.
constexpr int64_t GIVEN = -1;
template <int64_t FIXED>
struct Size {
  constexpr operator int64_t() const { return FIXED; }
};
template <>
struct Size<GIVEN> {
  int64_t value;
  constexpr operator int64_t() const { return value; }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// An uninitialized T on the heap. A thread's stack may be as small as 128 KiB, so all large scratch memory goes here.
template <class T>
inline std::unique_ptr<T> on_heap() { return std::unique_ptr<T>(new T); }

// Runs body(first, last) over [0, count), cut into one run for each thread. `limit` is Inductor's
// cpp.threads, and work is in multiply-adds: below the threshold, waking threads costs more.
template <class Body>
inline void parallel_runs(int64_t count, double work, int limit, const Body& body) {
  const int64_t wanted = work < 1e5 ? 1 : limit > 0 ? limit : omp_get_max_threads();
  const int threads = int(std::min(count, wanted));
  if (threads <= 1) return body(0, count);
#pragma omp parallel num_threads(threads)
  {
    const int64_t me = omp_get_thread_num(), team = omp_get_num_threads();
    body(count * me / team, count * (me + 1) / team);
  }
}

}  // namespace qp
#endif
