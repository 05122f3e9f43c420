// fp32 attention, which takes most of the time once the GEMMs are fast. Keys and values are read
// where they lie, with no packing, and heads that share them (GQA) need no copies.
//
// Many queries go along the lanes, as the GEMM's rows do: keys and values are broadcast against them,
// and the softmax needs no work across lanes. A few queries take dot products along the head.
// Both skip the keys that the mask rules out. Head sizes are multiples of 16.
#ifndef QP_ATTENTION_H
#define QP_ATTENTION_H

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

// A mask is floats to add, or booleans that allow.
QP_INLINE vfloat mask_terms(const float* mask, int64_t count) { return widen(mask, count); }
QP_INLINE vfloat mask_terms(const bool* mask, int64_t count) {
  return widen((const int8_t*)mask, count) != 0 ? vfloat{} : vfloat{} - INFINITY;
}

enum class Masked { NONE, SOME, ALL };

template <class Mask>
inline Masked masking(const Heads<Mask>& mask, int rows, int64_t first, int keys) {
  if (!mask.data) return Masked::NONE;
  vint changes = {}, allows = {};
  for (int row = 0; row < (mask.row_stride ? rows : 1); ++row)
    for (int key = 0; key < keys; key += LANES) {
      const vfloat terms = mask_terms(mask[row] + first + key, keys - key);
      const vint inside = lane_numbers() < keys - key;
      changes |= inside & (terms != 0), allows |= inside & (terms != -INFINITY);
    }
  return !lane_sum(allows) ? Masked::ALL : lane_sum(changes) ? Masked::SOME : Masked::NONE;
}

// out[c] = start(c) + the sum over i of in[i] * scalars[i * step + c * stride], for C columns.
template <int V, int C, class Start>
QP_INLINE void broadcast_tile(const vfloat (*in)[V], int depth, const float* scalars, int64_t step, int64_t stride,
                              vfloat (*out)[V], const Start& start) {
  vfloat sums[C][V];
  QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = start(out[c], v);
  _Pragma("GCC unroll 2") for (int i = 0; i < depth; ++i, scalars += step)
    QP_UNROLL for (int c = 0; c < C; ++c) {
      const vfloat scalar = splat(scalars[c * stride]);
      QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = multiply_add(in[i][v], scalar, sums[c][v]);
    }
  QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) out[c][v] = sums[c][v];
}

template <int V, int C = 6, class Start>
inline __attribute__((noinline)) void broadcast_product(const vfloat (*in)[V], int depth, const float* scalars,
    int64_t step, int64_t stride, vfloat (*out)[V], int columns, const Start& start) {
  for (; columns >= C; columns -= C, scalars += C * stride, out += C)
    broadcast_tile<V, C>(in, depth, scalars, step, stride, out, start);
  if constexpr (C > 1) if (columns) broadcast_product<V, C / 2>(in, depth, scalars, step, stride, out, columns, start);
}

// One head of one batch item. A query that may see no key gets zeros, as in torch.
template <int D, int DV, class Mask>
struct Head {
  static constexpr int KEYS = 64;  // A block's scores, the queries and the sums share L1 and L2.
  Heads<float> q, k, v;
  Heads<Mask> mask;
  float* out;
  int64_t out_stride, keys;
  float scale;
  bool causal;
  Heads<float> next_q, next_k;  // of the next task

  // At most V * LANES queries, from `first` on.
  template <int V>
  void many(int64_t first, int rows) const {
    if constexpr (V > 1) if (rows <= V / 2 * LANES) return many<V / 2>(first, rows);
    vfloat queries[D][V], sums[DV][V] = {}, scores[KEYS][V], top[V], total[V] = {}, kept[V];
    for (int i = 0; i < V; ++i) {
      top[i] = vfloat{} - FLT_MAX;
      for (int d = 0; d < D; d += LANES)
        turned([&](int lane) { return widen(q[first + std::min(i * LANES + lane, rows - 1)] + d); },
               [&](int lane, vfloat column) { queries[d + lane][i] = column * scale; });
    }
    const Heads<Mask> own = mask.of(0, 0, first);
    const int64_t end = causal ? std::min(keys, first + rows) : keys;
    for (int64_t start = 0; start < end; start += KEYS) {
      const int count = std::min<int64_t>(KEYS, end - start);
      const Masked masked = masking(own, rows, start, count);
      if (masked == Masked::ALL) continue;
      broadcast_product<V>(queries, D, k[start], 1, k.row_stride, scores, count, [](vfloat*, int) { return vfloat{}; });
      for (int i = 0; i < V; ++i) {
        for (int key = 0; masked == Masked::SOME && key < count; key += LANES)
          turned([&](int lane) { return mask_terms(own[std::min(i * LANES + lane, rows - 1)] + start + key, count - key); },
                 [&](int lane, vfloat terms) { if (key + lane < count) scores[key + lane][i] += terms; });
        for (int64_t key = std::max(first + i * LANES + 1, start); causal && key < start + count; ++key)
          scores[key - start][i] = lane_numbers() < int(key - first - i * LANES) ? vfloat{} - INFINITY : scores[key - start][i];
      }
      const bool is_last = start + KEYS >= end;
      soften(scores, count, top, total, kept, [&](int key) {
        prefetch<DV>(v.data, (start + key) * v.row_stride);
        prefetch<D>(is_last ? next_k.data : k[start + KEYS], key * k.row_stride);
        if (is_last) prefetch<D>(next_q.data, key * q.row_stride), prefetch<DV>(out, (first + key) * out_stride);
      });
      broadcast_product<V>(scores, count, v[start], v.row_stride, 1, sums, DV, [&](vfloat* old, int i) { return old[i] * kept[i]; });
    }
    for (int i = 0; i * LANES < rows; ++i) {
      const vfloat inverse = total[i] == 0 ? vfloat{} : 1 / total[i];
      for (int d = 0; d < DV; d += LANES)
        turned([&](int lane) { return sums[d + lane][i] * inverse; }, [&](int lane, vfloat row) {
          if (i * LANES + lane < rows) store(out + (first + i * LANES + lane) * out_stride + d, row);
        });
    }
  }

