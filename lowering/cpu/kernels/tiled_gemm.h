// The GEMM for many int8 rows. A task is a block of rows by a span of columns. One panel of weight rows at a time stays in L1
// while the rows pass by it, a few vectors at a time, and each small block of sums is finished as soon as it is whole.
// Integer lanes are unsigned: an offset of 128 may wrap them, and taking it off wraps them back.
#ifndef QP_TILED_GEMM_H
#define QP_TILED_GEMM_H

namespace qp {

// What the multiply loop asks memory for, a little in each of its steps. Addresses may lie past the end of their data.
struct Upcoming {
  // The next panel, as runs of adjacent bytes: one for all its rows, or one for each.
  uintptr_t run, end;
  int64_t stride, run_bytes, next, each_step;

  // What the epilogue will touch for the next block. Their rows are too short for the hardware's prefetcher to find.
  struct Block { uintptr_t row; int64_t stride; } blocks[3];
  int block_count, rows, rows_each_step;

  void start_panel(const void* weights, int64_t offset, int64_t row_stride, int64_t row_bytes, int steps) {
    run = uintptr_t(weights) + offset, end = run + PANEL_COLS * row_stride, stride = row_stride, run_bytes = row_bytes;
    if (row_bytes == row_stride) run_bytes = stride = end - run;
    next = rows = 0, each_step = ceil_div(PANEL_COLS * ceil_div(row_bytes, 64), steps) * 64;
  }

  void start_blocks(std::initializer_list<Matrix> matrices, int64_t m, int64_t n, int count, int steps) {
    block_count = std::min(matrices.size(), std::size(blocks)), rows = block_count ? count : 0, rows_each_step = ceil_div(count, steps);
    for (int i = 0; i < block_count; ++i) {
      const Matrix& own = matrices.begin()[i];
      blocks[i] = {uintptr_t(own.data) + (m * own.stride + n) * own.item_bytes, own.stride * own.item_bytes};
    }
  }

  QP_INLINE void step() {
    if (run < end) {
      const int64_t first = next, last = next = std::min(run_bytes, next + each_step);
      QP_LOOP for (int64_t byte = first; byte < last; byte += 64) prefetch<1>((const char*)run, byte);
      if (last == run_bytes) next = 0, run += stride;
    }
    if (rows <= 0) return;
    rows -= rows_each_step;
    QP_LOOP for (Block* block = blocks; block < blocks + block_count; ++block)
      QP_LOOP for (int i = 0; i < rows_each_step; ++i, block->row += block->stride) prefetch<PANEL_COLS>((const float*)block->row, 0);
  }
};

// Part of K of up to PANEL_COLS weight rows, as int8.
class Panel {
  std::unique_ptr<vbits[]> room;

 public:
  int most_depth;
  const int8_t* rows;
  int64_t stride;
  vbits code_sums[PANEL_COLS];  // The lanes of each add up to the sum of a row's codes.
#ifdef QP_PAIRS_SATURATE
  Deferred deferred;
  static constexpr bool IS_EDITED = true;
#else
  static constexpr bool IS_EDITED = false;
#endif

  // Whole panels of plain int8 are not copied. Past the last weight row, a copy repeats it.
  template <class W>
  QP_INLINE void fill(const W* w, int cols, int64_t K, int64_t k, int depth) {
    if (!Codes<W>::IS_GROUPED && !IS_EDITED && cols == PANEL_COLS) return void((rows = (const int8_t*)w + k, stride = K));
    stride = depth + 64;  // Rows that lie a multiple of 1,024 bytes apart would evict one another from L1.
    if (!room) room = on_heap<vbits>(PANEL_COLS * (most_depth + 64) / sizeof(vbits));
    rows = (const int8_t*)room.get();
    for (int col = 0; col < PANEL_COLS; ++col) {
      const W* const row = w + std::min(col, cols - 1) * Codes<W>::stride(K);
      vbits *const copy = room.get() + col * stride / sizeof(vbits), sum = {};
      QP_LOOP for (int at = 0; at < depth; at += 64)
        QP_UNROLL for (int part = 0; part < 64; part += sizeof(vbits)) {
          const vbits codes = copy[(at + part) / sizeof(vbits)] = Codes<W>::bytes(row, K, k + at, part);
          if constexpr (IS_EDITED) accumulate(sum, vbits{} + 0x01010101u, codes);
        }
#ifdef QP_PAIRS_SATURATE
      if (!deferred.entries) deferred.entries = on_heap<Deferred::Entry>(PANEL_COLS * most_depth / 4 + 1);
      code_sums[col] = sum, deferred.take_from(col, (uint32_t*)copy, depth / 4);
#endif
    }
  }
};

struct PanelExtras {
  Upcoming* upcoming;
  Panel* panel;
  int col;
  bool tallies;  // The first rows to meet a panel add up its codes. Inside the multiply loop, the wait for them costs nothing.

