// A whole layer, convolution or embedding of any shape, for uncompiled code. It is built once for each set of three types, which its caller
// names first: Float for the input, bias and output, RowCode for the prepared input, and WeightCode.

namespace {

struct Input {
  const Float* x;
  qp::Size<qp::GIVEN> k;
  const float *pre_scale, *mean;  // Each may be null.
  float* row_offsets;
  bool rotates;

  QP_SHARED void operator()(int64_t m, qp::Row<qp::GIVEN>& row) const {
    const auto values = qp::values_of(x + m * k, k);
    if (mean) row_offsets[m] = values.times(mean).total();
    const auto scaled = values.then([factors = pre_scale](qp::vfloat v, int64_t at, int count) QP_LAMBDA {
      return factors ? v * qp::widen(factors + at, count) : v;
    });
    const auto upcoming = [next = x + (m + 1) * k](int64_t at) { qp::prefetch<64>(next, at); };
    if (rotates) row.set<true>(scaled, upcoming);
    else row.set<false>(scaled, upcoming);
  }
};

void keep_largest(const float* scales, int64_t count, int64_t run, float* largest) {
  const auto larger = [](float a, float b) { return std::isnan(b) ? b : std::max(a, b); };
  for (int64_t i = 0; i < count; i += run) *largest++ = std::accumulate(scales + i, scales + i + run, 0.f, larger);
}

// With a `run`, each run of that many rows gets the largest of their scales.
template <class Code>
void prepare(const Input& input, int64_t m, int threads, qp::Rounding given, int64_t run, Code* codes, float* scales, float* largest) {
  if constexpr (std::is_same_v<Code, float>) {
    qp::prepare_rows(m, threads, codes, input, input.k);
  } else {
    if (run) {
      qp::quantize_rows(m, threads, {}, (Code*)nullptr, scales, input, input.k);
      keep_largest(scales, m, run, largest);
      given.scales = largest, given.run = run;
    }
    qp::quantize_rows(m, threads, given, codes, scales, input, input.k);
  }
}

}  // namespace

// With `windows`, x is m images. Returns false if there is no memory for the prepared input.
extern "C" bool layer(int64_t m, int64_t n, int64_t k, bool rotates, bool one_scale, int threads, Float* y, const Float* x,
                      const WeightCode* codes, const float* scales, const float* pre_scale, const float* mean,
                      const float* input_scale, const Float* bias, const qp::Windows* windows) {
  constexpr bool HAS_SCALES = !std::is_same_v<RowCode, float>;
  const int64_t pixels = windows ? windows->pixels() : 1, outputs = windows ? windows->outputs() : 1, most = m * std::max(pixels, outputs);
  const int64_t taps = windows ? windows->axes[0].taps * windows->axes[1].taps * windows->axes[2].taps : 1;
  const std::unique_ptr<qp::vbits[]> room(new (std::nothrow) qp::vbits[(m * pixels + qp::LANES) * qp::padded(k) * sizeof(RowCode) / sizeof(qp::vbits)]);
  const std::unique_ptr<float[]> factors(new (std::nothrow) float[most + 2 * m]);
  if (!room || !factors) return false;
  RowCode* const rows = (RowCode*)room.get();
  float *const row_scales = factors.get(), *const largest = row_scales + most, *const row_offsets = mean ? largest + m : nullptr;
  const int64_t run = one_scale ? m * pixels : windows && !input_scale ? pixels : 0;
  prepare(Input{x, {k}, pre_scale, mean, row_offsets, rotates}, m * pixels, threads, {input_scale, INT64_MAX, windows != nullptr}, run, rows,
          row_scales, largest);
  if (windows && HAS_SCALES) {
    keep_largest(row_scales, m * pixels, pixels, largest);
    for (int64_t image = 0; image < m; ++image) std::fill_n(row_scales + image * outputs, outputs, largest[image]);
  }

  const qp::Activations<RowCode> activations = {rows, HAS_SCALES ? row_scales : nullptr, row_offsets, m * outputs, windows};
  const qp::Weight<WeightCode, Float> weights[] = {{codes, scales, bias, n}};
  const auto write = [&](const Float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
    qp::copy_strip(strip, m1 - m0, n1 - n0, y + m0 * n + n0, n);
  };
  qp::gemm<qp::GIVEN, qp::Rows::ANY, false, Float, qp::WindowRows>(activations, weights, threads, write, {{y, n, sizeof *y}}, {taps * qp::padded(k)});
  return true;
}

// The floats of some rows of a stored table, by the steps of `dequantize_weight`. Returns false for an id outside it.
extern "C" bool look_up(int64_t m, int64_t n, int64_t k, bool rotates, int threads, Float* y, const int64_t* ids,
                        const WeightCode* codes, const float* scales, const float* pre_scale, const float* mean) {
  if (std::any_of(ids, ids + m, [n](int64_t id) { return id < 0 || id >= n; })) return false;
  const qp::Size<qp::GIVEN> depth = {qp::padded(k)};
  qp::parallel_runs(m, double(m) * k * qp::PREPARE_COST, threads, [&](int64_t first, int64_t last) {
    const std::unique_ptr<qp::vfloat[]> room(new qp::vfloat[depth / qp::LANES]);
    qp::Row<qp::GIVEN> row{(float*)room.get(), depth};
    for (int64_t i = first; i < last; ++i) {
      const float scale = scales[ids[i]];
      const WeightCode* const own = codes + ids[i] * qp::Codes<WeightCode>::stride(depth);
      const auto at = [=](int64_t at, int) QP_LAMBDA {
        return qp::Codes<WeightCode>::floats(own, depth, at / 64 * 64, at % 64) * qp::WIDENED_UNIT<WeightCode> * scale;
      };
      const qp::Values<qp::GIVEN, decltype(at)> values = {at, depth};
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
