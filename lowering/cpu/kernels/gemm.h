// The GEMM's outer loops: cut the output into blocks, sum each, rescale it, and hand it to the
// epilogue a strip at a time. Several weights make one wide output, side by side.
#ifndef QP_GEMM_H
#define QP_GEMM_H

namespace qp {

struct Windows;

template <class X>
struct Activations {
  const X* codes;
  const float* scales;  // Null for float rows.
  const float* row_offsets;   // Null, or a value to add to each row.
  int64_t rows;
  const Windows* windows = nullptr;  // For WindowRows.
};

template <class W, class Bias>
struct Weight {
  const W* codes;
  const float* scales;
  const Bias* bias;  // May be null.
  int64_t rows;
};

struct RowFactors {
  vfloat scales, row_offsets;
  bool has_offsets;
};

// A block's rows, as the inner loops read them.
template <class X>
struct BlockRows {
  const X* at(const Activations<X>& x, int64_t m0, int, int64_t K) { return x.codes + m0 * K; }
};

// No CPU multiplies FP8. A thread widens its rows once, for all the columns that it takes.
template <>
struct BlockRows<E4M3> {
  std::unique_ptr<vfloat[]> floats;
  const E4M3* held = nullptr;
  int room = 0;

  const float* at(const Activations<E4M3>& x, int64_t m0, int rows, int64_t K) {
    const E4M3* const first = x.codes + m0 * K;
    if (rows > room) floats.reset(new vfloat[(room = rows) * K / LANES]);
    if (std::exchange(held, first) != first)
      for (int64_t i = 0; i < rows * K / LANES; ++i) floats[i] = widen(first + i * LANES) * WIDENED_UNIT<E4M3>;
    return (const float*)floats.get();
  }
};

// One block of the output of one weight.
template <Rows ROWS, class X>
struct Block {
  static constexpr bool IS_INT8 = std::is_same_v<X, int8_t>;
  static constexpr bool TILES = IS_INT8 && ROWS != Rows::FEW, DOTS = !IS_INT8 || ROWS != Rows::MANY;
  union {
    Sums sums;
    TiledSums tiles;
  };
  alignas(64) float scales[BLOCK_N], bias[BLOCK_N];
  std::unique_ptr<vbits[]> halves;

  template <int64_t D, class Code, class W, class Bias>
  void sum(Size<D> K, const Code* x, bool tiled, int rows, const Weight<W, Bias>& w, int64_t n0, int cols, Upcoming& upcoming) {
    for (int n = 0; n < cols; n += LANES) {
      store(scales + n, widen(w.scales + n0 + n, cols - n) * WIDENED_UNIT<W>);
      store(bias + n, w.bias ? widen(w.bias + n0 + n, cols - n) : vfloat{});
    }
    const W* const codes = w.codes + n0 * Codes<W>::stride(K);
#ifdef QP_TILES
    if constexpr (TILES) if (tiled && tiles_are_allowed()) return amx_sums(K, x, rows, codes, cols, tiles, upcoming);
#endif
    if constexpr (TILES) if (tiled) return tiled_sums(K, x, rows, codes, cols, tiles, upcoming);
    if constexpr (DOTS) {
      using Dot = std::conditional_t<IS_INT8, ByteDot, FloatDot>;
      // The last vector of a row is read whole, and stack garbage there could be a slow denormal.
      if (cols % LANES) for (int m = 0; m < rows; ++m) store(&sums[m][cols / LANES * LANES], vfloat{});
      if constexpr (std::is_same_v<W, E4M3> && LANES == 8 && ROWS != Rows::FEW)
        if (rows > 4 * Dot::ROWS) return dot_sums<Dot, Dot::ROWS>(K, x, rows, as_halves(codes, cols, K), cols, sums);
      dot_sums<Dot, Dot::ROWS>(K, x, rows, codes, cols, sums);
    }
  }

  // Widening FP8 takes four instructions, and fp16 one. So weights that many rows will meet go half the way first.
  // That gains a third with 256-bit vectors, and nothing with AVX-512.
  const c10::Half* as_halves(const E4M3* codes, int cols, int64_t K) {
    if (!halves) halves.reset(new vbits[BLOCK_N * K * sizeof(c10::Half) / sizeof(vbits)]);
    c10::Half* const out = (c10::Half*)halves.get();
    for (int64_t i = 0; i < cols * K; i += LANES) to_halves(codes + i, out + i);
    return out;
  }

  // Row m, from column n on.
  QP_INLINE vfloat row(int m, int n, const RowFactors& x) const {
    return rescaled(widen(&sums[m][n]), widen(scales + n), widen(bias + n), x);
  }

  // Column n, from row m on.
  QP_INLINE vfloat column(int m, int n, const RowFactors& x) const {
    return rescaled(__builtin_convertvector(tiles.at(m, n), vfloat), splat(scales[n]), splat(bias[n]), x);
  }

