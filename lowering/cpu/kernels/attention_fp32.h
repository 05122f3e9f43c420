// Flash attention in fp32, with one query in each lane. Elements of the keys and values are broadcast against the queries. They need
// no packing, so fp32 ones are read in place, and heads that share them (GQA) need no copies.
#ifndef QP_ATTENTION_FP32_H
#define QP_ATTENTION_FP32_H

namespace qp {

// A block of keys or values as fp32. 16-bit rows are converted into this buffer once for all a task's queries, and fp32 rows are not copied.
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

// Prefetches the keys, values and queries of the next block. Requesting them all at once would stall the core, so the
// inner loops request one row at a time.
template <int D, int DV, class T>
struct RowPrefetcher {
  Heads<T> k, v, q;
  int keys, queries, row = 0;

  QP_INLINE void prefetch_row() {
    if (row < keys) prefetch<D>(k.data, row * k.row_stride), prefetch<DV>(v.data, row * v.row_stride);
    if (row < queries) prefetch<D>(q.data, row * q.row_stride);
    row += row < std::max(keys, queries);
  }
};

constexpr int QUERY_VECTORS = LANES == 8 ? 2 : 4;  // A tile of QUERY_VECTORS x 6 accumulators fills three quarters of the registers.
using Column = vfloat[QUERY_VECTORS];  // one value for each of a task's queries

// A small GEMM, for both Q * K^T and P * V: out[c] = the sum over i < depth of in[i] * scalars[i * step + c * stride], for c < columns.
// If `rescale` is not null, the old out[c] * rescale is added.
struct Product {
  const Column* in;
  int depth;
  const float* scalars;
  int64_t step, stride;
  Column* out;
  int columns;
  const vfloat* rescale;

  // Computes query vectors first:last of every column, in register tiles of at most V vectors x 6 columns.
  template <int V = QUERY_VECTORS, class Next>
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
  QP_SHARED void tile(int first, int column, Next& prefetcher) const {
    vfloat sums[C][V] = {};
    Column* const to = out + column;
    if (rescale) QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = to[c][first + v] * rescale[first + v];
    const float* from = scalars + column * stride;
    QP_LOOP for (int i = 0; i < depth; ++i, from += step) {
      if (i % 8 == 0) prefetcher.prefetch_row();
      QP_UNROLL for (int c = 0; c < C; ++c) {
        const vfloat scalar = splat(from[c * stride]);
        QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = multiply_add(in[i][first + v], scalar, sums[c][v]);
      }
    }
    QP_UNROLL for (int c = 0; c < C; ++c) QP_UNROLL for (int v = 0; v < V; ++v) to[c][first + v] = sums[c][v];
  }
};

// One thread's scratch buffers and loops, for up to QUERY_VECTORS * LANES queries at a time.
template <int D, int DV, class T>
struct Fp32Attention {
  static constexpr int KEYS = 64;  // Keys in a block: few enough that the scores, queries and accumulators stay in L1 and L2.
  Column queries[D], sums[DV], scores[KEYS];
  FloatRows<T, D, KEYS> key_rows;
  FloatRows<T, DV, KEYS> value_rows;

  // Attends `vectors` vectors of queries from `first` on. Output column d of vector v goes to result[v * stride + d].
  template <class Mask>
  QP_SHARED void attend(const Head<T, Mask>& head, int64_t first, int vectors, const RowPrefetcher<D, DV, T>& next_task, vfloat* result, int stride) {
    Column row_max, total = {}, rescale;
    QP_LOOP for (int i = 0; i < vectors; ++i) {
      row_max[i] = splat(-FLT_MAX);
      QP_LOOP for (int d = 0; d < D; d += LANES)
        transpose_block([&](int lane) { return widen(head.q[head.nearest(first + i * LANES + lane)] + d); },
               [&](int lane, vfloat column) { queries[d + lane][i] = column * head.scale; });
    }
    const int64_t last = first + vectors * LANES, end = head.end(first, last);
    bool has_sums = false;
    for (int64_t start = 0; start < end; start += KEYS) {
      const int count = std::min<int64_t>(KEYS, end - start);
      const Masked masked = head.masking(first, last, start, count);
      if (masked == Masked::ALL) continue;
      RowPrefetcher<D, DV, T> next = next_task;
      if (start + KEYS < end) next.k = head.k.of(0, 0, start + KEYS), next.v = head.v.of(0, 0, start + KEYS), next.queries = 0;
      const Heads<float> own_keys = key_rows.of(head.k, start, count), own_values = value_rows.of(head.v, start, count);
      Product{queries, D, own_keys.data, 1, own_keys.row_stride, scores, count, nullptr}.run(0, vectors, next);
      QP_LOOP for (int i = 0; i < vectors; ++i) {
        head.apply(masked, first + i * LANES, start, count, &scores[0][i], QUERY_VECTORS);
        rescale[i] = softmax_step(i, count, row_max[i], total[i]);
      }
      Product{scores, count, own_values.data, own_values.row_stride, 1, sums, DV, has_sums ? rescale : nullptr}.run(0, vectors, next);
      has_sums = true;
    }
    if (!has_sums) std::memset(sums, 0, sizeof sums);
    QP_LOOP for (int i = 0; i < vectors; ++i) {
      const vfloat inverse = inverse_or_zero(total[i]);
      QP_LOOP for (int d = 0; d < DV; ++d) result[i * stride + d] = sums[d][i] * inverse;
    }
  }

 private:
  // Online softmax for query vector i over one block of keys. Updates the running max and total, and returns the factor for the earlier sums.
  QP_INLINE vfloat softmax_step(int i, int count, vfloat& row_max, vfloat& total) {
    vfloat highest = row_max, added = {};
    for (int key = 0; key < count; key += 2) highest = larger(larger(scores[key][i], scores[std::min(key + 1, count - 1)][i]), highest);
    _Pragma("GCC unroll 2") for (int key = 0; key < count; ++key) added += scores[key][i] = exp_below_zero(scores[key][i] - highest);
    const vfloat rescale = exp_below_zero(std::exchange(row_max, highest) - highest);
    total = multiply_add(total, rescale, added);
    return rescale;
  }
};

}  // namespace qp
#endif
