// The inner loops of the GEMM. Each fills the sums of one block of at most BLOCK_M rows of x and
// BLOCK_N rows of w. Past the last weight row they repeat it, and the caller ignores those columns.
// Integer lanes are unsigned: the offset of 128 may wrap them, and taking it off wraps them back.
#ifndef QP_SUMS_H
#define QP_SUMS_H

namespace qp {

using Sums = float[BLOCK_M][BLOCK_N];

struct TiledSums {
  vbits totals[BLOCK_M / LANES][BLOCK_N];  // A vector holds one column of LANES rows.
  uint32_t offsets[BLOCK_N];               // what ROW_OFFSET added to each column

  QP_INLINE vint at(int m, int n) const { return (vint)(totals[m / LANES][n] - offsets[n]); }

  // The lanes of code_sums[n] add up to the sum of weight row n.
  QP_INLINE void set_offsets(vbits* code_sums, int cols) {
    for (int n = 0; n < cols; n += LANES) store(offsets + n, ROW_OFFSET * lane_sums(code_sums + n));
  }
};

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

// One panel's pass over the rows.
struct Pass {
  Panel panel;
  int depth;
  bool resumes;
  const int8_t* ahead;  // The next panel's first weight row. The first tile fetches that panel and tallies this one.
  vbits* code_sums;
};

// Many rows: adds V vectors of rows times one panel to `totals`, a place in TiledSums.
template <int V, class W, int64_t D>
inline QP_SHARED void multiply_tile(Size<D> K, const int8_t* x, Pass& pass, vbits* totals, Upcoming& upcoming) {
  vbits sums[TILE_COLS][V] = {};
  if (K > BLOCK_K && pass.resumes)
    QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = totals[v * BLOCK_N + c];
  const int64_t groups = K > BLOCK_K ? pass.depth / 4 : K / 4;
  const int8_t* const ahead = std::exchange(pass.ahead, nullptr);
  QP_LOOP for (int64_t line = 0; line < groups; line += 16) {
    if (ahead) {
      QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) prefetch<1>(ahead, c * Codes<W>::stride(K) + Codes<W>::place(4 * line));
      pass.panel.tally(line, pass.code_sums);
    }
    upcoming.fetch_row();
    QP_LOOP for (int64_t group = line; group < line + 16; group += 4)
      QP_UNROLL for (int i = 0; i < 4; ++i) {
        vbits rows[V];
        QP_UNROLL for (int v = 0; v < V; ++v) rows[v] = load_as<vbits>(x + (v * K + 4 * (group + i)) * LANES);
        QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) pass.panel.step(sums[c], rows, c, group + i);
      }
  }
  QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) {
    pass.panel.finish(sums[c], x, K * LANES, c);
    QP_UNROLL for (int v = 0; v < V; ++v) totals[v * BLOCK_N + c] = sums[c][v];
  }
}

template <int V, class W, int64_t D>
QP_INLINE void multiply_tiles(Size<D> K, const int8_t* x, int vectors, Pass& pass, vbits* totals, Upcoming& upcoming) {
  for (; vectors >= V; vectors -= V, x += V * LANES * K, totals += V * BLOCK_N) multiply_tile<V, W>(K, x, pass, totals, upcoming);
  if constexpr (V > 1) multiply_tiles<V / 2, W>(K, x, vectors, pass, totals, upcoming);
}

template <int64_t D, class W>
inline void tiled_sums(Size<D> K, const int8_t* x, int rows, const W* w, int cols, TiledSums& out, Upcoming& upcoming) {
  const auto at = [&](int row, int64_t k) { return w + row * Codes<W>::stride(K) + Codes<W>::place(k); };
  Pass pass;
  vbits room[TILE_COLS][Codes<W>::IS_GROUPED ? BLOCK_K / sizeof(vbits) : 1];
  vbits code_sums[BLOCK_N] = {};
  const int vectors = ceil_div(rows, LANES), whole_cols = ceil_div(cols, LANES) * LANES;
  for (int64_t k = 0; k < K; k += BLOCK_K) {
    pass.depth = std::min<int64_t>(BLOCK_K, K - k), pass.resumes = k > 0;
    for (int n = 0; n < whole_cols; n += TILE_COLS) {
      for (int c = 0; c < TILE_COLS; ++c)
        pass.panel.fill(c, Codes<W>::unpacked(at(std::min(n + c, cols - 1), 0), K, k, pass.depth, room[c]), pass.depth, code_sums + n);
      const bool wraps = n + TILE_COLS >= whole_cols;
      pass.ahead = (const int8_t*)(!wraps ? at(n + TILE_COLS, k) : k + pass.depth < K ? at(0, k + pass.depth) : at(cols, 0));
      pass.code_sums = code_sums + n;
      multiply_tiles<TILE_VECTORS, W>(K, x + k * LANES, vectors, pass, out.totals[0] + n, upcoming);
    }
  }
  out.set_offsets(code_sums, cols);
}

