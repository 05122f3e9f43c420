// A tile's weight rows, copied to L1, for each instruction set whose byte products never saturate.
#ifndef QP_PANEL_H
#define QP_PANEL_H

namespace qp {

struct Panel {
  alignas(64) uint32_t groups[TILE_COLS][BLOCK_K / 4];

  // Copies one weight row, and returns lanes that add up to the sum of its codes.
  QP_INLINE vbits fill(int col, const int8_t* w, int depth) {
    vbits sums[2] = {};
    for (int k = 0; k < depth; k += 4 * LANES) {
      const vbits v = load_as<vbits>(w + k);
      store(&groups[col][k / 4], v);
      std::swap(sums[0], sums[1]);  // Two chains, since one would wait on each multiply.
      if constexpr (ROW_OFFSET != 0) accumulate(sums[0], vbits{} + 0x01010101u, v);
    }
    return sums[0] + sums[1];
  }

  template <int V>
  QP_INLINE void step(vbits (&sums)[V], const vbits (&x)[V], int col, int group) const {
    const vbits w = vbits{} + groups[col][group];
    QP_UNROLL for (int v = 0; v < V; ++v) accumulate(sums[v], x[v], w);
  }

  template <int V>
  QP_INLINE void finish(vbits (&)[V], const int8_t*, int64_t, int) const {}
};

}  // namespace qp
#endif