  QP_INLINE void line(const Operands& at, int64_t word, vbits* code_sums) const {
    upcoming->step();
    if (!Panel::IS_EDITED && code_sums && tallies)
      QP_UNROLL for (int c = 0; c < TILE_COLS; ++c)
        QP_UNROLL for (int i = 0; i < 16; i += LANES)
          accumulate(code_sums[c], vbits{} + 0x01010101u, load_as<vbits>(at.w + c * at.w_stride + 4 * (word + i)));
  }

  template <int V>
  QP_INLINE void finish([[maybe_unused]] vbits (&sums)[V], [[maybe_unused]] const Operands& at, int c, vbits code_sum) const {
    if (!Panel::IS_EDITED && tallies) panel->code_sums[col + c] = code_sum;
#ifdef QP_PAIRS_SATURATE
    panel->deferred.add_to(sums, at.x, at.x_stride, col + c);
#endif
  }
};

// The whole sums of one vector of rows and one panel, for each factor of the gate.
struct Finished {
  struct Factor {
    const vbits* sums;
    const uint32_t* offsets;  // what PRODUCT_OFFSET added to each column
    alignas(64) float scales[PANEL_COLS], bias[PANEL_COLS];
  } factors[2];
  int64_t m, n;  // in the output
  int rows, cols;

  template <bool OFFSETS>
  QP_INLINE auto row_factors(const Activations<int8_t>& x) const {
    return RowFactors<int8_t, OFFSETS>(x, [&](const float* all) QP_LAMBDA { return widen(all + m, rows); });
  }

