// The inner loops of the GEMM. Each fills the sums of one block of at most BLOCK_M rows of x and
// BLOCK_N rows of w. Past the last weight row they repeat it, and the caller ignores those columns.
// Integer lanes are unsigned: the offset of 128 may wrap them, and taking it off wraps them back.
#ifndef QP_SUMS_H
#define QP_SUMS_H

namespace qp {

using Sums = float[BLOCK_M][BLOCK_N];
using TiledSums = vbits[BLOCK_M / LANES][BLOCK_N];  // A vector holds one column of LANES rows.

struct Matrix {
  const void* data;
  int64_t width, item_bytes;
};

// The block that the epilogue will touch. Its rows are too short for the hardware's prefetcher to find,
// so the multiply loop asks for them one at a time, while memory is idle.
struct Upcoming {
  std::initializer_list<Matrix> matrices;
  int64_t row, end, column;

  QP_INLINE void fetch_row() {
    if (row == end) return;
    for (const Matrix& each : matrices)
      for (int64_t byte = 0; byte < BLOCK_N * each.item_bytes; byte += 64)
        prefetch<1>((const char*)each.data, (row * each.width + column) * each.item_bytes + byte);
    ++row;
  }
};

// Many rows: adds V vectors of rows times one panel to `totals`, a place in TiledSums.
// `ahead` is the next panel's first weight row, or null when that is already on its way.
template <int V, int64_t K>
inline __attribute__((noinline)) void multiply_tile(const int8_t* x, const Panel& panel, int depth, bool resume,
                                                    const uint32_t* offsets, vbits* totals, const int8_t* ahead, Upcoming& upcoming) {
  vbits sums[TILE_COLS][V];
  QP_UNROLL for (int c = 0; c < TILE_COLS; ++c)
    QP_UNROLL for (int v = 0; v < V; ++v)
      sums[c][v] = (resume ? totals[v * BLOCK_N + c] : vbits{}) - offsets[c];
  for (int line = 0; line < depth / 4; line += 16) {
    if (ahead) QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) prefetch<1>(ahead, c * K + 4 * line);
    upcoming.fetch_row();
    _Pragma("GCC unroll 4") for (int i = 0; i < 16; ++i) {
      vbits rows[V];
      QP_UNROLL for (int v = 0; v < V; ++v) rows[v] = load_as<vbits>(x + (v * K + 4 * (line + i)) * LANES);
      QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) panel.step(sums[c], rows, c, line + i);
    }
  }
  QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) {
    panel.finish(sums[c], x, K * LANES, c);
    QP_UNROLL for (int v = 0; v < V; ++v) totals[v * BLOCK_N + c] = sums[c][v];
  }
}

template <int V, int64_t K>
QP_INLINE void multiply_tiles(const int8_t* x, int vectors, const Panel& panel, int depth, bool resume,
                              const uint32_t* offsets, vbits* totals, const int8_t* ahead, Upcoming& upcoming) {
  for (; vectors >= V; vectors -= V, x += V * LANES * K, totals += V * BLOCK_N, ahead = nullptr)
    multiply_tile<V, K>(x, panel, depth, resume, offsets, totals, ahead, upcoming);
  if constexpr (V > 1) multiply_tiles<V / 2, K>(x, vectors, panel, depth, resume, offsets, totals, ahead, upcoming);
}

template <int64_t K>
inline void tiled_sums(const int8_t* x, int rows, const int8_t* w, int cols, TiledSums& totals, Upcoming& upcoming) {
  Panel panel;
  const int vectors = ceil_div(rows, LANES), whole_cols = ceil_div(cols, LANES) * LANES;
  for (int64_t k = 0; k < K; k += BLOCK_K) {
    const int depth = std::min<int64_t>(BLOCK_K, K - k);
    for (int n = 0; n < whole_cols; n += TILE_COLS) {
      uint32_t offsets[TILE_COLS];
      for (int c = 0; c < TILE_COLS; ++c)
        offsets[c] = ROW_OFFSET * lane_sum(panel.fill(c, w + std::min(n + c, cols - 1) * K + k, depth));
      const bool wraps = n + TILE_COLS >= whole_cols;
      const int8_t* ahead = !wraps ? w + (n + TILE_COLS) * K + k : k + depth < K ? w + k + depth : w + cols * K;
      multiply_tiles<TILE_VECTORS, K>(x + k * LANES, vectors, panel, depth, k > 0, offsets, totals[0] + n, ahead, upcoming);
    }
  }
}