  void one(int64_t row) const {
    vfloat query[D / LANES], sums[DV / LANES] = {}, total = {};
    for (int d = 0; d < D / LANES; ++d) query[d] = widen(q[row] + d * LANES) * scale;
    float top = -FLT_MAX;
    const int64_t end = causal ? std::min(keys, row + 1) : keys;
    for (int64_t start = 0; start < end; start += LANES) {
      const int count = std::min<int64_t>(LANES, end - start);
      vfloat scores = mask.data ? mask_terms(mask[row] + start, count) : vfloat{};
      scores = lane_numbers() < count ? scores : vfloat{} - INFINITY;
      if (!lane_sum(scores != -INFINITY)) continue;
      vfloat products = {};
      turned([&](int lane) {
        vfloat parts = {};
        const float* const key = k[start + std::min(lane, count - 1)];
        QP_UNROLL for (int d = 0; d < D / LANES; ++d) parts = multiply_add(query[d], widen(key + d * LANES), parts);
        return parts;
      }, [&](int, vfloat part) { products += part; });
      scores += products;
      const float before = std::exchange(top, std::max(top, lane_max(scores)));
      const vfloat kept = exp_below_zero(vfloat{} + (before - top)), weights = exp_below_zero(scores - top);
      total = multiply_add(total, kept, weights);
      QP_UNROLL for (vfloat& sum : sums) sum *= kept;
      for (int key = 0; key < count; ++key)
        QP_UNROLL for (int d = 0; d < DV / LANES; ++d)
          sums[d] = multiply_add(splat(weights[key]), widen(v[start + key] + d * LANES), sums[d]);
    }
    const float sum = lane_sum(total), inverse = sum == 0 ? 0 : 1 / sum;
    for (int d = 0; d < DV / LANES; ++d) store(out + row * out_stride + d * LANES, sums[d] * inverse);
  }

 private:
  // One step of the running softmax. `kept` is what the earlier blocks' sums must be multiplied by.
  // It reads no memory, so upcoming(key) prefetches during it.
  template <int V, class Upcoming>
  static QP_INLINE void soften(vfloat (*scores)[V], int count, vfloat* top, vfloat* total, vfloat* kept,
                               const Upcoming& upcoming) {
    vfloat highest[V], added[V] = {};
    QP_UNROLL for (int i = 0; i < V; ++i) highest[i] = top[i];
    for (int key = 0; key < count; ++key)
      QP_UNROLL for (int i = 0; i < V; ++i) highest[i] = scores[key][i] > highest[i] ? scores[key][i] : highest[i];
    for (int key = 0; key < count; ++key) {
      upcoming(key);
      QP_UNROLL for (int i = 0; i < V; ++i) added[i] += scores[key][i] = exp_below_zero(scores[key][i] - highest[i]);
    }
    QP_UNROLL for (int i = 0; i < V; ++i) {
      kept[i] = exp_below_zero(top[i] - highest[i]);
      top[i] = highest[i], total[i] = multiply_add(total[i], kept[i], added[i]);
    }
  }
};

struct AttentionSizes {
  int64_t batch, heads, key_heads, value_heads, queries, keys;
};

// `out` is [batch][query][head][DV], as the layer after it reads it.
template <int D, int DV, Rows ROWS, class Mask>
inline void attention(Heads<float> q, Heads<float> k, Heads<float> v, Heads<Mask> mask, float* out, AttentionSizes n,
                      float scale, bool causal, int threads) {
  constexpr int BLOCK = TILE_VECTORS * LANES;
  const int64_t blocks = ceil_div(n.queries, BLOCK), tasks = n.batch * n.heads * blocks;
  const int64_t key_group = n.heads / n.key_heads, value_group = n.heads / n.value_heads;
  const auto place = [&](int64_t task) {
    return std::array{task / blocks / n.heads, task / blocks % n.heads, task % blocks * BLOCK};
  };
  const double work = 4.0 * n.batch * n.heads * n.queries * n.keys * (D + DV);
  parallel_runs(tasks, work, threads, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const auto [b, h, row] = place(task);
      const auto [next_b, next_h, next_row] = place(std::min(task + 1, last - 1));
      const Head<D, DV, Mask> head = {
          q.of(b, h), k.of(b, h / key_group), v.of(b, h / value_group), mask.of(b, h),
          out + (b * n.queries * n.heads + h) * DV, n.heads * DV, n.keys, scale, causal,
          q.of(next_b, next_h, next_row), k.of(next_b, next_h / key_group)};
      const int rows = std::min<int64_t>(BLOCK, n.queries - row);
      if (n.queries > FEW_ROWS) {
        if constexpr (ROWS != Rows::FEW) head.template many<TILE_VECTORS>(row, rows);
      } else if constexpr (ROWS != Rows::MANY) {
        for (int i = 0; i < rows; ++i) head.one(i);
      }
    }
  });
}

}  // namespace qp
#endif
