// Attention in fp32 arithmetic, which takes most of the time once the GEMMs are fast. Keys and values are read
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
template <class T>
QP_INLINE vfloat mask_terms(const T* mask, int64_t count) { return widen(mask, count); }
QP_INLINE vfloat mask_terms(const bool* mask, int64_t count) {
  return widen((const int8_t*)mask, count) != 0 ? vfloat{} : vfloat{} - INFINITY;
}

// No key from this one on is allowed. Most of a static cache is empty, and this passes over that part 32 or more keys at a time.
template <class T>
QP_INLINE int64_t allowed_end(const T*, int64_t keys) { return keys; }
QP_INLINE int64_t allowed_end(const bool* mask, int64_t keys) {
  const bool* const last = (const bool*)memrchr(mask, true, keys);
  return last ? last + 1 - mask : 0;
}

// Some rows of keys or values, as floats. 16-bit ones are widened once for all the queries of a task.
template <class T, int WIDTH, int ROWS>
struct FloatRows {
  alignas(64) float values[std::is_same_v<T, float> ? 1 : ROWS * WIDTH];

  QP_INLINE Heads<float> of(const Heads<T>& all, int64_t first, int count) {
    if constexpr (std::is_same_v<T, float>) return all.of(0, 0, first);
    for (int row = 0; row < count; ++row)
      QP_UNROLL for (int d = 0; d < WIDTH; d += LANES) store(values + row * WIDTH + d, widen(all[first + row] + d));
    return {values, 0, 0, WIDTH};
  }
};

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

// The rows that the next block will touch. Asked for all at once they would stall the core, so the
// multiply loops ask for one at a time.
template <int D, int DV, class T>
struct NextRows {
  Heads<T> k, v, q, out;
  int keys, queries, row = 0;

  QP_INLINE void fetch_row() {
    if (row < keys) prefetch<D>(k.data, row * k.row_stride), prefetch<DV>(v.data, row * v.row_stride);
    if (row < queries) prefetch<D>(q.data, row * q.row_stride), prefetch<DV>(out.data, row * out.row_stride);
    ++row;
  }
};

using Column = vfloat[TILE_VECTORS];  // one value for each of a task's queries

// out[c] = the sum over i of in[i] * scalars[i * step + c * stride].
// Unless `kept` is null, what out[c] held is multiplied by it and added.
struct Product {
  const Column* in;
  int depth;
  const float* scalars;
  int64_t step, stride;
  Column* out;
  int columns;
  const vfloat* kept;

  // Vectors first:last of each column, in tiles of at most V by C.
  template <int V = TILE_VECTORS, class Next>
  QP_INLINE void run(int first, int last, Next& next) const {
    for (; last - first >= V; first += V) {
      int c = 0;
      for (; c + 6 <= columns; c += 6) tile<V, 6>(first, c, next);
      for (; c + 2 <= columns; c += 2) tile<V, 2>(first, c, next);
      if (c < columns) tile<V, 1>(first, c, next);
    }
    if constexpr (V > 1) run<V / 2>(first, last, next);
  }

  template <int V, int C, class Next>
  QP_SHARED void tile(int first, int column, Next& upcoming) const {
    vfloat sums[C][V] = {};
    Column* const to = out + column;
    if (kept) QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = to[c][first + v] * kept[first + v];
    const float* from = scalars + column * stride;
    QP_LOOP for (int i = 0; i < depth; ++i, from += step) {
      if (i % 8 == 0) upcoming.fetch_row();
      QP_UNROLL for (int c = 0; c < C; ++c) {
        const vfloat scalar = splat(from[c * stride]);
        QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = multiply_add(in[i][first + v], scalar, sums[c][v]);
      }
    }
    QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) to[c][first + v] = sums[c][v];
  }
};

// One head of one batch item. A query that may see no key gets zeros, as in torch.
template <int D, int DV, class T, class Mask>
struct Head {
  static constexpr int KEYS = 64;  // A block's scores, the queries and the sums share L1 and L2.
  Heads<T> q, k, v;
  Heads<Mask> mask;
  T* out;
  int64_t out_stride, keys;
  float scale;
  bool causal;
  NextRows<D, DV, T> next_task;

  struct Scratch {
    Column queries[D], sums[DV], scores[KEYS];
    FloatRows<T, D, KEYS> key_rows;
    FloatRows<T, DV, KEYS> value_rows;
  };

