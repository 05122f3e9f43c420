// Attention's outer loops. D is the head size of queries and keys, and DV that of values. The result is [batch * queries][heads * DV],
// which is the next layer's [M][K], as floats or as that layer's int8 codes.
#ifndef QP_ATTENTION_H
#define QP_ATTENTION_H

namespace qp {

// With fewer queries, packing the keys and values to bf16 costs as much as the faster multiplies save.
constexpr int FEWEST_BF16_QUERIES = 17;
// Up to this many queries take dot products (attention_few.h). With one query in each lane, too many lanes would be empty.
constexpr int FEW_QUERIES = 12;

// The output of GROUP heads for LANES queries: GROUP * DV columns from output column n on. Lane 0 is row m, and lanes first:last are valid.
struct ResultTile {
  const vfloat* columns;
  int64_t m, n;
  int first, last;
};

// Attention for many queries. A task is a block of queries for GROUP adjacent heads, and `finish` gets its results. With ALIGNED, each vector
// of queries starts at an output row that is a multiple of LANES, as interleaved codes need. It may then start before a sequence's query 0.
template <int D, int DV, int GROUP, bool ALIGNED, bool MAY_ROUND, class T, class Mask>
inline void attend_many(const Attention<T, Mask>& all, int threads, Callback<const ResultTile&> finish) {
  constexpr int BLOCK = QUERY_VECTORS * LANES, WIDTH = GROUP * DV;
  const bool is_shifted = ALIGNED && all.batch > 1 && all.queries % LANES;
  const int64_t blocks = ceil_div(all.queries + is_shifted * (LANES - 1), BLOCK), groups = all.heads / GROUP, count = all.batch * groups * blocks;
  const int team = std::min<int64_t>(count, all.team(D + DV, threads));
  const auto locate = [&](int64_t task) {
    const int64_t b = task / blocks / groups;
    return std::array{b, task / blocks % groups * GROUP, task % blocks * BLOCK - is_shifted * (b * all.queries % LANES)};
  };
  struct Scratch {
    Fp32Attention<D, DV, T> fp32;
    vfloat result[QUERY_VECTORS][WIDTH];
#ifdef QP_BF16
    Bf16Attention<D, DV, T> bf16;
    PackedHead<D, DV, T> packed[GROUP];
    RowPrefetcher<D, DV, T> next_head[GROUP] = {};
#endif
  };
#ifdef QP_BF16
  const int64_t packed_size = MAY_ROUND && all.queries >= FEWEST_BF16_QUERIES ? PackedHead<D, DV, T>::size(all.keys) : 0;
  const auto buffer = on_heap<vbits>(team * GROUP * packed_size);
#endif
  run_tasks(count, team, [&](Tasks& tasks) {
    const auto scratch = on_heap<Scratch>();
#ifdef QP_BF16
    Multiplier<Word::BF16> multiplier;
    for (int i = 0; packed_size && i < GROUP; ++i) scratch->packed[i].set_buffer(&buffer[(tasks.thread * GROUP + i) * packed_size], all.keys);
#endif
    for (int64_t task; tasks.take(task);) {
      const auto [b, h, first] = locate(task);
      const auto [next_b, next_h, next_first] = locate(std::min(task + 1, count - 1));
      const int vectors = ceil_div(std::clamp<int64_t>(all.queries - first, 0, BLOCK), LANES);
      for (int i = 0; vectors && i < GROUP; ++i) {
        const Head<T, Mask> head = all.head(b, h + i);
#ifdef QP_BF16
        if constexpr (MAY_ROUND)
          if (packed_size && scratch->packed[i].try_pack(head)) {
            if (first <= 0) {  // Packing reads a whole head at once, so the next head's first rows are prefetched throughout this one.
              const auto [then_b, then_h, _] = locate(std::min(task + blocks, count - 1));
              const Head<T, Mask> then = all.head(then_b, then_h + i);
              scratch->next_head[i] = {then.k, then.v, then.q, int(std::min<int64_t>(all.keys, 256)), int(std::min<int64_t>(all.queries, 256))};
            }
            for (int v = 0; v < vectors; v += 2)
              scratch->bf16.attend(multiplier, head, scratch->packed[i], first + v * LANES, std::min(2, vectors - v),
                                   scratch->next_head[i], scratch->result[v] + i * DV, WIDTH);
            continue;
          }
#endif
        const Head<T, Mask> ahead = i + 1 < GROUP ? all.head(b, h + i + 1) : all.head(next_b, next_h);
        const RowPrefetcher<D, DV, T> next = {ahead.k, ahead.v, ahead.q.of(0, 0, ahead.nearest(i + 1 < GROUP ? first : next_first)),
                                              scratch->fp32.KEYS, BLOCK};
        scratch->fp32.attend(head, first, vectors, next, scratch->result[0] + i * DV, WIDTH);
      }
      for (int64_t v = 0, row = first; v < vectors; ++v, row += LANES)
        finish({scratch->result[v], b * all.queries + row, h * DV,
                int(std::max<int64_t>(-row, 0)), int(std::min<int64_t>(LANES, all.queries - row))});
    }
  });
}

// For an int8 cache: dequantizes all keys and values first. With many queries, the copy costs little by comparison.
template <int D, int DV, int GROUP, bool ALIGNED, bool MAY_ROUND, class T, class Mask>
inline void attend_many(const Attention<T, Mask, int8_t>& all, int threads, Callback<const ResultTile&> finish) {
  static_assert(D == DV);
  const auto buffer = on_heap<vbits>(ceil_div(all.batch * (all.key_heads + all.value_heads) * all.keys * D * sizeof(T), sizeof(vbits)));
  const auto floats = [&](const Heads<int8_t>& rows, int64_t heads, T* out) {
    const auto of_head = [&](int64_t head, const int8_t*& first) { first = rows.of(head / heads, head % heads).data; };
    from_cache<D>(of_head, all.batch * heads, all.keys, rows.row_stride, nullptr, out, threads);
    return Heads<T>{out, heads * all.keys * D, all.keys * D, D};
  };
  T *const keys = (T*)buffer.get(), *const values = keys + all.batch * all.key_heads * all.keys * D;
  const Attention<T, Mask> copy = {all.q, floats(all.k, all.key_heads, keys), floats(all.v, all.value_heads, values), all.mask, all.batch,
                                   all.heads, all.key_heads, all.value_heads, all.queries, all.keys, all.scale, all.causal};
  attend_many<D, DV, GROUP, ALIGNED, MAY_ROUND>(copy, threads, finish);
}

// With MAY_ROUND, both matmuls may run in bf16. TILE is the number of query heads that FewQueries handles for each read of shared keys.
template <int D, int DV, Rows ROWS, int TILE, bool MAY_ROUND, class T, class Mask, class Key>
inline void attention(const Attention<T, Mask, Key>& all, T* out, int threads) {
  if constexpr (ROWS != Rows::FEW)
    if (all.queries > FEW_QUERIES)
      return attend_many<D, DV, 1, false, MAY_ROUND>(all, threads, [&](const ResultTile& result) {
        QP_LOOP for (int d = 0; d < DV; d += LANES)
          transpose_block([&](int lane) QP_LAMBDA { return result.columns[d + lane]; }, [&](int lane, vfloat row) QP_LAMBDA {
            if (lane < result.last) narrow(out + (result.m + lane) * all.heads * DV + result.n + d, row);
          });
      });
  if constexpr (ROWS != Rows::MANY) FewQueries<D, DV, TILE, T, Mask, Key>(all).run(out, threads);
}

template <int D, int DV, Rows ROWS, int TILE, bool MAY_ROUND, bool ROTATE, class T, class Mask, class Key>
inline void attention_to_codes(const Attention<T, Mask, Key>& all, const NextLayer next, int threads) {
  constexpr int WIDTH = std::lcm(DV, 64);
  const int64_t rows = all.batch * all.queries, width = all.heads * DV;
  if constexpr (ROWS != Rows::FEW)
    if (all.queries > FEW_QUERIES) {
      const int64_t count = ceil_div(rows, LANES) * width / 64;
      const auto held = on_heap<Held>(count);
      if (rows % LANES) std::memset((void*)&held[count - width / 64], 0, width / 64 * sizeof(Held));
      attend_many<D, DV, WIDTH / DV, true, MAY_ROUND>(all, threads, [&](const ResultTile& result) {
        Held* out = &held[(result.m / LANES * width + result.n) / 64];
        const bool is_shared = result.last - result.first < LANES;  // The other lanes are another sequence's rows, or lie past the last row.
        Held own;
        QP_LOOP for (int d = 0; d < WIDTH; d += 32) {
          (is_shared ? own : out[d / 64]).template put<ROTATE>(result.n + d, next.pre_scale,
              [&](int c) QP_LAMBDA { return load_as<Batch<vfloat>>(result.columns + d + c); });
          if (is_shared && d % 64) out[d / 64].copy_lanes(own, result.first, result.last);
        }
      });
      return round_held(held.get(), rows, width, threads, next);
    }
  if constexpr (ROWS != Rows::MANY) {
    const auto floats = on_heap<float>(rows * width);
    FewQueries<D, DV, TILE, T, Mask, Key>(all).run(floats.get(), threads);
    quantize_as_held<ROTATE>(floats.get(), rows, width, threads, next);
  }
}

}  // namespace qp
#endif
