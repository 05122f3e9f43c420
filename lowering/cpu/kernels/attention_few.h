// Attention for a few queries, as in decoding, by dot products along the head dimension. It is memory-bound, so each key and value is read
// once for TILE query heads that share it (GQA). The keys are split into chunks of CHUNK, which run in parallel, and `join` merges their
// partial softmaxes. The chunks do not depend on the number of threads, so the result is the same bit for bit.
#ifndef QP_ATTENTION_FEW_H
#define QP_ATTENTION_FEW_H

namespace qp {

template <int D, int DV, int TILE, class T, class Mask, class Key>
class FewQueries {
  // An int8 cache holds Hadamard-rotated keys and values. The query is therefore rotated too, and the output is rotated back.
  static constexpr bool IS_CODED = std::is_same_v<Key, int8_t>;
  static constexpr int DEPTH = IS_CODED ? padded(D) : D, WIDTH = IS_CODED ? padded(DV) : DV, CHUNK = 256, BLOCKS = CHUNK / LANES;

  struct Partial {
    vfloat sums[WIDTH / LANES];
    float row_max, total;
  };

  struct Scratch {
    vfloat queries[TILE][DEPTH / LANES], scores[TILE][BLOCKS], parts[TILE][LANES], scales;
    bool is_seen[BLOCKS];
  };

  const Attention<T, Mask, Key>& all;
  const int64_t group = std::gcd(all.heads / all.key_heads, all.heads / all.value_heads), chunks = ceil_div(all.keys, CHUNK);
  const std::unique_ptr<Partial[]> partials = on_heap<Partial>(all.batch * all.queries * all.heads * chunks);

 public:
  explicit FewQueries(const Attention<T, Mask, Key>& all) : all(all) {}

  template <class Out>
  void run(Out* out, int threads) {
    const int64_t groups = all.heads / group, rows = all.batch * all.queries * all.heads;
    run_tasks(all.batch * groups * chunks, all.team(D + DV, threads), [&](Tasks& tasks) {
      const auto scratch = on_heap<Scratch>();
      for (int64_t task; tasks.take(task);) {
        const int64_t b = task / chunks / groups, first = task / chunks % groups * group;
        for (int64_t query = 0; query < all.queries; ++query)
          for (int64_t h = first; h < first + group; h += TILE)
            attend(*scratch, b, h, std::min<int64_t>(TILE, first + group - h), query, task % chunks, query == 0 && h == first);
      }
    });
    run_tasks(rows, team_for(double(rows) * chunks * WIDTH * 4, threads), [&](Tasks& tasks) {
      for (int64_t row; tasks.take(row);) join(&partials[row * chunks], out + row * DV);
    });
  }

 private:
  // Computes the Partials of one query and one chunk of keys, for heads h:h + heads. If heads < TILE, the last head fills the tile.
  QP_SHARED void attend(Scratch& own, int64_t b, int64_t h, int heads, int64_t query, int64_t chunk, bool prefetches) const {
    const int64_t start = chunk * CHUNK;
    const int keys = std::clamp<int64_t>((all.causal ? std::min(all.keys, query + 1) : all.keys) - start, 0, CHUNK), blocks = ceil_div(keys, LANES);
    const Heads<Key> k = all.k.of(b, h / (all.heads / all.key_heads), start), v = all.v.of(b, h / (all.heads / all.value_heads), start);
    Partial* const results = &partials[((b * all.queries + query) * all.heads + h) * chunks + chunk];
    if (!start_scores(own, b, h, heads, query, start, keys)) {
      for (int r = 0; r < heads; ++r) results[r * chunks] = {{}, -FLT_MAX, 0};
      return;
    }
    QP_LOOP for (int r = 0; r < TILE; ++r) {
      const T* const given = all.q.of(b, h + std::min(r, heads - 1))[query];
      if constexpr (IS_CODED) rotated<D>(given, (float*)own.queries[r]);
      QP_LOOP for (int d = 0; d < DEPTH / LANES; ++d) own.queries[r][d] = (IS_CODED ? own.queries[r][d] : widen(given + d * LANES)) * all.scale;
    }
    QP_LOOP for (int block = 0; block < blocks; ++block)
      if (own.is_seen[block])
        add_scores(own, block, k.of(0, 0, block * LANES), v.of(0, 0, block * LANES), std::min(LANES, keys - block * LANES), prefetches);
    QP_LOOP for (int r = 0; r < heads; ++r) softmax_chunk(own.scores[r], blocks, results[r * chunks]);
    sum_values(own, heads, k.of(0, 0, CHUNK), v, keys, results, prefetches);
  }