  // At most a Column of queries, from `first` on.
  void many(int64_t first, int rows, Scratch& __restrict scratch) const {
    const int vectors = ceil_div(rows, LANES);
    Column *const queries = scratch.queries, *const sums = scratch.sums, *const scores = scratch.scores;
    Column top, total = {}, kept;
    QP_LOOP for (int i = 0; i < vectors; ++i) {
      top[i] = splat(-FLT_MAX);
      QP_LOOP for (int d = 0; d < D; d += LANES)
        turned([&](int lane) { return widen(q[first + std::min(i * LANES + lane, rows - 1)] + d); },
               [&](int lane, vfloat column) { queries[d + lane][i] = column * scale; });
    }
    const Heads<Mask> own = mask.of(0, 0, first);
    const int64_t end = causal ? std::min(keys, first + rows) : keys;
    bool has_sums = false;
    for (int64_t start = 0; start < end; start += KEYS) {
      const int count = std::min<int64_t>(KEYS, end - start);
      const Masked masked = masking(own, rows, start, count);
      if (masked == Masked::ALL) continue;
      NextRows<D, DV, T> next = next_task;
      if (start + KEYS < end) next.k = k.of(0, 0, start + KEYS), next.v = v.of(0, 0, start + KEYS), next.queries = 0;
      const Heads<float> own_keys = scratch.key_rows.of(k, start, count), own_values = scratch.value_rows.of(v, start, count);
      Product{queries, D, own_keys.data, 1, own_keys.row_stride, scores, count, nullptr}.run(0, vectors, next);
      QP_LOOP for (int i = 0; i < vectors; ++i) {
        if (masked == Masked::SOME) add_mask(own.of(0, 0, i * LANES), rows - i * LANES, start, count, scores, i);
        for (int64_t key = std::max(first + i * LANES + 1, start); causal && key < start + count; ++key)
          scores[key - start][i] = lane_numbers() < int(key - first - i * LANES) ? splat(-INFINITY) : scores[key - start][i];
        kept[i] = soften(scores, i, count, top[i], total[i]);
      }
      Product{scores, count, own_values.data, own_values.row_stride, 1, sums, DV, has_sums ? kept : nullptr}.run(0, vectors, next);
      has_sums = true;
    }
    if (!has_sums) std::memset(sums, 0, sizeof scratch.sums);
    QP_LOOP for (int i = 0; i < vectors; ++i) {
      const vfloat inverse = total[i] == 0 ? vfloat{} : 1 / total[i];
      QP_LOOP for (int d = 0; d < DV; d += LANES)
        turned([&](int lane) { return sums[d + lane][i] * inverse; }, [&](int lane, vfloat row) {
          if (i * LANES + lane < rows) narrow(out + (first + i * LANES + lane) * out_stride + d, row);
        });
    }
  }

  void one(int64_t row) const {
    vfloat query[D / LANES], sums[DV / LANES] = {}, total = {};
    for (int d = 0; d < D / LANES; ++d) query[d] = widen(q[row] + d * LANES) * scale;
    float top = -FLT_MAX;
    const int64_t seen = causal ? std::min(keys, row + 1) : keys, end = mask.data ? allowed_end(mask[row], seen) : seen;
    for (int64_t start = 0; start < end; start += LANES) {
      const int count = std::min<int64_t>(LANES, end - start);
      vfloat scores = mask.data ? mask_terms(mask[row] + start, count) : vfloat{};
      scores = lane_numbers() < count ? scores : vfloat{} - INFINITY;
      if (!lane_sum(scores != -INFINITY)) continue;
      vfloat parts[LANES] = {};
      QP_UNROLL for (int lane = 0; lane < LANES; ++lane) {
        const T* const key = k[start + std::min(lane, count - 1)];
        QP_UNROLL for (int d = 0; d < D / LANES; ++d) parts[lane] = multiply_add(query[d], widen(key + d * LANES), parts[lane]);
      }
      scores += lane_sums(parts);
      const float before = std::exchange(top, std::max(top, lane_max(scores)));
      const vfloat kept = exp_below_zero(vfloat{} + (before - top)), weights = exp_below_zero(scores - top);
      total = multiply_add(total, kept, weights);
      QP_UNROLL for (vfloat& sum : sums) sum *= kept;
      for (int key = 0; key < count; ++key)
        QP_UNROLL for (int d = 0; d < DV / LANES; ++d)
          sums[d] = multiply_add(splat(weights[key]), widen(v[start + key] + d * LANES), sums[d]);
    }
    const float sum = lane_sum(total), inverse = sum == 0 ? 0 : 1 / sum;
    for (int d = 0; d < DV / LANES; ++d) narrow(out + row * out_stride + d * LANES, sums[d] * inverse);
  }

