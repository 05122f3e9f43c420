// An int8 key-value cache. A row is one token of one head: padded(size) rotated codes, then an fp32 scale. runtime/cache_ops.py is the reference.
#ifndef QP_CACHE_ROWS_H
#define QP_CACHE_ROWS_H

namespace qp {

constexpr int64_t cache_width(int64_t size) { return padded(size) + sizeof(float); }

// Writes the Hadamard rotation of `size` values to `to`, which must hold padded(size) floats. The rotation is its own inverse.
template <int64_t D, class T>
inline QP_SHARED Row<D> rotated(const T* from, float* to, Size<D> size = {}) {
  Row<D> row{to, size};
  row.template set<true>(values_of(from, size), [](int64_t) {});
  return row;
}

template <int64_t D, class T>
inline void to_cache(const T* x, int64_t rows, int8_t* out, int threads, Size<D> size = {}) {
  run_tasks(ceil_div(rows, 64), team_for(double(rows) * size * PREPARE_COST, threads), [&](Tasks& tasks) {
    const auto scratch = on_heap<vfloat>(padded(size) / LANES);
    for (int64_t task; tasks.take(task);)
      for (int64_t m = task * 64; m < std::min(rows, task * 64 + 64); ++m) {
        const Row<D> row = rotated(x + m * size, (float*)scratch.get(), size);
        const float scale = row.scale(127, nullptr);
        row.round(scale, false, out + m * cache_width(size));
        store(out + m * cache_width(size) + padded(size), scale);
      }
  });
}

// Dequantizes into out[heads][tokens][size], where `heads` counts over the whole batch. of_head(i, first) sets `first` to head i's first row,
// and rows are `stride` bytes apart. centres[heads][size], if not null, is added to every token.
template <int64_t D, class T>
inline QP_SHARED void from_cache(Callback<int64_t, const int8_t*&> of_head, int64_t heads, int64_t tokens, int64_t stride, const float* centres, T* out,
                                 int threads, Size<D> size = {}) {
  const int64_t blocks = ceil_div(tokens, 64);
  run_tasks(heads * blocks, team_for(double(heads) * tokens * size * PREPARE_COST, threads), [&](Tasks& tasks) {
    const auto scratch = on_heap<vfloat>(padded(size) / LANES);
    for (int64_t task; tasks.take(task);) {
      const int64_t head = task / blocks, first = task % blocks * 64;
      const int8_t* rows;
      of_head(head, rows);
      for (int64_t token = first; token < std::min(tokens, first + 64); ++token) {
        const int8_t* const codes = rows + token * stride;
        const float scale = load_as<float>(codes + padded(size));
        rotated(codes, (float*)scratch.get(), Size<DYNAMIC>{padded(size)});
        for (int64_t d = 0; d < size; d += LANES) {
          T floats[LANES];
          narrow(floats, scratch[d / LANES] * scale + (centres ? widen(centres + head * size + d, size - d) : vfloat{}));
          T* const to = out + (head * tokens + token) * size + d;
          if (size - d >= LANES) std::memcpy((void*)to, floats, sizeof floats);
          else std::memcpy((void*)to, floats, (size - d) * sizeof(T));
        }
      }
    }
  });
}

}  // namespace qp
#endif
