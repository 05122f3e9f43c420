// The GEMM's inner loops for small M: dot products along K, from row-major x[M][K] and at most BLOCK_N weight rows, into sums[M][BLOCK_N].
// Past the last weight row they repeat that row, and the caller ignores the extra columns.
// Integer accumulators are unsigned: the weights' offset of 128 may wrap them around, and subtracting its contribution wraps them back.
#ifndef QP_DOTS_H
#define QP_DOTS_H

namespace qp {

// int8 dot products. They are memory-bound, so each weight is read once. cols(K, M) is the number of weight rows that are read side by side.
// With AVX-512 (Zen 4 and 5), short rows are best read one at a time, and long ones a few at once. With AVX2 (Zen 3), four is best at any K.
struct ByteDot {
  using Vector = vbits;
  static constexpr int STEP = 4 * LANES, ROWS = FEW_ROWS;
  static constexpr int cols(int64_t k, int rows) { return LANES == 8 && rows <= 2 ? 4 : k < 2048 ? 1 : k < 8192 || rows > 4 ? 2 : LANES == 8 ? 3 : 4; }
  static QP_INLINE vbits read(const int8_t* p) { return load_as<vbits>(p); }
  template <class W> static QP_INLINE vbits read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::bytes(row, K, k, part); }
  static QP_INLINE void add(vbits& sums, vbits x, vbits w) { dot_bytes(sums, x, w); }
  static QP_INLINE float total(vbits sums) { return float(int32_t(lane_sum(sums))); }
};

// fp32 dot products.
struct FloatDot {
  using Vector = vfloat;
  static constexpr int STEP = LANES, ROWS = DOT_ROWS;
  static constexpr int cols(int64_t, int rows) { return rows == ROWS ? DOT_COLS : 4; }
  template <class T> static QP_INLINE vfloat read(const T* p) { return widen(p); }
  template <class W> static QP_INLINE vfloat read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::floats(row, K, k, part); }
  static QP_INLINE void add(vfloat& sums, vfloat x, vfloat w) { sums = multiply_add(x, w, sums); }
  static QP_INLINE float total(vfloat sums) { return lane_sum(sums); }
};

#ifdef QP_BF16
struct PairDot {
  using Vector = vbits;
  static constexpr int STEP = 2 * LANES, ROWS = DOT_ROWS;
  static constexpr int cols(int64_t, int rows) { return rows == ROWS ? DOT_COLS : 4; }
  static QP_INLINE vbits read(const c10::BFloat16* p) { return load_as<vbits>(p); }
  template <class W> static QP_INLINE vbits read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::pairs(row, K, k, part); }
  static QP_INLINE void add(vbits& sums, vbits x, vbits w) { accumulate_pairs(sums, x, w); }
  static QP_INLINE float total(vbits sums) { return lane_sum((vfloat)sums); }
};
#else
using PairDot = void;
#endif

// Takes R activation rows x C weight rows at a time. The C weight rows are cols / C apart, so each is a separate sequential memory stream.
template <class Dot, int R, int C, int64_t D, class X, class W>
inline QP_SHARED void dot_rows(Size<D> K, const X* x, const W* w, int cols, float (*sums)[BLOCK_N]) {
  using Vector = typename Dot::Vector;
  Vector zero_sums[R] = {};
  if constexpr (std::is_same_v<Dot, ByteDot>)
    for (int64_t k = 0; k < K; k += Dot::STEP)
      QP_UNROLL for (int r = 0; r < R; ++r) Dot::add(zero_sums[r], Dot::read(x + r * K + k), Vector{});
  const int run = ceil_div(cols, C);
  for (int n = 0; n < run; ++n) {
    const W* weights[C];
    QP_UNROLL for (int c = 0; c < C; ++c) weights[c] = w + std::min(n + c * run, cols - 1) * Codes<W>::stride(K);
    Vector lanes[R][C] = {};
    QP_LOOP for (int64_t k = 0; k < K; k += 64) {
      // The hardware prefetcher stops at page boundaries, and does not follow a grouped row, whose scales are read from its far end.
      QP_UNROLL for (int c = 0; c < C; ++c)
        if constexpr (!Codes<W>::IS_GROUPED && std::is_same_v<Dot, ByteDot>) prefetch<1>(weights[c], 4096 + k);
        else __builtin_prefetch(weights[c] + Codes<W>::stride(K) + Codes<W>::byte_offset(k));
#ifdef QP_PAIRS_SATURATE
      if constexpr (Codes<W>::IS_GROUPED && std::is_same_v<Dot, ByteDot>) {
        QP_UNROLL for (int r = 0; r < R; ++r) Codes<W>::add_block(lanes[r], x + r * K + k, weights, K, k);
        continue;
      }
#endif
      QP_UNROLL for (int part = 0; part < 64; part += Dot::STEP) {
        Vector columns[C];
        QP_UNROLL for (int c = 0; c < C; ++c) columns[c] = Dot::read(weights[c], K, k, part);
        QP_UNROLL for (int r = 0; r < R; ++r) {
          const Vector row = Dot::read(x + r * K + k + part);
          QP_UNROLL for (int c = 0; c < C; ++c) Dot::add(lanes[r][c], row, columns[c]);
        }
      }
    }
    QP_UNROLL for (int r = 0; r < R; ++r)
      QP_UNROLL for (int c = 0; c < C; ++c) sums[r][n + c * run] = Dot::total(lanes[r][c] - zero_sums[r]);
  }
}