// Dot products along K, for int8 rows: memory-bound, so the weights are read once. With AVX-512 (Zen 4 and 5),
// the hardware's prefetcher does best on short rows strictly in order, and on long ones as a few streams.
// With AVX2 (Zen 3), four streams are best at every length. Hints help neither.
struct ByteDot {
  using Vector = vbits;
  static constexpr int STEP = 4 * LANES, ROWS = FEW_ROWS;
  static constexpr int cols(int64_t k, int rows) { return LANES == 8 && rows <= 2 ? 4 : k < 2048 ? 1 : k < 8192 ? 2 : DOT_COLS; }
  static QP_INLINE vbits read(const int8_t* p) { return load_as<vbits>(p); }
  template <class W> static QP_INLINE vbits read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::bytes(row, K, k, part); }
  static QP_INLINE void add(vbits& sums, vbits x, vbits w) { dot_bytes(sums, x, w); }
  static QP_INLINE float total(vbits sums) { return float(int32_t(lane_sum(sums))); }
};

// The same for float rows, and for FP8 ones once they are widened.
// It serves any number of rows, so the order of its additions, and with
// it a row's result, does not depend on the batch.
struct FloatDot {
  using Vector = vfloat;
  static constexpr int STEP = LANES, ROWS = DOT_ROWS;
  static constexpr int cols(int64_t, int) { return DOT_COLS; }
  template <class T> static QP_INLINE vfloat read(const T* p) { return widen(p); }
  template <class W> static QP_INLINE vfloat read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::floats(row, K, k, part); }
  static QP_INLINE void add(vfloat& sums, vfloat x, vfloat w) { sums = multiply_add(x, w, sums); }
  static QP_INLINE float total(vfloat sums) { return lane_sum(sums); }
};

// The columns that go together lie far apart, so that each is a stream of its own in memory.
template <class Dot, int R, int C, int64_t D, class X, class W>
inline QP_SHARED void dot_rows(Size<D> K, const X* x, const W* w, int cols, float (*sums)[BLOCK_N]) {
  using Vector = typename Dot::Vector;
  Vector of_zeros[R] = {};
  if constexpr (std::is_same_v<Dot, ByteDot>)
    for (int64_t k = 0; k < K; k += Dot::STEP)
      QP_UNROLL for (int r = 0; r < R; ++r) Dot::add(of_zeros[r], Dot::read(x + r * K + k), Vector{});
  const int run = ceil_div(cols, C);
  for (int n = 0; n < run; ++n) {
    const W* weights[C];
    QP_UNROLL for (int c = 0; c < C; ++c) weights[c] = w + std::min(n + c * run, cols - 1) * Codes<W>::stride(K);
    Vector lanes[R][C] = {};
    constexpr int SPAN = Codes<W>::IS_GROUPED ? 64 : Dot::STEP;
    QP_LOOP for (int64_t k = 0; k < K; k += SPAN) {
      // A grouped row is read from both ends, which the hardware's prefetcher does not follow.
      QP_UNROLL for (int c = 0; Codes<W>::IS_GROUPED && c < C; ++c) __builtin_prefetch(weights[c] + Codes<W>::stride(K) + Codes<W>::place(k));
#ifdef QP_PAIRS_SATURATE
      if constexpr (Codes<W>::IS_GROUPED && std::is_same_v<Dot, ByteDot>) {
        QP_UNROLL for (int r = 0; r < R; ++r) Codes<W>::add_block(lanes[r], x + r * K + k, weights, K, k);
        continue;
      }
#endif
      QP_UNROLL for (int part = 0; part < SPAN; part += Dot::STEP) {
        Vector columns[C];
        QP_UNROLL for (int c = 0; c < C; ++c) columns[c] = Dot::read(weights[c], K, k, part);
        QP_UNROLL for (int r = 0; r < R; ++r) {
          const Vector row = Dot::read(x + r * K + k + part);
          QP_UNROLL for (int c = 0; c < C; ++c) Dot::add(lanes[r][c], row, columns[c]);
        }
      }
    }
    QP_UNROLL for (int r = 0; r < R; ++r)
      QP_UNROLL for (int c = 0; c < C; ++c) sums[r][n + c * run] = Dot::total(lanes[r][c] - of_zeros[r]);
  }
}

template <class Dot, int R, int64_t D, class X, class W>
inline void dot_sums(Size<D> K, const X* x, int rows, const W* w, int cols, float (*sums)[BLOCK_N]) {
  for (; rows >= R; rows -= R, x += R * K, sums += R) {
    if constexpr (D != GIVEN) dot_rows<Dot, R, Dot::cols(D, R)>(K, x, w, cols, sums);
    else if (Dot::cols(K, R) == Dot::cols(0, R)) dot_rows<Dot, R, Dot::cols(0, R)>(K, x, w, cols, sums);
    else dot_rows<Dot, R, Dot::cols(4096, R)>(K, x, w, cols, sums);
  }
  if constexpr (R > 1) dot_sums<Dot, R / 2>(K, x, rows, w, cols, sums);
}

}  // namespace qp
#endif