// Dot products along K, for int8 rows: memory-bound, so the weights are read once, strictly in
// order. The hardware's prefetcher follows that at twice the speed of interleaved rows, and hints only slow it.
struct ByteDot {
  using Vector = vbits;
  static constexpr int STEP = 4 * LANES, ROWS = FEW_ROWS, COLS = 1;
  static QP_INLINE vbits read(const int8_t* p) { return load_as<vbits>(p); }
  static QP_INLINE void add(vbits& sums, vbits x, vbits w) { dot_bytes(sums, x, w); }
  static QP_INLINE float total(vbits sums) { return float(int32_t(lane_sum(sums))); }
};

// The same for float rows, and for FP8 ones once they are widened.
// It serves any number of rows, so the order of its additions, and with
// it a row's result, does not depend on the batch.
struct FloatDot {
  using Vector = vfloat;
  static constexpr int STEP = LANES, ROWS = DOT_ROWS, COLS = DOT_COLS;
  template <class T> static QP_INLINE vfloat read(const T* p) { return widen(p); }
  static QP_INLINE void add(vfloat& sums, vfloat x, vfloat w) { sums = multiply_add(x, w, sums); }
  static QP_INLINE float total(vfloat sums) { return lane_sum(sums); }
};

// The columns that go together lie far apart, so that each is a stream of its own in memory.
template <class Dot, int R, int64_t K, class X, class W>
inline __attribute__((noinline)) void dot_rows(const X* x, const W* w, int cols, float (*sums)[BLOCK_N]) {
  using Vector = typename Dot::Vector;
  constexpr int C = Dot::COLS;
  Vector of_zeros[R] = {};
  if constexpr (std::is_same_v<Dot, ByteDot>)
    for (int64_t k = 0; k < K; k += Dot::STEP)
      QP_UNROLL for (int r = 0; r < R; ++r) Dot::add(of_zeros[r], Dot::read(x + r * K + k), Vector{});
  const int run = ceil_div(cols, C);
  for (int n = 0; n < run; ++n) {
    const W* weights[C];
    QP_UNROLL for (int c = 0; c < C; ++c) weights[c] = w + std::min(n + c * run, cols - 1) * K;
    Vector lanes[R][C] = {};
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < K; k += Dot::STEP) {
      Vector columns[C];
      QP_UNROLL for (int c = 0; c < C; ++c) columns[c] = Dot::read(weights[c] + k);
      QP_UNROLL for (int r = 0; r < R; ++r) {
        const Vector row = Dot::read(x + r * K + k);
        QP_UNROLL for (int c = 0; c < C; ++c) Dot::add(lanes[r][c], row, columns[c]);
      }
    }
    QP_UNROLL for (int r = 0; r < R; ++r)
      QP_UNROLL for (int c = 0; c < C; ++c) sums[r][n + c * run] = Dot::total(lanes[r][c] - of_zeros[r]);
  }
}

template <class Dot, int R, int64_t K, class X, class W>
inline void dot_sums(const X* x, int rows, const W* w, int cols, float (*sums)[BLOCK_N]) {
  for (; rows >= R; rows -= R, x += R * K, sums += R) dot_rows<Dot, R, K>(x, w, cols, sums);
  if constexpr (R > 1) dot_sums<Dot, R / 2, K>(x, rows, w, cols, sums);
}

}  // namespace qp
#endif
