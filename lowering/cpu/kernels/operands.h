// A GEMM's operands, and how M and N are cut into tasks. A GEMM may take several weights. Their outputs are either concatenated
// along N, or are the two "factors" of a gate, such as silu(x * W0^T) * (x * W1^T).
#ifndef QP_OPERANDS_H
#define QP_OPERANDS_H

namespace qp {

template <class X>
struct Activations {
  const X* codes;
  const float* scales;       // [M], or null for float activations.
  const float* row_offsets;  // [M], added to every output of the row. May be null.
  int64_t rows;
};

template <class W, class Bias>
struct Weight {
  const W* codes;
  const float* scales;
  const Bias* bias;  // May be null.
  int64_t rows;

  // Copies the scales and biases of weight rows first:first + count as fp32, padded with zeros to whole vectors.
  QP_INLINE void read(int64_t first, int count, float* own_scales, float* own_bias) const {
    for (int n = 0; n < count; n += LANES) {
      store(own_scales + n, widen(scales + first + n, count - n) * WIDENED_UNIT<W>);
      store(own_bias + n, bias ? widen(bias + first + n, count - n) : vfloat{});
    }
  }
};

// Cuts N into spans of at most `width` columns. The first `outputs` weights are concatenated along N, and no span straddles two of them.
template <class W, class Bias>
struct Spans {
  const Weight<W, Bias>* weights;
  int outputs, width;

  struct Span {
    const Weight<W, Bias>* weight;
    int64_t first, output_first;  // the span's start, as a row of its weight and as a column of the output
    int cols;
  };

  int64_t count() const {
    int64_t total = 0;
    for (int i = 0; i < outputs; ++i) total += ceil_div(weights[i].rows, width);
    return total;
  }

  Span operator[](int64_t index) const {
    int64_t first = index * width, skipped = 0;
    const Weight<W, Bias>* own = weights;
    for (; first >= own->rows; ++own) first -= ceil_div(own->rows, width) * width, skipped += own->rows;
    return {own, first, skipped + first, int(std::min<int64_t>(width, own->rows - first))};
  }
};

// Cuts M into `count` nearly equal blocks. Each starts at a multiple of the register tile's height.
struct RowBlocks {
  static constexpr int UNIT = TILE_VECTORS * LANES;
  int64_t rows, count;

  static RowBlocks of_at_most(int most, int64_t rows) { return {rows, ceil_div(rows, most / UNIT * UNIT)}; }
  int64_t start(int64_t block) const { return std::min(rows, ceil_div(rows, UNIT) * block / count * UNIT); }
};

// WORD_OF<X> is the arithmetic for activations of type X, and Wide<X> its element type. No CPU multiplies FP8, but bf16 holds it exactly.
#ifdef QP_BF16
template <class X> constexpr Word WORD_OF = std::is_same_v<X, int8_t> ? Word::INT8 : std::is_same_v<X, float> ? Word::FP32 : Word::BF16;
#else
template <class X> constexpr Word WORD_OF = std::is_same_v<X, int8_t> ? Word::INT8 : Word::FP32;
#endif
// Marks bf16 data that is already packed two to a word. It stays packed even on a processor without bf16 instructions.
using Paired = uint16_t;
template <> inline constexpr Word WORD_OF<Paired> = Word::BF16;
template <class X>
using Wide = std::conditional_t<WORD_OF<X> == Word::INT8, int8_t, std::conditional_t<WORD_OF<X> == Word::BF16, c10::BFloat16, float>>;

// Converts `count` activations, a multiple of 64, to the type that is multiplied.
template <class X>
QP_INLINE void copy_wide(const X* from, int64_t count, Wide<X>* to) {
  if constexpr (std::is_same_v<X, Wide<X>>) std::memcpy((void*)to, from, count * sizeof(X));
  else for (int64_t i = 0; i < count; i += LANES) narrow(to + i, widen(from + i) * WIDENED_UNIT<X>);
}

// The largest M that takes the dot-product GEMM. A larger M takes the tiled GEMM.
template <class X>
inline int few_rows() { return WORD_OF<X> == Word::INT8 || (WORD_OF<X> == Word::BF16 && tiles_are_allowed()) ? FEW_ROWS : LANES == 16 ? 12 : 8; }
constexpr int MOST_DOT_ROWS = 12;

// Gives rows m0:m0 + rows of x as row-major Wide<X>. A thread keeps the last block that it converted, and reuses it along N.
template <class X>
struct BlockRows {
  std::unique_ptr<vbits[]> scratch;
  int64_t cached_m0 = -1;

