// The GEMM that gives floats. It rescales each small block of sums, and hands it to the epilogue as a strip of rows.
#ifndef QP_GEMM_H
#define QP_GEMM_H

namespace qp {

// One block of one weight's dot products.
template <class X>
struct DotBlock {
  static constexpr bool IS_INT8 = std::is_same_v<X, int8_t>;
  alignas(64) float sums[IS_INT8 ? FEW_ROWS : BLOCK_M][BLOCK_N], scales[BLOCK_N], bias[BLOCK_N];
  std::unique_ptr<vbits[]> halves;

  template <Rows ROWS, int64_t D, class Code, class W, class Bias>
  void sum(Size<D> K, const Code* x, int rows, const Weight<W, Bias>& w, int64_t n0, int cols) {
    using Dot = std::conditional_t<IS_INT8, ByteDot, FloatDot>;
    w.read(n0, cols, scales, bias);
    const W* const codes = w.codes + n0 * Codes<W>::stride(K);
    // The last vector of a row is read whole, and garbage there could be a slow denormal.
    if (cols % LANES) for (int m = 0; m < rows; ++m) store(&sums[m][cols / LANES * LANES], vfloat{});
    if constexpr (std::is_same_v<W, E4M3> && LANES == 8 && ROWS != Rows::FEW)
      if (rows > 4 * Dot::ROWS) return dot_sums<Dot, Dot::ROWS>(K, x, rows, as_halves(codes, cols, K), cols, sums);
    dot_sums<Dot, Dot::ROWS>(K, x, rows, codes, cols, sums);
  }

  // For many rows, FP8 weights are converted to fp16 once: widening FP8 takes four instructions, and fp16 one.
  // That gains a third with 256-bit vectors, and nothing with AVX-512.
  const c10::Half* as_halves(const E4M3* codes, int cols, int64_t K) {
    if (!halves) halves.reset(new vbits[BLOCK_N * K * sizeof(c10::Half) / sizeof(vbits)]);
    c10::Half* const out = (c10::Half*)halves.get();
    for (int64_t i = 0; i < cols * K; i += LANES) to_halves(codes + i, out + i);
    return out;
  }
};

template <Rows ROWS, bool OFFSETS, class Y, class Source, int64_t D, class X, class W, class Bias, class Gate, class Epilogue>
inline void dot_gemm(const Activations<X> x, const Spans<W, Bias> spans, Size<D> K, int threads, const Gate& gate, const Epilogue& epilogue) {
  const RowBlocks blocks = RowBlocks::of_at_most(BLOCK_M, x.rows);
  const int64_t span_count = spans.count();
  share(blocks.count * span_count, team_for(double(x.rows) * span_count * BLOCK_N * K, threads), [&](Tasks& tasks) {
    const auto factors = on_heap<DotBlock<X>>(FACTORS_OF<Gate>);
    Source source;
    alignas(64) Y strip[STRIP_ROWS * BLOCK_N];
    for (int64_t task; tasks.take(task);) {
      const int64_t m0 = blocks.start(task / span_count), rows = blocks.start(task / span_count + 1) - m0;
      const auto span = spans[task % span_count];
      const auto* const codes = source.at(x, m0, rows, K);
      for (int i = 0; i < FACTORS_OF<Gate>; ++i) factors[i].template sum<ROWS>(K, codes, rows, span.weight[i], span.first, span.cols);
      for (int top = 0; top < rows; top += STRIP_ROWS) {
        const int bottom = std::min<int64_t>(top + STRIP_ROWS, rows);
        for (int m = top; m < bottom; ++m) {
          const RowFactors<X, OFFSETS> row(x, [&](const float* all) QP_LAMBDA { return splat(all[m0 + m]); });
          QP_LOOP for (int n = 0; n < span.cols; n += LANES)
            narrow(strip + (m - top) * BLOCK_N + n, through(gate, [&](int i) QP_LAMBDA {
              return row.rescaled(widen(&factors[i].sums[m][n]), widen(factors[i].scales + n), widen(factors[i].bias + n));
            }));
        }
        epilogue(strip, m0 + top, m0 + bottom, span.output_first, span.output_first + span.cols);
      }
    }
  });
}

template <class Y>
QP_INLINE void copy_strip(const Y* strip, int rows, int cols, Y* out, int64_t stride) {
  for (int m = 0; m < rows; ++m) {
    if (cols == PANEL_COLS) std::memcpy(out + m * stride, strip + m * BLOCK_N, PANEL_COLS * sizeof(Y));
    else std::memcpy(out + m * stride, strip + m * BLOCK_N, cols * sizeof(Y));
  }
}

// Writes formula(value, m, n, count) for each vector of a strip, of which `count` or more lanes lie inside the output.
template <class Y, class Out, class Formula>
QP_INLINE void map_strip(const Y* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1, Out* out, int64_t stride, const Formula formula) {
  for (int64_t m = m0; m < m1; ++m, strip += BLOCK_N) {
    int64_t n = n0;
    QP_LOOP for (; n + LANES <= n1; n += LANES) narrow(out + m * stride + n, formula(widen(strip + (n - n0)), m, n, LANES));
    if (n == n1) continue;
    Out last[LANES];
    narrow(last, formula(widen(strip + (n - n0)), m, n, n1 - n));
    std::memcpy((void*)(out + m * stride + n), last, (n1 - n) * sizeof(Out));
  }
}

// epilogue(strip, m0, m1, n0, n1) gets those outputs as Y[STRIP_ROWS][BLOCK_N], and reads or writes `streamed`.
template <int64_t D, Rows ROWS, class Y, bool OFFSETS = false, template <class> class Source = BlockRows, class X, class W, class Bias,
          int COUNT, class Gate, class Epilogue>
inline void gemm(const Activations<X> x, const Weight<W, Bias> (&weights)[COUNT], int threads, const Gate& gate, const Epilogue& epilogue,
                 std::initializer_list<Matrix> streamed = {}, Size<D> K = {}) {
  constexpr bool IS_INT8 = std::is_same_v<X, int8_t>;
  constexpr int OUTPUTS = COUNT / FACTORS_OF<Gate>;
  if (x.rows == 0) return;
  if constexpr (IS_INT8 && ROWS != Rows::FEW)
    if (x.rows > FEW_ROWS)
      return tiled_gemm<Source<X>>(x, weights, OUTPUTS, FACTORS_OF<Gate>, K, threads, streamed, [&](const Finished& done) {
        alignas(64) Y strip[STRIP_ROWS * BLOCK_N];
        const auto rows = done.row_factors<OFFSETS>(x);
        QP_LOOP for (int n = 0; n < done.cols; n += LANES) {
          Batch<vfloat> columns[LANES / BATCH];
          QP_UNROLL for (int c = 0; c < LANES; c += BATCH) columns[c / BATCH] = done.columns(n + c, rows, gate);
          turned([&](int lane) QP_LAMBDA { return columns[lane / BATCH].of[lane % BATCH]; },
                 [&](int lane, vfloat row) QP_LAMBDA { narrow(strip + lane * BLOCK_N + n, row); });
        }
        epilogue(strip, done.m, done.m + done.rows, done.n, done.n + done.cols);
      });
  if constexpr (!IS_INT8 || ROWS != Rows::MANY)
    dot_gemm<ROWS, OFFSETS, Y, Source<X>>(x, Spans<W, Bias>{weights, OUTPUTS, BLOCK_N}, K, threads, gate, epilogue);
}

}  // namespace qp
#endif