  // From column `first` on.
  template <class Rows, class Gate>
  QP_INLINE Batch<vfloat> columns(int first, const Rows& x, const Gate& gate) const {
    return through(gate, [&](int i) QP_LAMBDA {
      const Factor& own = factors[i];
      Batch<vfloat> result;
      QP_UNROLL for (int j = 0; j < BATCH; ++j) {
        const vint sum = (vint)(own.sums[first + j] - own.offsets[first + j]);
        result.of[j] = x.rescaled(__builtin_convertvector(sum, vfloat), splat(own.scales[first + j]), splat(own.bias[first + j]));
      }
      return result;
    });
  }
};

// K goes in pieces of at most this many, so that a block of rows stays in L2.
constexpr int BLOCK_K = LANES == 16 ? 3072 : 1024;

// `finish` gets the panels of a span in order, and a span starts at a multiple of 64 of a weight's rows.
template <class Source, class W, class Bias>
inline QP_SHARED void tiled_gemm(const Activations<int8_t>& x, const Weight<W, Bias>* weights, int outputs, int factors, int64_t K,
                                 int threads, std::initializer_list<Matrix> streamed, Callback<const Finished&> finish) {
  constexpr int WIDEST = 256;
  const int piece = ceil_div(K / 64, ceil_div(K, BLOCK_K)) * 64;
  const bool is_deep = piece < K, has_offsets = PRODUCT_OFFSET != 0 && !tiles_are_allowed();
  const RowBlocks blocks = RowBlocks::of_at_most(BLOCK_M, x.rows);
  Spans<W, Bias> spans = {weights, outputs, 64};
  const int team = team_for(64.0 * spans.count() * x.rows * K, threads);
  // With K in pieces, a span's sums wait in memory, and a wide span gets more use from each piece of the rows.
  if (is_deep) spans.width *= std::clamp<int64_t>(spans.count() * blocks.count / (4 * team), 1, WIDEST / 64 / factors);
  const int64_t span_count = spans.count(), stride = Codes<W>::stride(K);

  share(blocks.count * span_count, team, [&](Tasks& tasks) {
    Multiplier multiplier;
    Source source;
    const int block_vectors = multiplier.block_vectors(), kept_cols = is_deep ? spans.width : PANEL_COLS;
    const int kept_vectors = is_deep ? ceil_div(std::min<int64_t>(x.rows, BLOCK_M), LANES) : block_vectors;
    const auto all_sums = on_heap<vbits>(factors * kept_vectors * kept_cols);
    Panel panels[2];
    Upcoming upcoming[2];
    alignas(64) uint32_t offsets[2][WIDEST];
    Finished done;
    for (int64_t task; tasks.take(task);) {
      const int64_t m0 = blocks.start(task / span_count), m1 = blocks.start(task / span_count + 1);
      const auto span = spans[task % span_count];
      const int8_t* const rows = source.at(x, m0, m1 - m0, K);
      const int vectors = ceil_div(m1 - m0, LANES);
      for (int i = 0; i < factors; ++i) std::fill_n(offsets[i], spans.width, 0);
      for (int64_t k = 0; k < K; k += piece)
        for (int n = 0; n < span.cols; n += PANEL_COLS) {
          const int depth = std::min<int64_t>(piece, K - k), cols = std::min(PANEL_COLS, span.cols - n), whole_cols = ceil_div(cols, LANES) * LANES;
          const bool is_last = k + depth == K, wraps = n + PANEL_COLS >= span.cols && !is_last;
          const int64_t next_row = span.first + (wraps ? 0 : n + PANEL_COLS), next_k = wraps ? k + depth : n + PANEL_COLS >= span.cols ? 0 : k;
          for (int i = 0; i < factors; ++i) {
            const Weight<W, Bias>& w = span.weight[i];
            panels[i].most_depth = piece, panels[i].fill(w.codes + (span.first + n) * stride, cols, K, k, depth);
            if (is_last) w.read(span.first + n, cols, done.factors[i].scales, done.factors[i].bias);
            prefetch<PANEL_COLS>(w.scales, next_row + 15), prefetch<PANEL_COLS>(w.bias ? w.bias : (const Bias*)w.scales, next_row + 15);
            upcoming[i].start_panel(w.codes, next_row * stride + Codes<W>::place(next_k), stride, is_deep ? Codes<W>::place(piece) : stride,
                                    multiplier.passes(vectors, whole_cols) * (depth / 64));
          }
          done.n = span.output_first + n, done.cols = cols;
          for (int first = 0; first < vectors; first += block_vectors) {
            const int count = std::min(block_vectors, vectors - first);
            const bool is_bottom = first + count == vectors;
            if (is_last) upcoming[0].start_blocks(streamed, m0 + !is_bottom * (first + count) * LANES, done.n + is_bottom * PANEL_COLS, block_vectors * LANES,
                                                  multiplier.passes(count, whole_cols) * (depth / 64));
            const auto sums = [&](int i) { return &all_sums[i * kept_vectors * kept_cols + (is_deep ? n * kept_vectors + first * PANEL_COLS : 0)]; };
            for (int i = 0; i < factors; ++i) {
              const Operands at = {rows + (first * K + k) * LANES, K * LANES, panels[i].rows, panels[i].stride, depth / 4, sums(i), PANEL_COLS, k > 0};
              multiplier.multiply<false>(at, count, whole_cols, [&](int vector, int col) QP_LAMBDA {
                return PanelExtras{&upcoming[i], &panels[i], col, has_offsets && first + vector == 0};
              });
              for (int c = 0; has_offsets && first == 0 && c < cols; c += LANES)
                store(offsets[i] + n + c, load_as<vbits>(offsets[i] + n + c) + PRODUCT_OFFSET * lane_sums(panels[i].code_sums + c));
            }
            for (int vector = 0; is_last && vector < count; ++vector) {
              for (int i = 0; i < factors; ++i) done.factors[i].sums = sums(i) + vector * PANEL_COLS, done.factors[i].offsets = offsets[i] + n;
              done.m = m0 + (first + vector) * LANES, done.rows = std::min<int64_t>(LANES, m1 - done.m);
              finish(done);
            }
          }
        }
    }
  });
}

}  // namespace qp
#endif