// int8 activations x imported 4-bit weights, which have a float scale and a zero point for each group. The int32 products of the raw codes
// are scaled and added in fp32. At the end, scale * zero point * (the sum of the group's activations) is subtracted for each group.
template <int R, int C, int64_t D, class W>
inline QP_SHARED void group_dot_rows(Size<D> K, const int8_t* x, const W* w, int cols, float (*sums)[BLOCK_N], const float* group_sums) {
  using Own = Codes<W>;
  constexpr int STEP = 4 * LANES;
  const int run = ceil_div(cols, C), groups = ceil_div(K, Own::GROUP);
  for (int n = 0; n < run; ++n) {
    const W* weights[C];
    QP_UNROLL for (int c = 0; c < C; ++c) weights[c] = w + std::min(n + c * run, cols - 1) * Own::stride(K);
    vfloat lanes[R][C] = {};
    QP_LOOP for (int64_t k = 0; k < K; k += 64)
      QP_UNROLL for (int c = 0; c < C; ++c) {
        __builtin_prefetch(weights[c] + Own::stride(K) + Own::byte_offset(k));
        const auto scale = [&](int part) QP_LAMBDA { return splat(Own::scale(weights[c], K, Own::group(k, part))); };
        vbits exact[R] = {};
        QP_UNROLL for (int part = 0; part < 64; part += STEP) {
          const vbits codes = nibbles(&weights[c][Own::byte_offset(k)].byte, part);
          const vfloat factor = STEP <= Own::GROUP ? scale(part) : lane_numbers() < 8 ? scale(0) : scale(32);
          QP_UNROLL for (int r = 0; r < R; ++r) {
            accumulate(exact[r], codes, load_as<vbits>(x + r * K + k + part));
            if ((part + STEP) % std::min(Own::GROUP, 64) == 0)
              lanes[r][c] = multiply_add(__builtin_convertvector((vint)std::exchange(exact[r], vbits{}), vfloat), factor, lanes[r][c]);
          }
        }
      }
    QP_UNROLL for (int c = 0; c < C; ++c) {
      const uint8_t* const zeros = Own::zeros(weights[c], K);
      for (int g = 0; g < groups; g += LANES) {
        const vfloat terms = widen((const float*)zeros - groups + g, groups - g) * widen((const int8_t*)zeros + g, groups - g);
        QP_UNROLL for (int r = 0; r < R; ++r) lanes[r][c] -= terms * widen(group_sums + r * (groups + LANES) + g);
      }
      QP_UNROLL for (int r = 0; r < R; ++r) sums[r][n + c * run] = lane_sum(lanes[r][c]);
    }
  }
}

template <class W>
struct GroupDot {
  std::unique_ptr<float[]> group_sums;  // [M][groups + LANES]: the sum of each group's activation codes, then zeros

  template <int64_t D>
  void sum(Size<D> K, const int8_t* x, int rows, const W* w, int cols, float (*sums)[BLOCK_N]) {
    const int64_t stride = ceil_div(K, Codes<W>::GROUP) + LANES;
    if (!group_sums) {
      group_sums = std::make_unique<float[]>(rows * stride);
      for (int r = 0; r < rows; ++r)
        for (int64_t k = 0; k < K; k += 32) {
          vfloat lanes = {};
          QP_UNROLL for (int i = 0; i < 32; i += LANES) lanes += widen(x + r * K + k + i);
          group_sums[r * stride + k / Codes<W>::GROUP] += lane_sum(lanes);
        }
    }
    for (int r = 0; r < rows; r += 2)
      if (r + 1 < rows) group_dot_rows<2, 2>(K, x + r * K, w, cols, sums + r, &group_sums[r * stride]);
      else group_dot_rows<1, 4>(K, x + r * K, w, cols, sums + r, &group_sums[r * stride]);
  }
};

template <class Dot, int R, int64_t D, class X, class W>
inline void dot_sums(Size<D> K, const X* x, int rows, const W* w, int cols, float (*sums)[BLOCK_N]) {
  for (; rows >= R; rows -= R, x += R * K, sums += R) {
    if constexpr (D != DYNAMIC) dot_rows<Dot, R, Dot::cols(D, R)>(K, x, w, cols, sums);
    else if (Dot::cols(K, R) == Dot::cols(0, R)) dot_rows<Dot, R, Dot::cols(0, R)>(K, x, w, cols, sums);
    else dot_rows<Dot, R, Dot::cols(4096, R)>(K, x, w, cols, sums);
  }
  if constexpr (R > 1) dot_sums<Dot, std::is_same_v<Dot, ByteDot> ? R - 1 : R / 2>(K, x, rows, w, cols, sums);
}

}  // namespace qp
#endif
