// The GEMM with float output. It dequantizes each tile of accumulators into a row-major strip, and passes the strip to the epilogue.
#ifndef QP_GEMM_H
#define QP_GEMM_H

namespace qp {

// The GEMM for small M, by dot products along K. A task is all M rows by BLOCK_N columns.
template <bool OFFSETS, class Y, int64_t D, class X, class W, class Bias, class Gate, class Epilogue>
inline void dot_gemm(const Activations<X> x, const Spans<W, Bias> spans, Size<D> K, int threads, const Gate& gate, const Epilogue& epilogue) {
  using Dot = std::conditional_t<WORD_OF<X> == Word::INT8, ByteDot, std::conditional_t<WORD_OF<X> == Word::BF16, PairDot, FloatDot>>;
  const int64_t count = spans.count(), rows = x.rows;
  run_tasks(count, team_for(double(rows) * count * BLOCK_N * K, threads), [&](Tasks& tasks) {
    struct Factor { alignas(64) float sums[WORD_OF<X> == Word::INT8 ? FEW_ROWS : MOST_DOT_ROWS][BLOCK_N], scales[BLOCK_N], bias[BLOCK_N]; };
    Factor factors[FACTORS_OF<Gate>];
    BlockRows<X> source;
    [[maybe_unused]] GroupDot<W> by_groups;
    alignas(64) Y strip[STRIP_ROWS * BLOCK_N];
    for (int64_t task; tasks.take(task);) {
      const auto span = spans[task];
      const Wide<X>* const codes = source.at(x, 0, rows, K);
      QP_LOOP for (int i = 0; i < FACTORS_OF<Gate>; ++i) {
        Factor& own = factors[i];
        const W* const w = span.weight[i].codes + span.first * Codes<W>::stride(K);
        span.weight[i].read(span.first, span.cols, own.scales, own.bias);
        // Zeroes each row's last, partial vector of sums. It is loaded whole, and uninitialized lanes could hold slow denormals.
        for (int m = 0; span.cols % LANES && m < rows; ++m) store(&own.sums[m][span.cols / LANES * LANES], vfloat{});
        if constexpr (WORD_OF<X> == Word::INT8 && Codes<W>::HAS_OWN_SCALES) by_groups.sum(K, codes, rows, w, span.cols, own.sums);
        else dot_sums<Dot, Dot::ROWS>(K, codes, rows, w, span.cols, own.sums);
      }
      for (int m = 0; m < rows; ++m) {
        const RowFactors<X, OFFSETS> row(x, [&](const float* all) QP_LAMBDA { return splat(all[m]); });
        QP_LOOP for (int n = 0; n < span.cols; n += LANES)
          narrow(strip + m * BLOCK_N + n, apply_gate(gate, [&](int i) QP_LAMBDA {
            return row.rescaled(widen(&factors[i].sums[m][n]), widen(factors[i].scales + n), widen(factors[i].bias + n));
          }));
      }
      epilogue(strip, 0, rows, span.output_first, span.output_first + span.cols);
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

// out[m][n] = formula(strip's vector, m, n, count), over rows m0:m1 and columns n0:n1. Only the first `count` lanes are inside the output.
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

// epilogue(strip, m0, m1, n0, n1) gets output rows m0:m1 and columns n0:n1 in a buffer Y[STRIP_ROWS][BLOCK_N].
// `streamed` lists the [M][N] matrices that the epilogue reads or writes, so that they can be prefetched.
template <int64_t D, Rows ROWS, class Y, bool OFFSETS = false, class X, class W, class Bias, int COUNT, class Gate, class Epilogue>
inline void gemm(const Activations<X> x, const Weight<W, Bias> (&weights)[COUNT], int threads, const Gate& gate, const Epilogue& epilogue,
                 std::initializer_list<Matrix> streamed = {}, Size<D> K = {}) {
  constexpr bool IS_INT8 = std::is_same_v<X, int8_t>;
  constexpr int OUTPUTS = COUNT / FACTORS_OF<Gate>;
  if (x.rows == 0) return;
  if constexpr (ROWS != Rows::FEW)
    if (x.rows > few_rows<X>())
      return tiled_gemm(x, weights, OUTPUTS, FACTORS_OF<Gate>, K, threads, streamed, [&](const AccumulatorTile& acc) {
        alignas(64) Y strip[STRIP_ROWS * BLOCK_N];
        const auto rows = acc.row_factors<OFFSETS>(x);
        QP_LOOP for (int n = 0; n < acc.cols; n += LANES) {
          Batch<vfloat> columns[LANES / BATCH];
          QP_UNROLL for (int c = 0; c < LANES; c += BATCH) columns[c / BATCH] = acc.columns<PanelFor<X, W>>(n + c, rows, gate);
          transpose_block([&](int lane) QP_LAMBDA { return columns[lane / BATCH].of[lane % BATCH]; },
                 [&](int lane, vfloat row) QP_LAMBDA { narrow(strip + lane * BLOCK_N + n, row); });
        }
        epilogue(strip, acc.m, acc.m + acc.rows, acc.n, acc.n + acc.cols);
      });
  if constexpr (!IS_INT8 || ROWS != Rows::MANY)
    dot_gemm<OFFSETS, Y>(x, Spans<W, Bias>{weights, OUTPUTS, BLOCK_N}, K, threads, gate, epilogue);
}

}  // namespace qp
#endif
