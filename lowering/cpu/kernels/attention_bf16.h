// Flash attention with both matmuls in bf16, on AMX or AVX-512 BF16, by the microkernels in tiles.h. Keys and transposed values play the role
// of weight rows, and are packed once for all the queries of a head. The softmax and the accumulators are fp32.
// Along the reduction axis, a word packs elements i and i + 16 of each 32, so that two fp32 vectors pack into one with no shuffle.
#if defined(QP_BF16) && !defined(QP_ATTENTION_BF16_H)
#define QP_ATTENTION_BF16_H

namespace qp {

// Within 8e-5 of 2^t, for t <= 0.
QP_INLINE vfloat coarse_exp2(vfloat t) { return times_two_to(polynomial(above_floor(t), 0.07802445f, {0.226068f, 0.69583282f, 0.99992533f}), t); }

template <int D, int DV, class T>
class PackedHead {
  static constexpr bool IS_EXACT = std::is_same_v<T, c10::BFloat16>;
  // Rounding to bf16 changes a score by about 0.001 * the L2 norm of its terms, scale * q[d] * k[d]. If that norm's RMS over the head is above
  // this limit, the error would exceed what int8 layers have already put into the queries and keys, and the head runs in fp32.
  static constexpr float LARGEST_TERMS = 12;
  std::array<const void*, 4> checked = {};
  int64_t end = -1;
  vfloat key_squares[D / LANES];
  bool is_finite, is_suited;

 public:
  static constexpr int KEYS = 128, KEY_WORDS = ceil_div(D, 32) * 16, VALUE_ROWS = ceil_div(DV, 32) * 32;
  vbits *keys, *values;  // In words: [key][KEY_WORDS], and transposed as [key / KEYS][VALUE_ROWS][KEYS / 2].

  static int64_t size(int64_t count) { return ceil_div(count, KEYS) * KEYS * (KEY_WORDS + VALUE_ROWS / 2) / LANES; }

  void set_buffer(vbits* buffer, int64_t count) { keys = buffer, values = buffer + ceil_div(count, KEYS) * KEYS * KEY_WORDS / LANES; }

  // Packs the head's keys and values, unless they are packed already. Returns whether bf16 is precise enough for this head.
  template <class Mask>
  QP_SHARED bool try_pack(const Head<T, Mask>& head) {
    const auto last = std::exchange(checked, {head.q.data, head.k.data, head.v.data, head.mask.data});
    if (last == checked) return is_suited;
    const int64_t seen = head.end(0, head.queries);
    if (std::exchange(end, seen) != seen || last[1] != checked[1] || last[2] != checked[2]) pack(head.k, head.v);
    vfloat query_squares[D / LANES] = {}, terms = {};
    for (int64_t row = 0; !IS_EXACT && row < head.queries; ++row)
      QP_UNROLL for (int d = 0; d < D; d += LANES) add_square(query_squares[d / LANES], widen(head.q[row] + d));
    for (int i = 0; i < D / LANES; ++i) terms += query_squares[i] * key_squares[i];
    return is_suited = is_finite && head.scale > 0 && head.scale * std::sqrt(lane_sum(terms) / head.queries / end) <= LARGEST_TERMS;
  }

 private:
  static QP_INLINE void add_square(vfloat& sum, vfloat v) { sum = multiply_add(v, v, sum); }

  // Unless T is bf16, subtracts key 0 from every key. The softmax is unchanged, and a common bias no longer uses up bf16's few mantissa bits.
  QP_SHARED void pack(const Heads<T> k, const Heads<T> v) {
    const int64_t count = end, whole = ceil_div(count, 32) * 32;
    vfloat squares[D / LANES] = {}, nan_probes[4] = {};
    vbits* out = keys;
    for (int64_t key = 0; key < count; ++key) {
      const auto part = [&](int d) QP_LAMBDA {
        if (d >= D) return vfloat{};
        const vfloat own = IS_EXACT ? widen(k[key] + d) : widen(k[key] + d) - widen(k[0] + d);
        return add_square(squares[d / LANES], own), own;
      };
      QP_UNROLL for (int d = 0; d < D; d += 32) *out++ = pack_bf16(part(d), part(d + 16));
    }
    std::fill_n(out, (whole - count) * KEY_WORDS / LANES, vbits{});
    for (int64_t key = 0; key < whole; key += 32)
      QP_LOOP for (int d = 0; d < VALUE_ROWS; d += LANES) {
        const auto part = [&](int row) QP_LAMBDA {
          const vfloat own = d < DV && key + row < count ? widen(v[key + row] + d) : vfloat{};
          return nan_probes[row % 4] = multiply_add(own, vfloat{}, nan_probes[row % 4]), own;
        };
        vbits* const rows = values + (key / KEYS * VALUE_ROWS + d) * (KEYS / 32) + key % KEYS / 32;
        transpose_block([&](int row) QP_LAMBDA { return pack_bf16(part(row), part(row + 16)); },
               [&](int lane, vfloat words) QP_LAMBDA { rows[lane * (KEYS / 32)] = (vbits)words; });
      }
    std::copy_n(squares, D / LANES, key_squares);
    is_finite = lane_sum((nan_probes[0] + nan_probes[1]) + (nan_probes[2] + nan_probes[3])) == 0;
  }
};

// One thread's scratch buffers and loops, for up to 2 * LANES queries at a time. `weights` holds the unnormalized probabilities in bf16.
template <int D, int DV, class T>
struct Bf16Attention {
  using Packed = PackedHead<D, DV, T>;
  static constexpr int KEYS = Packed::KEYS, KEY_WORDS = Packed::KEY_WORDS, VALUE_ROWS = Packed::VALUE_ROWS;
  vbits queries[2][KEY_WORDS], weights[2][KEYS / 2];
  vfloat scores[2][KEYS], sums[2][VALUE_ROWS];

