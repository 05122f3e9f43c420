// AMX, on top of AVX-512 VNNI. There are eight tile registers of 16 rows x 64 bytes, and one instruction does C += A * B on three of them.
// A process must ask Linux for permission to use them. If Linux refuses, VNNI does the same work on the same layouts.
#if defined(QP_AVX512_VNNI) && defined(__AMX_INT8__) && defined(__AMX_BF16__) && !defined(QP_TILES)
#define QP_TILES
#undef QP_ISA
#define QP_ISA (qp::tiles_are_allowed() ? "amx" : "avx512_vnni")
#include <asm/unistd.h>
#include <unistd.h>

namespace qp {

inline bool tiles_are_allowed() {
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool answer = syscall(__NR_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return answer;
}

// Configures this thread's tile registers, and releases them on destruction. Other libraries may reconfigure them between our calls.
// The instructions are inline assembly, because g++ 12's intrinsics do not declare which memory they read.
struct Tiles {
  Tiles() {
    // The ldtilecfg block: palette 1, from byte 16 each tile's bytes per row (64, as uint16), and from byte 48 each tile's rows (16).
    alignas(64) static constexpr uint64_t SHAPES[8] = {1, 0, 0x0040004000400040, 0x0040004000400040, 0, 0, 0x1010101010101010, 0};
    asm volatile("ldtilecfg %0" : : "m"(SHAPES));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int T>
  QP_INLINE void clear() { asm volatile("tilezero %%tmm%c0" : : "i"(T)); }

  // load, stream and save each move one tile of 16 rows x 64 bytes. `stream` loads with a hint not to keep the data in L1.
  template <int T>
  QP_INLINE void load(const void* p, int64_t stride = 64) { asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(p), "r"(stride), "i"(T) : "memory"); }
  template <int T>
  QP_INLINE void stream(const void* p) { asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(p), "r"(64L), "i"(T) : "memory"); }
  template <int T>
  QP_INLINE void save(void* p) { asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(p), "r"(64L), "i"(T) : "memory"); }

  // SUMS[16 of N][16 of M] += W[16 of N][16 words of K] * X[16 words of K][16 of M]. A word is four int8, or two bf16.
  template <bool BF16, int SUMS, int W, int X>
  QP_INLINE void multiply() {
    if constexpr (BF16) asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(W), "i"(X));
    else asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(W), "i"(X));
  }
};

}  // namespace qp
#endif
