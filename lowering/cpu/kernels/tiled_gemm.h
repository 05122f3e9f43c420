// The tiled GEMM, for large M. A task is a block of rows (M) by a span of columns (N). Its loops, outermost first, go over blocks of K,
// panels of PANEL_COLS weight rows, and a few vectors of rows. The panel stays in cache while the rows stream past it.
// Each tile of accumulators goes to the epilogue as soon as its last block of K has been added.
#ifndef QP_TILED_GEMM_H
#define QP_TILED_GEMM_H

namespace qp {

// What the epilogue gets: the finished accumulators of LANES rows x PANEL_COLS columns, for each of the gate's one or two weights.
struct AccumulatorTile {
  struct Factor {
    const vbits* sums;
    const uint32_t* offsets;  // for each column, what the activations' offset added to an int32 sum
    alignas(64) float scales[PANEL_COLS], bias[PANEL_COLS];
  } factors[2];
  int64_t m, n;  // the tile's first row and column in the output
  int rows, cols;

  template <bool OFFSETS, class X>
  QP_INLINE auto row_factors(const Activations<X>& x) const {
    return RowFactors<X, OFFSETS>(x, [&](const float* all) QP_LAMBDA { return widen(all + m, rows); });
  }

  // Dequantizes columns first:first + BATCH and applies the gate. Each vector of the result is one column of LANES rows.
  template <class Panel, class Rows, class Gate>
  QP_INLINE Batch<vfloat> columns(int first, const Rows& x, const Gate& gate) const {
    return apply_gate(gate, [&](int i) QP_LAMBDA {
      const Factor& own = factors[i];
      Batch<vfloat> result;
      QP_UNROLL for (int j = 0; j < BATCH; ++j) {
        const int c = first + j;
        const vfloat sum = Panel::IS_EXACT ? __builtin_convertvector((vint)(own.sums[c] - own.offsets[c]), vfloat) : (vfloat)own.sums[c];
        result.of[j] = x.rescaled(sum, splat(own.scales[c]), splat(own.bias[c]));
      }
      return result;
    });
  }
};

// K is cut into blocks of about this many bytes of an activation row, so that BLOCK_M rows of a block stay in L2.
constexpr int BLOCK_K_BYTES = LANES == 16 ? 3072 : 1024;

// Cuts a GEMM into tasks. A span of columns starts at a multiple of 64 within its weight.
template <class X, class W, class Bias>
struct Tiling {
  static constexpr int WIDEST = 256;
  const int64_t rows, K;
  const int factors;
  // A multiple of 128, so that a block of K never starts inside a quantization group.
  const int block_k = ceil_div(ceil_div(K, 128), ceil_div(K, BLOCK_K_BYTES / sizeof(Wide<X>))) * 128;
  const RowBlocks blocks = RowBlocks::of_at_most(BLOCK_M, rows);
  Spans<W, Bias> spans;
  int team;

  Tiling(int64_t rows, const Weight<W, Bias>* weights, int outputs, int factors, int64_t K, int threads)
      : rows(rows), K(K), factors(factors), spans{weights, outputs, 64}, team(team_for(64.0 * spans.count() * rows * K, threads)) {
    // When K is split, wider spans reuse each block of activations for more panels. They widen while four tasks a thread remain.
    if (block_k < K) spans.width *= std::clamp<int64_t>(tasks() / (4 * team), 1, WIDEST / 64 / factors);
  }

  int64_t tasks() const { return blocks.count * spans.count(); }
};

// One thread's state for a GEMM. `finish` is the epilogue, and gets a span's panels from left to right. `streamed` is prefetched for it.
template <class X, class W, class Bias>
class TiledWorker {
  using Span = typename Spans<W, Bias>::Span;
  const Tiling<X, W, Bias>& tiling;
  const int64_t K = tiling.K;
  const int factors = tiling.factors, block_k = tiling.block_k;
  const std::initializer_list<Matrix> streamed;
  const Callback<const AccumulatorTile&> finish;
  Multiplier<WORD_OF<X>> multiplier;
  PanelFor<X, W> panels[2] = {PanelFor<X, W>(block_k), PanelFor<X, W>(block_k)};
  Prefetcher prefetcher[2];
  AccumulatorTile acc;
  // When K is split, `sums` holds a whole task's accumulators between blocks of K. Otherwise it holds those of one `multiply` call.
  const bool splits_k = block_k < K;
  const int kept_vectors = splits_k ? ceil_div(std::min<int64_t>(tiling.rows, BLOCK_M), LANES) : multiplier.block_vectors();
  const int kept_cols = splits_k ? tiling.spans.width : PANEL_COLS;
  const std::unique_ptr<vbits[]> sums = on_heap<vbits>(factors * kept_vectors * kept_cols);

 public:
  TiledWorker(const Tiling<X, W, Bias>& tiling, std::initializer_list<Matrix> streamed, Callback<const AccumulatorTile&> finish)
      : tiling(tiling), streamed(streamed), finish(finish) {}

