// Arm's dot product. sdot sums four s8 x s8 products into each int32 lane, so activations need no offset.
//
// The register tile is 20 (M, 5 vectors) x 4 (N): 20 of the 32 registers are accumulators.
//
// For Graviton3, Inductor's -march names SVE and bf16 but not the dot product, which every processor with those two has.
#if !defined(QP_ISA) && defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || (defined(__ARM_FEATURE_SVE) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)))
#define QP_ISA "arm_dot"
#include <arm_neon.h>

namespace qp {

constexpr int LANES = 4;
constexpr uint32_t PRODUCT_OFFSET = 0;
constexpr int TILE_VECTORS = 5, TILE_COLS = 4, BLOCK_VECTORS = 10;
constexpr int DOT_ROWS = 6, DOT_COLS = 4;

typedef float vfloat __attribute__((vector_size(16)));
typedef uint32_t vbits __attribute__((vector_size(16)));
typedef int32_t vint __attribute__((vector_size(16)));
typedef uint16_t vshort __attribute__((vector_size(8)));

QP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) {
  return (vfloat)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

QP_INLINE vshort sign_extend(const int8_t* p) {
  uint32_t bytes;
  std::memcpy(&bytes, p, 4);
  return (vshort)vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}

QP_INLINE vfloat widen(const int8_t* p) { return (vfloat)vcvtq_f32_s32(vmovl_s16((int16x4_t)sign_extend(p))); }

QP_INLINE vfloat widen(const c10::Half* p) {
  float16x4_t halves;
  std::memcpy(&halves, p, 8);
  return (vfloat)vcvt_f32_f16(halves);
}

QP_INLINE void narrow(c10::Half* p, vfloat v) {
  const float16x4_t halves = vcvt_f16_f32((float32x4_t)v);
  std::memcpy((void*)p, &halves, 8);
}

QP_INLINE void store_low_bytes(int8_t* p, vbits v) {
  const uint16x4_t shorts = vmovn_u32((uint32x4_t)v);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(shorts, shorts));
  std::memcpy(p, &bytes, 4);
}

#ifdef __ARM_FEATURE_DOTPROD
QP_INLINE void accumulate(vbits& sums, vbits x, vbits w) {
  sums = (vbits)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)w);
}
#else
// The assembler rejects sdot under Graviton3's -march, so this emits the instruction's encoding from the register numbers.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lqp_v\\n, \\n\n"
    ".endr");
QP_INLINE void accumulate(vbits& sums, vbits x, vbits w) {
  asm(".inst 0x4e809400 | (.Lqp_%2 << 16) | (.Lqp_%1 << 5) | .Lqp_%0" : "+w"(sums) : "w"(x), "w"(w));
}
#endif

QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) { accumulate(sums, x, w); }

}  // namespace qp
#endif