  // Attends `vectors` vectors of queries from `first` on. Output column d of vector v goes to result[v * stride + d].
  template <class Mask>
  QP_SHARED void attend(Multiplier<Word::BF16>& multiplier, const Head<T, Mask>& head, const Packed& packed, int64_t first, int vectors,
                        RowPrefetcher<D, DV, T>& next, vfloat* result, int stride) {
    const auto multiply = [&](const auto& in, const vbits* rows, int row_words, int words, auto& out, int cols, bool accumulates) QP_LAMBDA {
      const Operands at = {(const int8_t*)in, sizeof in[0], (const int8_t*)rows, 4 * row_words, words,
                           (vbits*)out, int64_t(std::size(out[0])), accumulates};
      multiplier.multiply(at, vectors, cols, [](int, int) { return NoHooks{}; });
    };
    vfloat row_max[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, total[2] = {};
    QP_LOOP for (int i = 0; i < vectors; ++i)
      QP_LOOP for (int d = 0; d < D; d += 32)
        transpose_block([&](int lane) QP_LAMBDA {
          const T* const own = head.q[head.nearest(first + i * LANES + lane)] + d;
          return pack_bf16(widen(own), D % 32 && d + 16 == D ? vfloat{} : widen(own + 16));
        }, [&](int lane, vfloat words) QP_LAMBDA { queries[i][d / 2 + lane] = (vbits)words; });
    const int64_t last = first + vectors * LANES, end = head.end(first, last);
    // A float mask must be added to scaled scores. Without one, the scale is folded into the exponent's factor.
    const bool scales_first = head.ADDS_MASK && head.mask.data;
    const float factor = 1.44269504f * (scales_first ? 1 : head.scale);
    bool has_sums = false;
    for (int64_t start = 0; start < end; start += KEYS) {
      const int count = std::min<int64_t>(KEYS, end - start), whole = ceil_div(count, 32) * 32;
      const Masked masked = head.masking(first, last, start, count);
      if (masked == Masked::ALL) continue;
      multiply(queries, packed.keys + start * KEY_WORDS / LANES, KEY_WORDS, KEY_WORDS, scores, count, false);
      QP_LOOP for (int i = 0; i < vectors; ++i) {
        for (int key = 0; scales_first && key < count; ++key) scores[i][key] *= head.scale;
        head.apply(masked, first + i * LANES, start, count, scores[i], 1);
        std::fill(scores[i] + count, scores[i] + whole, splat(-INFINITY));
        const vfloat rescale = softmax_step(i, whole, factor, row_max[i], total[i], next);
        if (has_sums) QP_UNROLL for (int d = 0; d < DV; ++d) sums[i][d] *= rescale;
      }
      multiply(weights, packed.values + start / 32 * VALUE_ROWS, KEYS / 2, whole / 2, sums, DV, std::exchange(has_sums, true));
    }
    if (!has_sums) std::memset(sums, 0, sizeof sums);
    QP_LOOP for (int i = 0; i < vectors; ++i) {
      const vfloat inverse = inverse_or_zero(total[i]);
      QP_UNROLL for (int d = 0; d < DV; ++d) result[i * stride + d] = sums[i][d] * inverse;
    }
  }

 private:
  // Online softmax for query vector i over one block of keys. Updates the running max and total, and returns the factor for the earlier sums.
  QP_INLINE vfloat softmax_step(int i, int count, float factor, vfloat& row_max, vfloat& total, RowPrefetcher<D, DV, T>& next) {
    const vfloat* const own = scores[i];
    vfloat maxima[4] = {row_max, row_max, row_max, row_max}, added = {};
    QP_LOOP for (int key = 0; key < count; key += 4) QP_UNROLL for (int j = 0; j < 4; ++j) maxima[j] = larger(own[key + j], maxima[j]);
    const vfloat highest = larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3]));
    QP_LOOP for (int group = 0; group < count / 2; group += 4) {
      QP_UNROLL for (int d = 0; d < 64; d += D) next.prefetch_row();
      QP_UNROLL for (int j = 0; j < 4; ++j) {
        const int key = group / 16 * 16 + group + j;
        const vfloat low = coarse_exp2((own[key] - highest) * factor), high = coarse_exp2((own[key + 16] - highest) * factor);
        added += low + high, weights[i][group + j] = pack_bf16(low, high);
      }
    }
    const vfloat rescale = exp_below_zero((std::exchange(row_max, highest) - highest) * (factor * 0.693147181f));
    total = multiply_add(total, rescale, added);
    return rescale;
  }
};

}  // namespace qp
#endif
