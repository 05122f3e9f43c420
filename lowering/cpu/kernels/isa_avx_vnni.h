// AVX-VNNI: vpdpbusd on 256-bit vectors, as on Intel's processors since Alder Lake.
//
// A tile is 3 vectors of rows (24 rows) by 4 weight rows: 12 accumulators, 3 inputs and a weight
// fit the 16 registers.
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

// Adds x * (w + 128). The caller subtracts what all-zero weights give.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) { accumulate(sums, w ^ 0x80808080u, x); }

}  // namespace qp
#endif