  // Runs tasks until none is left. rows(first, count) returns those activation rows, interleaved as [count / LANES][words of K][LANES].
  template <class Source>
  void work(Tasks& tasks, const Source& rows) {
    for (int64_t task, count = tiling.spans.count(); tasks.take(task);) {
      const int64_t m0 = tiling.blocks.start(task / count), m1 = tiling.blocks.start(task / count + 1);
      run(rows(m0, m1 - m0), m0, m1, tiling.spans[task % count]);
    }
  }

 private:
  void run(const int8_t* rows, int64_t m0, int64_t m1, const Span& span) {
    alignas(64) uint32_t offsets[2][Tiling<X, W, Bias>::WIDEST];
    for (int i = 0; i < factors; ++i) std::fill_n(offsets[i], ceil_div(span.cols, 64) * 64, 0);
    const int64_t vector_bytes = LANES * sizeof(Wide<X>), vectors = ceil_div(m1 - m0, LANES), step = multiplier.block_vectors();
    for (int64_t k = 0; k < K; k += block_k)
      for (int n = 0; n < span.cols; n += PANEL_COLS) {
        const int depth = std::min<int64_t>(block_k, K - k), cols = ceil_div(std::min(PANEL_COLS, span.cols - n), LANES) * LANES;
        const int lines = depth * sizeof(Wide<X>) / 64;
        const bool is_last = k + depth == K;
        fill_panels(span, n, k, depth, multiplier.passes(vectors, cols) * lines);
        for (int first = 0; first < vectors; first += step) {
          const int count = std::min(step, vectors - first);
          const bool is_bottom = first + count == vectors;
          if (is_last) prefetcher[0].start_blocks(streamed, m0 + !is_bottom * (first + count) * LANES, acc.n + is_bottom * PANEL_COLS, step * LANES,
                                                multiplier.passes(count, cols) * lines);
          const auto own_sums = [&](int i) { return &sums[i * kept_vectors * kept_cols + (splits_k ? n * kept_vectors + first * PANEL_COLS : 0)]; };
          for (int i = 0; i < factors; ++i) {
            const Block block = {rows + (first * K + k) * vector_bytes, K * vector_bytes, count, cols, own_sums(i), k > 0, first == 0};
            panels[i].multiply(multiplier, block, prefetcher[i], offsets[i] + n);
          }
          for (int vector = 0; is_last && vector < count; ++vector) {
            for (int i = 0; i < factors; ++i) acc.factors[i].sums = own_sums(i) + vector * PANEL_COLS, acc.factors[i].offsets = offsets[i] + n;
            acc.m = m0 + (first + vector) * LANES, acc.rows = std::min<int64_t>(LANES, m1 - acc.m);
            finish(acc);
          }
        }
      }
  }

  // Loads the panels at column n of the span, for k:k + depth. Spreads the prefetch of the next panels over `steps` calls of the `line` hook.
  void fill_panels(const Span& span, int n, int64_t k, int depth, int steps) {
    const int64_t stride = Codes<W>::stride(K);
    const bool is_last = k + depth == K, is_rightmost = n + PANEL_COLS >= span.cols;
    const int64_t next_row = span.first + (is_rightmost && !is_last ? 0 : n + PANEL_COLS), next_k = !is_rightmost ? k : is_last ? 0 : k + depth;
    acc.n = span.output_first + n, acc.cols = std::min(PANEL_COLS, span.cols - n);
    for (int i = 0; i < factors; ++i) {
      const Weight<W, Bias>& w = span.weight[i];
      panels[i].fill(w.codes + (span.first + n) * stride, acc.cols, K, k, depth);
      if (is_last) w.read(span.first + n, acc.cols, acc.factors[i].scales, acc.factors[i].bias);
      prefetch<PANEL_COLS>(w.scales, next_row + 15), prefetch<PANEL_COLS>(w.bias ? w.bias : (const Bias*)w.scales, next_row + 15);
      prefetcher[i].start_panel(w.codes, next_row * stride + Codes<W>::byte_offset(next_k), stride,
                                splits_k ? Codes<W>::byte_offset(block_k) : stride, steps);
    }
  }
};

template <class X, class W, class Bias>
inline QP_SHARED void tiled_gemm(const Activations<X>& x, const Weight<W, Bias>* weights, int outputs, int factors, int64_t K, int threads,
                                 std::initializer_list<Matrix> streamed, Callback<const AccumulatorTile&> finish) {
  const Tiling<X, W, Bias> tiling(x.rows, weights, outputs, factors, K, threads);
  run_tasks(tiling.tasks(), tiling.team, [&](Tasks& tasks) {
    LaneRows<X> source;
    TiledWorker<X, W, Bias>(tiling, streamed, finish).work(tasks, [&](int64_t m0, int rows) { return source.at(x, m0, rows, K); });
  });
}

}  // namespace qp
#endif
