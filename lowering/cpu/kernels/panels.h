// A panel is PANEL_COLS weight rows by one block of K, in the form that the microkernels in tiles.h read. PanelFor picks the class.
// fill(w, cols, K, k, depth) loads k:k + depth of `cols` weight rows. `depth` is at most the constructor's argument, and a copy is padded
// by repeating the last row. `multiply` is then called for each Block of activation rows.
// Integer accumulators are unsigned: the activations' offset of 128 may wrap them around, and subtracting its contribution wraps them back.
#ifndef QP_PANELS_H
#define QP_PANELS_H

namespace qp {

// Software prefetch, spread over the microkernel's K loop: each step() requests a few cache lines. Addresses may lie past a buffer's end.
struct Prefetcher {
  // The next panel, as contiguous runs of bytes: a single run if its weight rows are adjacent, or else one run for each row.
  uintptr_t run, end;
  int64_t stride, run_bytes, next, each_step;

  // The next tile of each matrix that the epilogue accesses. A tile's rows are too short for the hardware prefetcher to detect.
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

struct PrefetchHooks : NoHooks {
  Prefetcher* prefetcher;

  QP_INLINE void line(const Operands&, int, vbits*) const { prefetcher->step(); }
};

// The activations and accumulators of one `multiply` call: `vectors` vectors of interleaved rows, against `cols` of the panel's rows.
struct Block {
  const int8_t* x;
  int64_t x_stride;
  int vectors, cols;
  vbits* sums;  // [vectors][PANEL_COLS]
  bool accumulates, is_first;  // whether `sums` holds earlier blocks of K, and whether this is the first Block since `fill`
};

// A packed panel, with ITEM bytes for each weight. read(row, k, part) returns the vector that starts at k + part, with k a multiple of 64.
template <int ITEM>
struct PanelCopy {
  const int64_t stride;  // Padded by a cache line: rows a multiple of 1,024 bytes apart would evict one another from L1.
  std::unique_ptr<vbits[]> scratch;

  explicit PanelCopy(int most_depth) : stride(most_depth * ITEM + 64) {}
  vbits* row(int col) const { return scratch.get() + col * stride / sizeof(vbits); }

  template <class W, class Read>
  QP_INLINE void fill(const W* w, int cols, int64_t K, int64_t k, int depth, const Read& read) {
    if (!scratch) scratch = on_heap<vbits>(PANEL_COLS * stride / sizeof(vbits));
    for (int col = 0; col < PANEL_COLS; ++col) {
      const W* const own = w + std::min(col, cols - 1) * Codes<W>::stride(K);
      vbits* out = row(col);
      QP_LOOP for (int64_t at = k; at < k + depth; at += 64)
        QP_UNROLL for (int part = 0; part < 64; part += sizeof(vbits) / ITEM) *out++ = read(own, at, part);
    }
  }
};

// int8 x int8, with exact int32 sums. A full panel of plain int8 weights is read in place, except on AVX2. Any other is packed.
template <class W>
class IntPanel {
  PanelCopy<1> copy;
  const int8_t* rows;
  int64_t stride;
  int words;
  vbits code_sums[PANEL_COLS];  // The lanes of code_sums[c] add up to the sum of weight row c's codes.
#ifdef QP_PAIRS_SATURATE
  Deferred deferred;
  static constexpr bool DEFERS_PAIRS = true;
#else
  static constexpr bool DEFERS_PAIRS = false;
#endif

  struct Hooks {
    Prefetcher* prefetcher;
    IntPanel* panel;
    int col;
    bool sums_codes;  // Whether this tile also sums the weights. The first tile of rows does, where the multiplies hide the loads.

    QP_INLINE void line(const Operands& at, int64_t word, vbits* code_sums) const {
      prefetcher->step();
      if (!DEFERS_PAIRS && code_sums && sums_codes)
        QP_UNROLL for (int c = 0; c < TILE_COLS; ++c)
          QP_UNROLL for (int i = 0; i < 16; i += LANES)
            accumulate(code_sums[c], vbits{} + 0x01010101u, load_as<vbits>(at.w + c * at.w_stride + 4 * (word + i)));
    }

