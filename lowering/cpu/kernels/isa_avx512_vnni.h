// AVX-512 VNNI. vpdpbusd sums four u8 x s8 products into each int32 lane and never saturates.
//
// The register tile is 32 (M, 2 vectors) x 8 (N). It has 16 accumulators, and 10 loads feed 16 multiply-adds, so the loop is
// bound by multiply throughput alone.
#if !defined(QP_ISA) && defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
#define QP_ISA "avx512_vnni"
#define QP_AVX512_VNNI
#include <immintrin.h>

namespace qp {

constexpr int LANES = 16;
constexpr uint32_t PRODUCT_OFFSET = 128;
constexpr int TILE_VECTORS = 2, TILE_COLS = 8, BLOCK_VECTORS = 2;
constexpr int DOT_ROWS = 8, DOT_COLS = 3;

typedef float vfloat __attribute__((vector_size(64)));
typedef uint32_t vbits __attribute__((vector_size(64)));
typedef int32_t vint __attribute__((vector_size(64)));
typedef uint16_t vshort __attribute__((vector_size(32)));

QP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }

QP_INLINE vfloat widen(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
}

QP_INLINE vshort sign_extend(const int8_t* p) { return (vshort)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }

QP_INLINE vfloat widen(const c10::Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }

QP_INLINE void narrow(c10::Half* p, vfloat v) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

QP_INLINE void store_low_bytes(int8_t* p, vbits v) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)v)); }

// Assembly, because g++ 12 copies the accumulator around each use of the intrinsic.
QP_INLINE void accumulate(vbits& sums, vbits unsigned_bytes, vbits signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
}

#ifdef __AVX512BF16__
#define QP_BF16

// Adds two bf16 products to each lane.
QP_INLINE void accumulate_pairs(vbits& sums, vbits x, vbits w) { asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w)); }

// Converts to 32 bf16: the 16 lanes of `first`, then those of `second`.
QP_INLINE vbits to_bf16(vfloat first, vfloat second) { return (vbits)_mm512_cvtne2ps_pbh(second, first); }

// t - floor(t).
QP_INLINE vfloat above_floor(vfloat t) { return _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }

// v * 2^floor(t), flushed to zero for t <= -90 to stay clear of denormals.
QP_INLINE vfloat times_two_to(vfloat v, vfloat t) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(t, _mm512_set1_ps(-90), _CMP_NLE_UQ), v, t);
}
#endif

// Adds x * (w + 128), since one operand must be unsigned. The caller subtracts 128 * sum(x), which is the result for w = 0.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) { accumulate(sums, w ^ 0x80808080u, x); }

}  // namespace qp
#endif
