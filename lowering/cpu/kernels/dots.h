// The GEMM's inner loops for a few int8 rows, and for any number of float or FP8 rows: dot products along K.
// They fill the sums of at most BLOCK_M rows of x and BLOCK_N rows of w. Past the last weight row they repeat it, and the
// caller ignores those columns. Integer lanes are unsigned: the offset of 128 may wrap them, and taking it off wraps them back.
#ifndef QP_DOTS_H
#define QP_DOTS_H

namespace qp {

// Dot products along K, for int8 rows: memory-bound, so the weights are read once. With AVX-512 (Zen 4 and 5),
// the hardware's prefetcher does best on short rows strictly in order, and on long ones as a few streams.
// With AVX2 (Zen 3), four streams are best at every length. Hints help neither.
struct ByteDot {
  using Vector = vbits;
  static constexpr int STEP = 4 * LANES, ROWS = FEW_ROWS;
  static constexpr int cols(int64_t k, int rows) { return LANES == 8 && rows <= 2 ? 4 : k < 2048 ? 1 : k < 8192 ? 2 : DOT_COLS; }
  static QP_INLINE vbits read(const int8_t* p) { return load_as<vbits>(p); }
  template <class W> static QP_INLINE vbits read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::bytes(row, K, k, part); }
  static QP_INLINE void add(vbits& sums, vbits x, vbits w) { dot_bytes(sums, x, w); }
  static QP_INLINE float total(vbits sums) { return float(int32_t(lane_sum(sums))); }
};

// The same for float rows, and for FP8 ones once they are widened.
// It serves any number of rows, so the order of its additions, and with
// it a row's result, does not depend on the batch.
struct FloatDot {
  using Vector = vfloat;
  static constexpr int STEP = LANES, ROWS = DOT_ROWS;
  static constexpr int cols(int64_t, int) { return DOT_COLS; }
  template <class T> static QP_INLINE vfloat read(const T* p) { return widen(p); }
  template <class W> static QP_INLINE vfloat read(const W* row, int64_t K, int64_t k, int part) { return Codes<W>::floats(row, K, k, part); }
  static QP_INLINE void add(vfloat& sums, vfloat x, vfloat w) { sums = multiply_add(x, w, sums); }
  static QP_INLINE float total(vfloat sums) { return lane_sum(sums); }
};

// The columns that go together lie far apart, so that each is a stream of its own in memory.
template <class Dot, int R, int C, int64_t D, class X, class W>
inline QP_SHARED void dot_rows(Size<D> K, const X* x, const W* w, int cols, float (*sums)[BLOCK_N]) {
  using Vector = typename Dot::Vector;
  Vector of_zeros[R] = {};
  if constexpr (std::is_same_v<Dot, ByteDot>)
    for (int64_t k = 0; k < K; k += Dot::STEP)
      QP_UNROLL for (int r = 0; r < R; ++r) Dot::add(of_zeros[r], Dot::read(x + r * K + k), Vector{});
  const int run = ceil_div(cols, C);
  for (int n = 0; n < run; ++n) {
    const W* weights[C];
    QP_UNROLL for (int c = 0; c < C; ++c) weights[c] = w + std::min(n + c * run, cols - 1) * Codes<W>::stride(K);
    Vector lanes[R][C] = {};
    constexpr int SPAN = Codes<W>::IS_GROUPED ? 64 : Dot::STEP;
    QP_LOOP for (int64_t k = 0; k < K; k += SPAN) {
      // A grouped row is read from both ends, which the hardware's prefetcher does not follow.
      QP_UNROLL for (int c = 0; Codes<W>::IS_GROUPED && c < C; ++c) __builtin_prefetch(weights[c] + Codes<W>::stride(K) + Codes<W>::place(k));
#ifdef QP_PAIRS_SATURATE
      if constexpr (Codes<W>::IS_GROUPED && std::is_same_v<Dot, ByteDot>) {
        QP_UNROLL for (int r = 0; r < R; ++r) Codes<W>::add_block(lanes[r], x + r * K + k, weights, K, k);
        continue;
      }
#endif
      QP_UNROLL for (int part = 0; part < SPAN; part += Dot::STEP) {
        Vector columns[C];
        QP_UNROLL for (int c = 0; c < C; ++c) columns[c] = Dot::read(weights[c], K, k, part);
        QP_UNROLL for (int r = 0; r < R; ++r) {
          const Vector row = Dot::read(x + r * K + k + part);
          QP_UNROLL for (int c = 0; c < C; ++c) Dot::add(lanes[r][c], row, columns[c]);
        }
      }
    }
    QP_UNROLL for (int r = 0; r < R; ++r)
      QP_UNROLL for (int c = 0; c < C; ++c) sums[r][n + c * run] = Dot::total(lanes[r][c] - of_zeros[r]);
  }
}

template <class Dot, int R, int64_t D, class X, class W>
inline void dot_sums(Size<D> K, const X* x, int rows, const W* w, int cols, float (*sums)[BLOCK_N]) {
  for (; rows >= R; rows -= R, x += R * K, sums += R) {
    if constexpr (D != GIVEN) dot_rows<Dot, R, Dot::cols(D, R)>(K, x, w, cols, sums);
    else if (Dot::cols(K, R) == Dot::cols(0, R)) dot_rows<Dot, R, Dot::cols(0, R)>(K, x, w, cols, sums);
    else dot_rows<Dot, R, Dot::cols(4096, R)>(K, x, w, cols, sums);
  }
  if constexpr (R > 1) dot_sums<Dot, R / 2>(K, x, rows, w, cols, sums);
}

}  // namespace qp
#endif
