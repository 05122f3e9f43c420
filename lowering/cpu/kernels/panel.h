// A tile's weight rows, for each instruction set whose byte products never saturate. They are read where they lie.
#ifndef QP_PANEL_H
#define QP_PANEL_H

namespace qp {

struct Panel {
  const int8_t* rows[TILE_COLS];

  // Either `fill` or `tally` adds each row's codes to the lanes of its place in `code_sums`.
  QP_INLINE void fill(int col, const int8_t* w, int, vbits*) { rows[col] = w; }

  // For 16 groups. Inside the multiply loop, the wait for these weights costs nothing.
  QP_INLINE void tally(int group, vbits* code_sums) const {
    QP_UNROLL for (int c = 0; ROW_OFFSET != 0 && c < TILE_COLS; ++c)
      QP_UNROLL for (int i = 0; i < 16; i += LANES)
        accumulate(code_sums[c], vbits{} + 0x01010101u, load_as<vbits>(rows[c] + 4 * (group + i)));
  }

  template <int V>
  QP_INLINE void step(vbits (&sums)[V], const vbits (&x)[V], int col, int64_t group) const {
    const vbits w = vbits{} + load_as<uint32_t>(rows[col] + 4 * group);
    QP_UNROLL for (int v = 0; v < V; ++v) accumulate(sums[v], x[v], w);
  }

  template <int V>
  QP_INLINE void finish(vbits (&)[V], const int8_t*, int64_t, int) const {}
};

}  // namespace qp
#endif