    template <int V>
    QP_INLINE void finish([[maybe_unused]] vbits (&sums)[V], [[maybe_unused]] const Operands& at, int c, vbits code_sum) const {
      if (!DEFERS_PAIRS && sums_codes) panel->code_sums[col + c] = code_sum;
#ifdef QP_PAIRS_SATURATE
      panel->deferred.add_to(sums, at.x, at.x_stride, col + c);
#endif
    }
  };

 public:
  static constexpr bool IS_EXACT = true;
  explicit IntPanel(int most_depth) : copy(most_depth) {}

  QP_INLINE void fill(const W* w, int cols, int64_t K, int64_t k, int depth) {
    words = depth / 4;
    if (!Codes<W>::IS_GROUPED && !DEFERS_PAIRS && cols == PANEL_COLS) return void((rows = (const int8_t*)w + k, stride = K));
    copy.fill(w, cols, K, k, depth, [K](const W* row, int64_t at, int part) QP_LAMBDA { return Codes<W>::bytes(row, K, at, part); });
    rows = (const int8_t*)copy.row(0), stride = copy.stride;
#ifdef QP_PAIRS_SATURATE
    if (!deferred.entries) deferred.entries = on_heap<Deferred::Entry>(PANEL_COLS * stride / 4);
    for (int col = 0; col < PANEL_COLS; ++col) code_sums[col] = deferred.take_from(col, (uint32_t*)copy.row(col), words);
#endif
  }

  // On the first Block, adds PRODUCT_OFFSET * (the sum of weight row c) to offsets[c], for the epilogue to subtract. AMX needs no such term.
  QP_INLINE void multiply(Multiplier<Word::INT8>& multiplier, const Block& block, Prefetcher& prefetcher, uint32_t* offsets) {
    const bool sums_codes = PRODUCT_OFFSET != 0 && !tiles_are_allowed() && block.is_first;
    multiplier.multiply({block.x, block.x_stride, rows, stride, words, block.sums, PANEL_COLS, block.accumulates}, block.vectors, block.cols,
                        [&](int vector, int col) QP_LAMBDA { return Hooks{&prefetcher, this, col, sums_codes && vector == 0}; });
    for (int c = 0; sums_codes && c < block.cols; c += LANES)
      store(offsets + c, load_as<vbits>(offsets + c) + PRODUCT_OFFSET * lane_sums(code_sums + c));
  }
};

// Weights unpacked to bf16 or fp32.
template <Word WORD, class W>
class FloatPanel {
  static constexpr int ITEM = WORD == Word::BF16 ? 2 : 4;
  PanelCopy<ITEM> copy;
  int words;

 public:
  static constexpr bool IS_EXACT = false;
  explicit FloatPanel(int most_depth) : copy(most_depth) {}

  QP_INLINE void fill(const W* w, int cols, int64_t K, int64_t k, int depth) {
    words = depth * ITEM / 4;
    copy.fill(w, cols, K, k, depth, [K](const W* row, int64_t at, int part) QP_LAMBDA {
      if constexpr (WORD == Word::BF16) return Codes<W>::pairs(row, K, at, part);
      else return (vbits)Codes<W>::floats(row, K, at, part);
    });
  }

  QP_INLINE void multiply(Multiplier<WORD>& multiplier, const Block& block, Prefetcher& prefetcher, uint32_t*) {
    multiplier.multiply({block.x, block.x_stride, (const int8_t*)copy.row(0), copy.stride, words, block.sums, PANEL_COLS, block.accumulates},
                        block.vectors, block.cols, [&](int, int) QP_LAMBDA { return PrefetchHooks{{}, &prefetcher}; });
  }
};

// int8 activations x imported 4-bit weights. Each group's exact int32 sums are multiplied by the group's scale, and added in fp32.
// The microkernel steps along K by 64, so a group of 32 is packed into 64 bytes, with zeros in the other group's half.
template <class W>
class GroupPanel {
  using Own = Codes<W>;
  static constexpr int GROUP = Own::GROUP, SPREAD = GROUP < 64 ? 2 : 1;
  struct Group { alignas(64) float scales[PANEL_COLS]; uint32_t offsets[PANEL_COLS]; };
  PanelCopy<SPREAD> copy;
  std::unique_ptr<Group[]> groups;
  std::unique_ptr<vbits[]> exact = on_heap<vbits>(BLOCK_VECTORS * PANEL_COLS);
  int depth;

