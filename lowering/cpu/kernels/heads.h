// Attention's operands and masking. Head sizes are multiples of 16. With many queries, each lane holds one query, like a row of the tiled
// GEMM. A vector of scores is then one key against LANES queries, and the softmax needs no reduction across lanes.
#ifndef QP_HEADS_H
#define QP_HEADS_H

namespace qp {

// [batch][head][row][column], with a stride of one along the columns. A stride of zero broadcasts.
template <class T>
struct Heads {
  const T* data;
  int64_t batch_stride, head_stride, row_stride;

  Heads of(int64_t batch, int64_t head, int64_t row = 0) const {
    return {data ? data + batch * batch_stride + head * head_stride + row * row_stride : data, 0, 0, row_stride};
  }
  const T* operator[](int64_t row) const { return data + row * row_stride; }
};

// Loads `count` mask entries as terms to add to the scores. A float mask is added as it is. A boolean one gives 0 if true, and -inf if false.
template <class T>
QP_INLINE vfloat mask_terms(const T* mask, int64_t count) { return widen(mask, count); }
QP_INLINE vfloat mask_terms(const bool* mask, int64_t count) {
  return widen((const int8_t*)mask, count) != 0 ? vfloat{} : vfloat{} - INFINITY;
}

enum class Masked { NONE, SOME, ALL };

template <class T, class Mask>
struct Head {
  static constexpr bool ADDS_MASK = !std::is_same_v<Mask, bool>;
  Heads<T> q, k, v;
  Heads<Mask> mask;
  int64_t queries, keys;
  float scale;
  bool causal;

  // Clamps a query's index. A vector of queries may overhang either end, and its extra lanes repeat the nearest query.
  int64_t nearest(int64_t query) const { return std::clamp<int64_t>(query, 0, queries - 1); }

  // One past the last key that queries first:last may attend to. Stopping there skips trailing padding, and the unused part of a static cache.
  int64_t end(int64_t first, int64_t last) const {
    const int64_t most = causal ? std::min(keys, nearest(last - 1) + 1) : keys;
    if (ADDS_MASK || !mask.data) return most;
    int64_t found = 0;
    for (int64_t row = nearest(last - 1); row >= nearest(mask.row_stride ? first : last - 1) && found < most; --row)
      if (const void* const seen = memrchr(mask[row] + found, true, most - found)) found = (const Mask*)seen + 1 - mask[row];
    return found;
  }

  // Classifies the mask over queries first:last x keys start:start + count: it changes no score (NONE), hides every key (ALL), or neither (SOME).
  QP_SHARED Masked masking(int64_t first, int64_t last, int64_t start, int count) const {
    if (!mask.data) return Masked::NONE;
    vint changes = {}, allows = {};
    for (int64_t row = nearest(first); row <= nearest(mask.row_stride ? last - 1 : first); ++row) {
      if constexpr (!ADDS_MASK) {
        changes[0] |= std::memchr(mask[row] + start, false, count) != nullptr, allows[0] |= std::memchr(mask[row] + start, true, count) != nullptr;
        if (changes[0] && allows[0]) break;
      } else for (int key = 0; key < count; key += LANES) {
        const vfloat terms = mask_terms(mask[row] + start + key, count - key);
        const vint inside = lane_numbers() < count - key;
        changes |= inside & (terms != 0), allows |= inside & (terms != -INFINITY);
      }
    }
    return !lane_sum(allows) ? Masked::ALL : lane_sum(changes) ? Masked::SOME : Masked::NONE;
  }

  // Masks scores[key * stride], causally too, for keys start:start + count against the LANES queries from `first` on.
  QP_SHARED void apply(Masked masked, int64_t first, int64_t start, int count, vfloat* scores, int stride) const {
    for (int key = 0; masked == Masked::SOME && key < count; key += LANES) {
      vbits terms[LANES];
      const int rows = mask.row_stride ? LANES : 1;
      QP_LOOP for (int lane = 0; lane < rows; ++lane) terms[lane] = (vbits)mask_terms(mask[nearest(first + lane)] + start + key, count - key);
      if (mask.row_stride) transpose(terms);
      QP_LOOP for (int lane = 0; lane < std::min(LANES, count - key); ++lane)
        scores[(key + lane) * stride] += mask.row_stride ? (vfloat)terms[lane] : splat(load_as<float>((const char*)terms + 4 * lane));
    }
    for (int64_t key = std::max(first + 1, start); causal && key < start + count; ++key) {
      vfloat& score = scores[(key - start) * stride];
      score = lane_numbers() < int(key - first) ? splat(-INFINITY) : score;
    }
  }
};

// The operands of a whole attention op. Key is the type of the keys and values: T, or int8_t for the rows of an int8 cache (cache_rows.h).
template <class T, class Mask, class Key = T>
struct Attention {
  Heads<T> q;
  Heads<Key> k, v;
  Heads<Mask> mask;
  int64_t batch, heads, key_heads, value_heads, queries, keys;
  float scale;
  bool causal;

  Head<T, Mask> head(int64_t b, int64_t h) const {
    return {q.of(b, h), k.of(b, h / (heads / key_heads)), v.of(b, h / (heads / value_heads)), mask.of(b, h), queries, keys, scale, causal};
  }
  int team(int width, int threads) const { return team_for(4.0 * batch * heads * queries * keys * width, threads); }
};

QP_INLINE vfloat larger(vfloat a, vfloat b) { return a > b ? a : b; }

// A query that may see no key gets zeros, as in torch.
QP_INLINE vfloat inverse_or_zero(vfloat total) { return total == 0 ? vfloat{} : 1 / total; }

}  // namespace qp
#endif
