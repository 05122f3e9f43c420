// `tiled_sums` on AMX. A vector of rows, 64 deep, is one tile as it lies, and a tile of sums is 16 columns of TiledSums.
// Four tiles accumulate 32 rows by 32 weight rows, so each tile that is loaded serves two multiplies.
#if defined(QP_TILES) && !defined(QP_AMX_SUMS_H)
#define QP_AMX_SUMS_H

namespace qp {

// A copy of some weight rows, as adjacent tiles in L1. In place, rows that lie a multiple of 1,024 bytes apart would
// evict one another, and the last tile would reach past the weight.
struct TilePanel {
  static constexpr int COLS = 32;
  vbits lines[BLOCK_K / 64][COLS];
  int steps;
  const int8_t* ahead;  // the next panel's first row that has not been prefetched

  // Adds V vectors of rows times this panel to `totals`, and prefetches `rows_ahead` rows of the next panel.
  template <int V, class W, int64_t D>
  QP_SHARED void multiply(Tiles& tiles, Size<D> K, const int8_t* x, bool resumes, vbits* totals, int rows_ahead, Upcoming& upcoming) {
    if (resumes) tiles.load<0>(totals), tiles.load<1>(totals + 16);
    else tiles.clear<0>(), tiles.clear<1>();
    if (V == 2 && resumes) tiles.load<2>(totals + BLOCK_N), tiles.load<3>(totals + BLOCK_N + 16);
    else if (V == 2) tiles.clear<2>(), tiles.clear<3>();
    QP_LOOP for (int step = 0; step < steps; ++step, x += 64 * LANES) {
      tiles.load<4>(lines[step]), tiles.stream<6>(x), tiles.multiply<0, 4, 6>();
      tiles.load<5>(lines[step] + 16), tiles.multiply<1, 5, 6>();
      if constexpr (V == 2) tiles.stream<7>(x + K * LANES), tiles.multiply<2, 4, 7>(), tiles.multiply<3, 5, 7>();
      for (int row = 0; row < rows_ahead; ++row) prefetch<1>(ahead, row * Codes<W>::stride(K) + Codes<W>::place(64 * step));
      upcoming.fetch_row();
    }
    ahead += rows_ahead * Codes<W>::stride(K);
    tiles.save<0>(totals), tiles.save<1>(totals + 16);
    if constexpr (V == 2) tiles.save<2>(totals + BLOCK_N), tiles.save<3>(totals + BLOCK_N + 16);
  }
};

template <int64_t D, class W>
inline void amx_sums(Size<D> K, const int8_t* x, int rows, const W* w, int cols, TiledSums& out, Upcoming& upcoming) {
  constexpr int COLS = TilePanel::COLS;
  static_assert(LANES == 16 && ROW_OFFSET == 128 && BLOCK_N % COLS == 0);
  const auto at = [&](int row, int64_t k) { return w + row * Codes<W>::stride(K) + Codes<W>::place(k); };
  Tiles tiles;
  const auto room = on_heap<TilePanel>();
  TilePanel& panel = *room;
  vbits code_sums[BLOCK_N] = {};
  const int vectors = ceil_div(rows, LANES), rows_ahead = ceil_div(COLS, ceil_div(vectors, 2));
  for (int64_t k = 0; k < K; k += BLOCK_K) {
    panel.steps = std::min<int64_t>(BLOCK_K, K - k) / 64;
    for (int n = 0; n < cols; n += COLS) {
      for (int c = 0; c < COLS; ++c) {
        const W* const row = at(std::min(n + c, cols - 1), 0);
        vbits sum = code_sums[n + c];
        for (int step = 0; step < panel.steps; ++step)
          accumulate(sum, vbits{} + 0x01010101u, panel.lines[step][c] = Codes<W>::bytes(row, K, k + 64 * step, 0));
        code_sums[n + c] = sum;
      }
      panel.ahead = (const int8_t*)(n + COLS < cols ? at(n + COLS, k) : k + BLOCK_K < K ? at(0, k + BLOCK_K) : at(cols, 0));
      for (int v = 0; v < vectors; v += 2) {
        const int8_t* const first = x + (v * K + k) * LANES;
        if (v + 1 < vectors) panel.multiply<2, W>(tiles, K, first, k > 0, out.totals[v] + n, rows_ahead, upcoming);
        else panel.multiply<1, W>(tiles, K, first, k > 0, out.totals[v] + n, rows_ahead, upcoming);
      }
    }
  }
  out.set_offsets(code_sums, cols);
}

}  // namespace qp
#endif
