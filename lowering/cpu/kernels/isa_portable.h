// Any other processor: 128-bit compiler vectors and no intrinsics. The int32 sums are exact, as on the other instruction sets,
// but each int8 product takes a 32-bit multiply, so this is slower than a float matmul.
#if !defined(QP_ISA)
#define QP_ISA "portable"

namespace qp {

constexpr int LANES = 4;
constexpr uint32_t PRODUCT_OFFSET = 0;
constexpr int TILE_VECTORS = 1, TILE_COLS = 8, BLOCK_VECTORS = 4;
constexpr int DOT_ROWS = 4, DOT_COLS = 2;

typedef float vfloat __attribute__((vector_size(16)));
typedef uint32_t vbits __attribute__((vector_size(16)));
typedef int32_t vint __attribute__((vector_size(16)));
typedef uint16_t vshort __attribute__((vector_size(8)));

QP_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }

QP_INLINE vfloat widen(const int8_t* p) { return vfloat{float(p[0]), float(p[1]), float(p[2]), float(p[3])}; }

QP_INLINE vshort sign_extend(const int8_t* p) { return vshort{uint16_t(p[0]), uint16_t(p[1]), uint16_t(p[2]), uint16_t(p[3])}; }

QP_INLINE vfloat widen(const c10::Half* p) { return vfloat{float(p[0]), float(p[1]), float(p[2]), float(p[3])}; }

QP_INLINE void narrow(c10::Half* p, vfloat v) {
  QP_UNROLL for (int i = 0; i < LANES; ++i) p[i] = c10::Half(v[i]);
}

QP_INLINE void store_low_bytes(int8_t* p, vbits v) {
  QP_UNROLL for (int i = 0; i < LANES; ++i) p[i] = int8_t(v[i]);
}

QP_INLINE vbits signed_byte(vbits v, int byte) { return (vbits)((vint)(v << (24 - 8 * byte)) >> 24); }

QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) {
  QP_UNROLL for (int byte = 0; byte < 4; ++byte) sums += signed_byte(x, byte) * signed_byte(w, byte);
}

QP_INLINE void accumulate(vbits& sums, vbits x, vbits w) { dot_bytes(sums, x, w); }

}  // namespace qp
#endif