 private:
  static void add_mask(const Heads<Mask>& mask, int rows, int64_t start, int count, Column* scores, int i) {
    for (int key = 0; key < count; key += LANES) {
      vbits terms[LANES];
      QP_LOOP for (int lane = 0; lane < LANES; ++lane) terms[lane] = (vbits)mask_terms(mask[std::min(lane, rows - 1)] + start + key, count - key);
      transpose(terms);
      QP_LOOP for (int lane = 0; lane < std::min(LANES, count - key); ++lane) scores[key + lane][i] += (vfloat)terms[lane];
    }
  }

  // One step of the running softmax of vector i. Returns what the earlier blocks' sums must be multiplied by.
  static QP_INLINE vfloat soften(Column* scores, int i, int count, vfloat& top, vfloat& total) {
    const auto larger = [](vfloat a, vfloat b) { return a > b ? a : b; };
    vfloat highest = top, added = {};
    for (int key = 0; key < count; key += 2) highest = larger(larger(scores[key][i], scores[std::min(key + 1, count - 1)][i]), highest);
    _Pragma("GCC unroll 2") for (int key = 0; key < count; ++key) added += scores[key][i] = exp_below_zero(scores[key][i] - highest);
    const vfloat kept = exp_below_zero(std::exchange(top, highest) - highest);
    total = multiply_add(total, kept, added);
    return kept;
  }
};

struct AttentionSizes {
  int64_t batch, heads, key_heads, value_heads, queries, keys;
};

// `out` is [batch][query][head][DV], as the layer after it reads it.
template <int D, int DV, Rows ROWS, class T, class Mask>
inline void attention(Heads<T> q, Heads<T> k, Heads<T> v, Heads<Mask> mask, T* out, AttentionSizes n,
                      float scale, bool causal, int threads) {
  constexpr int BLOCK = TILE_VECTORS * LANES;
  const int64_t blocks = ceil_div(n.queries, BLOCK), tasks = n.batch * n.heads * blocks;
  const int64_t key_group = n.heads / n.key_heads, value_group = n.heads / n.value_heads;
  const auto place = [&](int64_t task) {
    return std::array{task / blocks / n.heads, task / blocks % n.heads, task % blocks * BLOCK};
  };
  const Heads<T> outputs = {out, n.queries * n.heads * DV, DV, n.heads * DV};
  const double work = 4.0 * n.batch * n.heads * n.queries * n.keys * (D + DV);
  parallel_runs(tasks, work, threads, [&](int64_t first, int64_t last) {
    const auto scratch = n.queries > FEW_ROWS ? on_heap<typename Head<D, DV, T, Mask>::Scratch>() : nullptr;
    for (int64_t task = first; task < last; ++task) {
      const auto [b, h, row] = place(task);
      const auto [next_b, next_h, next_row] = place(std::min(task + 1, last - 1));
      const Head<D, DV, T, Mask> head = {
          q.of(b, h), k.of(b, h / key_group), v.of(b, h / value_group), mask.of(b, h),
          out + (b * n.queries * n.heads + h) * DV, n.heads * DV, n.keys, scale, causal,
          {k.of(next_b, next_h / key_group), v.of(next_b, next_h / value_group), q.of(next_b, next_h, next_row),
           outputs.of(next_b, next_h, next_row), Head<D, DV, T, Mask>::KEYS, BLOCK}};
      const int rows = std::min<int64_t>(BLOCK, n.queries - row);
      if (n.queries > FEW_ROWS) {
        if constexpr (ROWS != Rows::FEW) head.many(row, rows, *scratch);
      } else if constexpr (ROWS != Rows::MANY) {
        for (int i = 0; i < rows; ++i) head.one(i);
      }
    }
  });
}

}  // namespace qp
#endif
