// Vector types and conversions for AVX2 and AVX-VNNI, which both have 256-bit vectors.
#if !defined(QP_ISA) && (defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512))
#define QP_X86_256
#include <immintrin.h>

namespace qp {

constexpr int LANES = 8;
constexpr uint32_t PRODUCT_OFFSET = 128;
constexpr int DOT_ROWS = 4, DOT_COLS = 3;

typedef float vfloat __attribute__((vector_size(32)));
typedef uint32_t vbits __attribute__((vector_size(32)));
typedef int32_t vint __attribute__((vector_size(32)));
typedef uint16_t vshort __attribute__((vector_size(16)));

QP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }

QP_INLINE vfloat widen(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
}

QP_INLINE vshort sign_extend(const int8_t* p) { return (vshort)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p)); }

QP_INLINE vfloat widen(const c10::Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }

QP_INLINE void narrow(c10::Half* p, vfloat v) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

QP_INLINE void store_low_bytes(int8_t* p, vbits v) {
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)p, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

}  // namespace qp
#endif