  // A scale of zero marks a weight row of zeros, which takes no share of the row's term.
  static QP_INLINE vfloat rescaled(vfloat sum, vfloat scale, vfloat bias, const RowFactors& x) {
    vfloat y = sum * scale;
    if constexpr (!std::is_same_v<X, float>) y *= x.scales;
    if (x.has_offsets) y += scale != 0 ? x.row_offsets : vfloat{};
    return y + bias;
  }
};

template <class Y>
QP_INLINE void copy_strip(const Y* strip, int rows, int cols, Y* out, int64_t stride) {
  for (int m = 0; m < rows; ++m) {
    if (cols == BLOCK_N) std::memcpy(out + m * stride, strip + m * BLOCK_N, BLOCK_N * sizeof(Y));
    else std::memcpy(out + m * stride, strip + m * BLOCK_N, cols * sizeof(Y));
  }
}

// Rescales rows top:bottom of the blocks into `strip`. With two blocks the result is silu(first) * second.
template <int COUNT, class B, class X, class Y>
QP_INLINE void fill_strip(const B (&blocks)[COUNT], bool tiled, const Activations<X>& x, int64_t m0, int top, int bottom,
                          int cols, Y* strip) {
  const auto gate = [&](const auto& part) { return COUNT == 2 ? silu(part(blocks[0])) * part(blocks[COUNT - 1]) : part(blocks[0]); };
  if constexpr (B::TILES)
    for (int m = top; tiled && m < bottom; m += LANES) {
      const auto of_rows = [&](const float* all) { return all ? widen(all + m0 + m, bottom - m) : vfloat{}; };
      const RowFactors factors = {of_rows(x.scales), of_rows(x.row_offsets), x.row_offsets != nullptr};
      for (int n = 0; n < cols; n += LANES)
        turned([&](int lane) { return gate([&](const B& block) { return block.column(m, n + lane, factors); }); },
               [&](int lane, vfloat row) { narrow(strip + (m - top + lane) * BLOCK_N + n, row); });
    }
  if constexpr (B::DOTS)
    for (int m = top; !tiled && m < bottom; ++m) {
      const auto of_row = [&](const float* all) { return splat(all ? all[m0 + m] : 0); };
      const RowFactors factors = {of_row(x.scales), of_row(x.row_offsets), x.row_offsets != nullptr};
      for (int n = 0; n < cols; n += LANES)
        narrow(strip + (m - top) * BLOCK_N + n, gate([&](const B& block) { return block.row(m, n, factors); }));
    }
}

// With GATED the output is silu(first weight's) * (second weight's).
// epilogue(strip, m0, m1, n0, n1) gets those outputs as Y[STRIP_ROWS][BLOCK_N], and reads or writes `streamed`.
template <int64_t D, Rows ROWS, bool GATED, class Y, template <class> class Source = BlockRows, class X, class W, class Bias, int COUNT, class Epilogue>
inline void gemm(const Activations<X> x, const Weight<W, Bias> (&weights)[COUNT], int threads, const Epilogue& epilogue,
                 std::initializer_list<Matrix> streamed = {}, Size<D> K = {}) {
  constexpr int OUTPUTS = GATED ? 1 : COUNT;
  if (x.rows == 0) return;
  const bool tiled = std::is_same_v<X, int8_t> && x.rows > FEW_ROWS;
  int64_t col_blocks = 0;
  for (int i = 0; i < OUTPUTS; ++i) col_blocks += ceil_div(weights[i].rows, BLOCK_N);
  // Row blocks are made equal, to a whole tile, so that equal runs of blocks are equal work.
  const int64_t tiles = ceil_div(x.rows, TILE_VECTORS * LANES), row_blocks = ceil_div(x.rows, BLOCK_M);
  const auto row_start = [&](int64_t block) { return std::min(x.rows, tiles * block / row_blocks * TILE_VECTORS * LANES); };
  const double work = double(x.rows) * col_blocks * BLOCK_N * K;

  parallel_runs(row_blocks * col_blocks, work, threads, [&](int64_t first, int64_t last) {
    struct Factors { Block<ROWS, X> blocks[GATED ? 2 : 1]; };
    const auto factors = on_heap<Factors>();
    auto& blocks = factors->blocks;
    Source<X> block_rows;
    alignas(64) Y strip[STRIP_ROWS * BLOCK_N];
    for (int64_t task = first; task < last; ++task) {
      const int64_t m0 = row_start(task / col_blocks);
      const int rows = row_start(task / col_blocks + 1) - m0;
      int64_t n0 = task % col_blocks * BLOCK_N, output_start = 0;
      const Weight<W, Bias>* w = weights;
      if constexpr (OUTPUTS > 1)
        for (; n0 >= w->rows; ++w) n0 -= ceil_div(w->rows, BLOCK_N) * BLOCK_N, output_start += w->rows;
      const int cols = std::min<int64_t>(BLOCK_N, w->rows - n0);

      const auto* const codes = block_rows.at(x, m0, rows, K);
      Upcoming upcoming = {streamed, m0, m0 + rows, output_start + n0};
      for (int i = 0; i <= GATED; ++i) blocks[i].sum(K, codes, tiled, rows, w[i], n0, cols, upcoming);
      for (int top = 0; top < rows; top += STRIP_ROWS) {
        const int bottom = std::min(top + STRIP_ROWS, rows);
        fill_strip(blocks, tiled, x, m0, top, bottom, cols, strip);
        epilogue(strip, m0 + top, m0 + bottom, output_start + n0, output_start + n0 + cols);
      }
    }
  });
}

}  // namespace qp
#endif