  const Wide<X>* at(const Activations<X>& x, int64_t m0, int rows, int64_t K) {
    if constexpr (std::is_same_v<X, Wide<X>>) return x.codes + m0 * K;
    if (!scratch) scratch = on_heap<vbits>(std::min<int64_t>(x.rows, BLOCK_M) * K * sizeof(Wide<X>) / sizeof(vbits));
    if (std::exchange(cached_m0, m0) != m0) copy_wide(x.codes + m0 * K, rows * K, (Wide<X>*)scratch.get());
    return (const Wide<X>*)scratch.get();
  }
};

// Like BlockRows, but interleaved as [rows / LANES][words of K][LANES]. int8 activations already have this layout, and are not copied.
template <class X>
struct LaneRows {
  BlockRows<X> source;
  std::unique_ptr<vbits[]> scratch;
  int64_t cached_m0 = -1;

  const int8_t* at(const Activations<X>& x, int64_t m0, int rows, int64_t K) {
    const int8_t* const first = (const int8_t*)source.at(x, m0, rows, K);
    if constexpr (std::is_same_v<X, int8_t>) return first;
    const int64_t bytes = K * sizeof(Wide<X>);
    if (!scratch) scratch = on_heap<vbits>(ceil_div(std::min<int64_t>(x.rows, BLOCK_M), LANES) * bytes / 4);
    for (int m = 0; cached_m0 != m0 && m < rows; m += LANES)
      interleave<0>([&](int lane) { return first + std::min(m + lane, rows - 1) * bytes; }, bytes, (int8_t*)scratch.get() + m * bytes);
    cached_m0 = m0;
    return (const int8_t*)scratch.get();
  }
};

// A row-major [M][N] matrix that the epilogue reads or writes. The GEMM only prefetches it. `stride` is in elements.
struct Matrix {
  const void* data;
  int64_t stride, item_bytes;
};

// Dequantizes accumulators: sum * weight scale * row scale + row offset + bias. Without OFFSETS, the code for row offsets is left out.
template <class X, bool OFFSETS>
struct RowFactors {
  vfloat scales, offsets;
  bool has_offsets;

  // read(array) loads the entries for the current rows from x.scales or x.row_offsets.
  template <class Read>
  QP_INLINE RowFactors(const Activations<X>& x, const Read& read) : has_offsets(OFFSETS && x.row_offsets) {
    scales = HAS_SCALES<X> ? read(x.scales) : vfloat{}, offsets = has_offsets ? read(x.row_offsets) : vfloat{};
  }

  // A weight scale of zero marks an all-zero weight row, whose output does not get the row offset.
  QP_INLINE vfloat rescaled(vfloat sum, vfloat scale, vfloat bias) const {
    vfloat y = sum * scale;
    if constexpr (HAS_SCALES<X>) y *= scales;
    if (OFFSETS && has_offsets) y += scale != 0 ? offsets : vfloat{};
    return y + bias;
  }
};

// A gate is a pointwise function of one weight's dequantized output, or of two weights' outputs. NoGate is the identity.
struct NoGate {
  template <class V>
  QP_INLINE V operator()(const V& v) const { return v; }
};

template <class Gate> constexpr int FACTORS_OF = std::is_invocable_v<Gate, vfloat> ? 1 : 2;

template <class Gate, class Factor>
QP_INLINE auto apply_gate(const Gate& gate, const Factor& factor) {
  if constexpr (FACTORS_OF<Gate> == 1) return gate(factor(0));
  else return gate(factor(0), factor(1));
}

}  // namespace qp
#endif
