// Rows times the weights of their experts, which lie one after another as [COUNT][N][padded K]. Each run of rows
// with one expert is quantized and multiplied as a layer of its own, since a tile of codes must not straddle two.
#ifndef QP_EXPERTS_H
#define QP_EXPERTS_H

namespace qp {

// X is the type of the quantized rows, and prepare(m, row) fills one. A row with no such expert gives zeros.
template <int64_t K, int64_t N, int64_t COUNT, class X, class W, class Prepare>
inline void expert_mm(int64_t M, const int64_t* experts, const W* weight, const float* weight_scales, float* product,
                      int threads, const Prepare& prepare) {
  constexpr int64_t DEPTH = padded(K), MOST = 4 * BLOCK_M;
  const std::unique_ptr<vbits[]> scratch(new vbits[(std::min(M, MOST) + LANES) * DEPTH * sizeof(X) / sizeof(vbits)]);
  X* const codes = (X*)scratch.get();
  float scales[MOST];
  for (int64_t first = 0, last; first < M; first = last) {
    const int64_t expert = experts[first];
    for (last = first + 1; last < std::min(M, first + MOST) && experts[last] == expert;) ++last;
    float* const out = product + first * N;
    if (expert < 0 || expert >= COUNT) {
      std::fill(out, product + last * N, 0.f);
      continue;
    }
    const auto prepare_own = [&](int64_t m, Row<K>& row) { prepare(first + m, row); };
    if constexpr (std::is_same_v<X, float>) prepare_rows<K>(last - first, threads, codes, prepare_own);
    else quantize_rows<K, X>(last - first, threads, nullptr, codes, scales, prepare_own);
    const Weight<W, float> weights[] = {{weight + expert * N * DEPTH, weight_scales + expert * N, nullptr, N}};
    gemm<DEPTH, Rows::ANY, false, float>(Activations<X>{codes, scales, nullptr, last - first}, weights, threads,
        [&](const float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
          copy_strip(strip, m1 - m0, n1 - n0, out + m0 * N + n0, N);
        });
  }
}

}  // namespace qp
#endif