  // Initializes the scores to the mask's terms, and marks the blocks of LANES keys that have a visible key. Returns whether any block has.
  QP_INLINE bool start_scores(Scratch& own, int64_t b, int64_t h, int heads, int64_t query, int64_t start, int keys) const {
    bool any = false;
    QP_LOOP for (int key = 0; key < keys; key += LANES) {
      vint seen = {};
      vfloat terms = {};
      QP_LOOP for (int r = 0; r < TILE; ++r) {
        if (all.mask.data && (r == 0 || (all.mask.head_stride && r < heads))) terms = mask_terms(all.mask.of(b, h + r)[query] + start + key, keys - key);
        seen |= (own.scores[r][key / LANES] = lane_numbers() < keys - key ? terms : splat(-INFINITY)) != -INFINITY;
      }
      any |= own.is_seen[key / LANES] = lane_sum(seen);
    }
    return any;
  }

  // Adds q . k to the scores of one block of LANES keys, and prefetches the values of the same block.
  static QP_INLINE void add_scores(Scratch& own, int block, const Heads<Key> k, const Heads<Key> v, int count, bool prefetches) {
    QP_LOOP for (int lane = 0; lane < LANES; ++lane) {
      const Key* const key = k[std::min(lane, count - 1)];
      if (prefetches) prefetch<WIDTH + IS_CODED>(v.data, lane * v.row_stride);
      vfloat sums[TILE] = {};
      QP_UNROLL for (int d = 0; d < DEPTH / LANES; ++d) {
        const vfloat part = widen(key + d * LANES);
        QP_UNROLL for (int r = 0; r < TILE; ++r) sums[r] = multiply_add(own.queries[r][d], part, sums[r]);
      }
      QP_UNROLL for (int r = 0; r < TILE; ++r) own.parts[r][lane] = sums[r];
      if constexpr (IS_CODED) ((float*)&own.scales)[lane] = load_as<float>(key + DEPTH);
    }
    QP_LOOP for (int r = 0; r < TILE; ++r) {
      vfloat parts[LANES];
      QP_UNROLL for (int lane = 0; lane < LANES; ++lane) parts[lane] = own.parts[r][lane];
      own.scores[r][block] += IS_CODED ? lane_sums(parts) * own.scales : lane_sums(parts);
    }
  }

  static QP_INLINE void softmax_chunk(vfloat* scores, int blocks, Partial& result) {
    vfloat highest = splat(-FLT_MAX), total = {};
    QP_LOOP for (int block = 0; block < blocks; ++block) highest = larger(scores[block], highest);
    const float row_max = lane_max(highest);
    QP_LOOP for (int block = 0; block < blocks; ++block) total += scores[block] = exp_below_zero(scores[block] - row_max);
    result.row_max = row_max, result.total = lane_sum(total);
  }

  // Sums the chunk's values, weighted by the exponentiated scores, and prefetches the next chunk's keys.
  QP_INLINE void sum_values(const Scratch& own, int heads, const Heads<Key> next, const Heads<Key> v, int keys, Partial* results,
                            bool prefetches) const {
    constexpr int VECTORS = std::gcd(WIDTH / LANES, LANES == 8 ? 2 : 4);
    QP_LOOP for (int d = 0; d < WIDTH / LANES; d += VECTORS) {
      vfloat sums[TILE][VECTORS] = {};
      QP_LOOP for (int first = 0; first < keys; first += LANES) {
        const int last = own.is_seen[first / LANES] ? std::min(keys, first + LANES) : first;
        QP_LOOP for (int key = first; key < last; ++key) {
          if (prefetches && d == 0) prefetch<DEPTH + IS_CODED>(next.data, key * next.row_stride);
          vfloat parts[VECTORS];
          QP_UNROLL for (int i = 0; i < VECTORS; ++i) parts[i] = widen(v[key] + (d + i) * LANES);
          QP_UNROLL for (int r = 0; r < TILE; ++r) {
            vfloat weight = splat(((const float*)own.scores[r])[key]);
            if constexpr (IS_CODED) weight *= splat(load_as<float>(v[key] + WIDTH));
            QP_UNROLL for (int i = 0; i < VECTORS; ++i) sums[r][i] = multiply_add(weight, parts[i], sums[r][i]);
          }
        }
      }
      QP_UNROLL for (int r = 0; r < TILE; ++r)
        if (r < heads) QP_UNROLL for (int i = 0; i < VECTORS; ++i) results[r * chunks].sums[d + i] = sums[r][i];
    }
  }

  template <class Out>
  void join(const Partial* parts, Out* out) const {
    float row_max = -FLT_MAX;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) row_max = std::max(row_max, parts[chunk].row_max);
    vfloat sums[WIDTH / LANES] = {}, total = {};
    for (const Partial* part = parts; part < parts + chunks; ++part) {
      const vfloat weight = exp_below_zero(splat(part->row_max - row_max));
      total = multiply_add(weight, splat(part->total), total);
      QP_LOOP for (int d = 0; d < WIDTH / LANES; ++d) sums[d] = multiply_add(weight, part->sums[d], sums[d]);
    }
    if constexpr (IS_CODED) rotated<WIDTH>((const float*)sums, (float*)sums);
    const vfloat inverse = inverse_or_zero(total);
    QP_LOOP for (int d = 0; d < DV / LANES; ++d) narrow(out + d * LANES, sums[d] * inverse);
  }
};

}  // namespace qp
#endif
