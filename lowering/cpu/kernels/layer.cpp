// A whole linear layer or embedding of any shape, for uncompiled code. It is built once for each set of three types, which the caller
// defines before this file: Float for the input, bias and output, RowCode for the activations that the GEMM reads, and WeightCode.

namespace {

struct Input {
  const Float* x;
  qp::Size<qp::DYNAMIC> k;
  const float *pre_scale, *mean;  // Each may be null.
  float* row_offsets;
  bool rotates;

  QP_SHARED void operator()(int64_t m, qp::Row<qp::DYNAMIC>& row) const {
    const auto values = qp::values_of(x + m * k, k);
    if (mean) row_offsets[m] = values.times(mean).total();
    const auto scaled = values.times_if_given(pre_scale);
    const auto prefetch_next = [next = x + (m + 1) * k](int64_t at) { qp::prefetch<64>(next, at); };
    if (rotates) row.set<true>(scaled, prefetch_next);
    else row.set<false>(scaled, prefetch_next);
  }
};

template <class Code>
void prepare(const Input& input, int64_t m, int threads, const float* given, Code* codes, float* scales) {
  if constexpr (!qp::HAS_SCALES<Code>) qp::prepare_rows(m, threads, codes, input, input.k);
  else qp::quantize_rows(m, threads, given, codes, scales, input, input.k);
}

}  // namespace

// Computes only the row scales that `quantize` would give x[m][k].
extern "C" void row_scales(int64_t m, int64_t k, bool rotates, int threads, float* scales, const Float* x, const float* pre_scale) {
  prepare(Input{x, {k}, pre_scale, nullptr, nullptr, rotates}, m, threads, nullptr, (RowCode*)nullptr, scales);
}

// `quantize` and `scaled_mm` in one call, which saves Python overhead at M = 1. Returns false if there is no memory for the codes.
extern "C" bool layer(int64_t m, int64_t n, int64_t k, bool rotates, int threads, Float* y, const Float* x, const WeightCode* codes,
                      const float* scales, const float* pre_scale, const float* mean, const float* input_scale, const Float* bias) {
  const std::unique_ptr<qp::vbits[]> scratch(new (std::nothrow) qp::vbits[(m + qp::LANES) * qp::padded(k) * sizeof(RowCode) / sizeof(qp::vbits)]);
  const std::unique_ptr<float[]> factors(new (std::nothrow) float[2 * m]);
  if (!scratch || !factors) return false;
  RowCode* const rows = (RowCode*)scratch.get();
  float *const row_scales = factors.get(), *const row_offsets = mean ? row_scales + m : nullptr;
  prepare(Input{x, {k}, pre_scale, mean, row_offsets, rotates}, m, threads, input_scale, rows, row_scales);

  const qp::Activations<RowCode> activations = {rows, qp::HAS_SCALES<RowCode> ? row_scales : nullptr, row_offsets, m};
  const qp::Weight<WeightCode, Float> weights[] = {{codes, scales, bias, n}};
  const auto write = [&](const Float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
    qp::copy_strip(strip, m1 - m0, n1 - n0, y + m0 * n + n0, n);
  };
  qp::gemm<qp::DYNAMIC, qp::Rows::ANY, Float, true>(activations, weights, threads, qp::NoGate{}, write, {{y, n, sizeof *y}}, {qp::padded(k)});
  return true;
}

// Embedding lookup: dequantizes rows ids[0:m] of an [n][k] table, by the steps of `dequantize_weight`. Returns false if an id is out of range.
extern "C" bool look_up(int64_t m, int64_t n, int64_t k, bool rotates, int threads, Float* y, const int64_t* ids,
                        const WeightCode* codes, const float* scales, const float* pre_scale, const float* mean) {
  if (std::any_of(ids, ids + m, [n](int64_t id) { return id < 0 || id >= n; })) return false;
  const qp::Size<qp::DYNAMIC> depth = {qp::padded(k)};
  qp::run_tasks(m, qp::team_for(double(m) * k * qp::PREPARE_COST, threads), [&](qp::Tasks& tasks) {
    const std::unique_ptr<qp::vfloat[]> scratch(new qp::vfloat[depth / qp::LANES]);
    qp::Row<qp::DYNAMIC> row{(float*)scratch.get(), depth};
    for (int64_t i; tasks.take(i);) {
      const float scale = scales[ids[i]];
      const WeightCode* const own = codes + ids[i] * qp::Codes<WeightCode>::stride(depth);
      const auto at = [=](int64_t at, int) QP_LAMBDA {
        return qp::Codes<WeightCode>::floats(own, depth, at / 64 * 64, at % 64) * qp::WIDENED_UNIT<WeightCode> * scale;
      };
      const qp::Values<qp::DYNAMIC, decltype(at)> values = {at, depth};
      if (rotates) row.set<true>(values, [](int64_t) {});
      else row.set<false>(values, [](int64_t) {});
      for (int64_t at = 0; at < k; at += qp::LANES) {
        const int64_t count = std::min<int64_t>(qp::LANES, k - at);
        qp::vfloat v = qp::widen(row.values + at);
        if (pre_scale) v *= qp::widen(pre_scale + at, count);
        if (mean) v = scale != 0 ? v + qp::widen(mean + at, count) : qp::vfloat{};
        Float rounded[qp::LANES];
        qp::narrow(rounded, v);
        if (count == qp::LANES) std::memcpy((void*)(y + i * k + at), rounded, sizeof rounded);
        else std::memcpy((void*)(y + i * k + at), rounded, count * sizeof(Float));
      }
    }
  });
  return true;
}
