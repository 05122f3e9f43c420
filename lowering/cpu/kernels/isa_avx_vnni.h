// AVX-VNNI: vpdpbusd on 256-bit vectors, as on Intel's processors since Alder Lake.
//
// The register tile is 24 (M, 3 vectors) x 4 (N): 12 accumulators, 3 activation vectors and a broadcast weight fill the
// 16 registers.
#if !defined(QP_ISA) && defined(QP_X86_256) && (defined(__AVXVNNI__) || defined(QP_EMULATED_VPDPBUSD))
#define QP_ISA "avx_vnni"

namespace qp {

constexpr int TILE_VECTORS = 3, TILE_COLS = 4, BLOCK_VECTORS = 6;

// Assembly, because g++ 12 copies the accumulator around each use of the intrinsic. On a processor
// without the instruction, the tests put an emulation of it here.
QP_INLINE void accumulate(vbits& sums, vbits unsigned_bytes, vbits signed_bytes) {
#ifdef QP_EMULATED_VPDPBUSD
  sums = (vbits)QP_EMULATED_VPDPBUSD((__m256i)sums, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
}

// Adds x * (w + 128), since one operand must be unsigned. The caller subtracts 128 * sum(x), which is the result for w = 0.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) { accumulate(sums, w ^ 0x80808080u, x); }

}  // namespace qp
#endif
