// The GEMM of a mixture of experts: row m is multiplied by weight[experts[m]], where `weight` is [COUNT][N][padded K]. Each run of
// consecutive rows with the same expert is quantized and multiplied separately, since a vector of interleaved rows cannot mix experts.
#ifndef QP_EXPERTS_H
#define QP_EXPERTS_H

namespace qp {

// X is the type of the quantized activations, and prepare(m, row) fills row m. A row whose expert is outside 0:COUNT gives zeros.
// A gate with two inputs takes them from the first and the second half of an expert's N rows. The output is then [M][N / 2].
template <int64_t K, int64_t N, int64_t COUNT, class X, class W, class Y, class Gate, class Prepare>
inline void expert_mm(int64_t M, const int64_t* experts, const W* weight, const float* weight_scales, const float* fixed_scale,
                      Y* product, int threads, const Gate& gate, const Prepare& prepare) {
  constexpr int FACTORS = FACTORS_OF<Gate>;
  constexpr int64_t DEPTH = padded(K), MOST = 4 * BLOCK_M, WIDTH = N / FACTORS;
  const std::unique_ptr<vbits[]> scratch(new vbits[(std::min(M, MOST) + LANES) * DEPTH * sizeof(X) / sizeof(vbits)]);
  X* const codes = (X*)scratch.get();
  float scales[MOST];
  for (int64_t first = 0, last; first < M; first = last) {
    const int64_t expert = experts[first];
    for (last = first + 1; last < std::min(M, first + MOST) && experts[last] == expert;) ++last;
    Y* const out = product + first * WIDTH;
    if (expert < 0 || expert >= COUNT) {
      std::fill(out, product + last * WIDTH, Y(0.f));
      continue;
    }
    const auto prepare_own = [&](int64_t m, Row<K>& row) { prepare(first + m, row); };
    if constexpr (!HAS_SCALES<X>) prepare_rows<K>(last - first, threads, codes, prepare_own);
    else quantize_rows<K, X>(last - first, threads, fixed_scale, codes, scales, prepare_own);
    Weight<W, float> weights[FACTORS];
    for (int64_t i = 0, row = expert * N; i < FACTORS; ++i, row += WIDTH) weights[i] = {weight + row * Codes<W>::stride(DEPTH), weight_scales + row, nullptr, WIDTH};
    gemm<DEPTH, Rows::ANY, Y>(Activations<X>{codes, scales, nullptr, last - first}, weights, threads, gate,
        [&](const Y* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
          copy_strip(strip, m1 - m0, n1 - n0, out + m0 * WIDTH + n0, WIDTH);
        });
  }
}

}  // namespace qp
#endif