 public:
  static constexpr bool IS_EXACT = false;
  explicit GroupPanel(int most_depth) : copy(most_depth), groups(on_heap<Group>(ceil_div(most_depth, GROUP))) {}

  // k is the start of a group.
  QP_INLINE void fill(const W* w, int cols, int64_t K, int64_t k, int own_depth) {
    depth = own_depth;
    copy.fill(w, cols, K, k, depth, [K](const W* row, int64_t at, int part) QP_LAMBDA {
      const int column = part * SPREAD % 64;
      const vbits bytes = Own::bytes(row, K, at, column);
      return SPREAD == 1 ? bytes : (lane_numbers() * 4 + column) / 32 == part / 32 ? bytes : vbits{};
    });
    for (int at = 0; at < depth; at += GROUP) {
      Group& group = groups[at / GROUP];
      vbits code_sums[PANEL_COLS] = {};
      for (int col = 0; col < PANEL_COLS; ++col) {
        group.scales[col] = Own::scale(w + std::min(col, cols - 1) * Own::stride(K), K, (k + at) / GROUP);
        const vbits* const codes = copy.row(col) + at * SPREAD / sizeof(vbits);
        for (size_t i = 0; i < std::min(GROUP, depth - at) * SPREAD / sizeof(vbits); ++i) accumulate(code_sums[col], vbits{} + 0x01010101u, codes[i]);
      }
      for (int c = 0; c < PANEL_COLS; c += LANES) store(group.offsets + c, (tiles_are_allowed() ? 0 : PRODUCT_OFFSET) * lane_sums(code_sums + c));
    }
  }

  QP_INLINE void multiply(Multiplier<Word::INT8>& multiplier, const Block& block, Prefetcher& prefetcher, uint32_t*) {
    vfloat* const sums = (vfloat*)block.sums;
    if (!block.accumulates) std::fill_n(sums, block.vectors * PANEL_COLS, vfloat{});
    for (int at = 0; at < depth; at += GROUP) {
      const Group& group = groups[at / GROUP];
      const Operands own = {block.x + at / 64 * 64 * LANES, block.x_stride, (const int8_t*)copy.row(0) + at * SPREAD, copy.stride,
                            std::min(GROUP, depth - at) * SPREAD / 4, exact.get(), PANEL_COLS, false};
      multiplier.multiply(own, block.vectors, block.cols, [&](int, int) QP_LAMBDA { return PrefetchHooks{{}, &prefetcher}; });
      for (int first = 0; first < block.vectors * PANEL_COLS; first += PANEL_COLS)
        _Pragma("GCC unroll 4") for (int c = 0; c < block.cols; ++c) {
          const vfloat sum = __builtin_convertvector((vint)(own.sums[first + c] - group.offsets[c]), vfloat);
          sums[first + c] = multiply_add(sum, splat(group.scales[c]), sums[first + c]);
        }
    }
  }
};

// The float filters of an unquantized convolution, read in place. They are stored padded to whole panels, and to a multiple of 16 words of K.
template <Word WORD, class W>
class PlainPanel {
  const W* rows;
  int64_t stride;
  int words;

 public:
  static constexpr bool IS_EXACT = false;
  explicit PlainPanel(int) {}

  QP_INLINE void fill(const W* w, int, int64_t K, int64_t k, int depth) { rows = w + k, stride = K * sizeof(W), words = depth * sizeof(W) / 4; }

  QP_INLINE void multiply(Multiplier<WORD>& multiplier, const Block& block, Prefetcher& prefetcher, uint32_t*) {
    multiplier.multiply({block.x, block.x_stride, (const int8_t*)rows, stride, words, block.sums, PANEL_COLS, block.accumulates},
                        block.vectors, block.cols, [&](int, int) QP_LAMBDA { return PrefetchHooks{{}, &prefetcher}; });
  }
};

template <class X, class W>
using PanelFor = std::conditional_t<WORD_OF<X> != Word::INT8, std::conditional_t<(sizeof(W) > 1), PlainPanel<WORD_OF<X>, W>, FloatPanel<WORD_OF<X>, W>>,
                                    std::conditional_t<Codes<W>::HAS_OWN_SCALES, GroupPanel<W>, IntPanel<W>>>;

}  // namespace qp
#endif
