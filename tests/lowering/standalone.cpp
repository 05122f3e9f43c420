// Runs the kernels without Inductor, so that they can be cross-compiled and sanitized. It reads the operands
// from standard input, and writes each result to standard output. Buffers have their exact sizes.
#include <cstdio>
#include <vector>

constexpr int64_t K = 1100, DEPTH = 1152, N = 101, HEAD = 32, EXPERTS = 2;
constexpr int64_t DEEP = 3 * DEPTH, HIDDEN = 64;  // Longer rows, and fewer or shorter ones, are cut from the same operands.

template <class T>
std::vector<T> read(int64_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != size_t(count)) std::abort();
  return values;
}

void write(const std::vector<float>& values) { if (!values.empty()) std::fwrite(values.data(), sizeof(float), values.size(), stdout); }

template <int64_t D>
struct Rotating {
  const float* x;
  void operator()(int64_t i, qp::Row<D>& row) const { row.template set<true>(qp::values_of<D>(x + i * D), [](int64_t) {}); }
};

struct Copying {
  float* y;
  int64_t n;
  void operator()(const float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) const { qp::copy_strip(strip, m1 - m0, n1 - n0, y + m0 * n + n0, n); }
};

template <int64_t D, class X, class W>
void multiply(const X* rows, const float* row_scales, int64_t m, const W* codes, const float* scales, int64_t n, float* y, int threads = 2) {
  const qp::Weight<W, float> weights[] = {{codes, scales, nullptr, n}};
  qp::gemm<D, qp::Rows::ANY, float>(qp::Activations<X>{rows, row_scales, nullptr, m}, weights, threads, qp::NoGate{}, Copying{y, n}, {{y, n, 4}});
}

template <class X, int64_t D = K, class W>
void layer(const std::vector<float>& x, int64_t m, const std::vector<W>& codes, const std::vector<float>& scales, int64_t n = N) {
  std::vector<X> rows((m + (std::is_same_v<X, int8_t> ? 15 : 0)) * qp::padded(D));
  std::vector<float> row_scales(m), y(m * n);
  if constexpr (!qp::HAS_SCALES<X>) qp::prepare_rows<D>(m, 2, rows.data(), Rotating<D>{x.data()});
  else qp::quantize_rows<D, X>(m, 2, {}, rows.data(), row_scales.data(), Rotating<D>{x.data()});
  multiply<qp::padded(D)>(rows.data(), row_scales.data(), m, codes.data(), scales.data(), n, y.data());
  write(y);
}

// Two layers with a ReLU between them.
void mlp(const std::vector<float>& x, int64_t m, const std::vector<int8_t>& codes, const std::vector<float>& scales) {
  std::vector<float> y(m * N);
  constexpr int64_t SCALES = DEPTH, NEXT_SCALES = SCALES + 4, NEXT = NEXT_SCALES + 4, HELD = NEXT + HIDDEN;
  qp::chain(m, DEPTH * HIDDEN, HELD + qp::held_bytes(HIDDEN), 2, [&](const qp::RowBlock& block) {
    const qp::NextLayer next = {block.value<int8_t>(NEXT), block.value<float>(NEXT_SCALES), nullptr, nullptr};
    const qp::Weight<int8_t, float> weights[] = {{codes.data(), scales.data(), nullptr, HIDDEN}};
    qp::quantize_rows<K, int8_t>(block.rows, block.threads, {}, block.value<int8_t>(0), block.value<float>(SCALES), Rotating<K>{&x[block.first * K]});
    qp::gemm_to_codes<DEPTH, qp::Rows::ANY, true>({block.value<int8_t>(0), block.value<float>(SCALES), nullptr, block.rows}, weights, block.threads,
                                                 [](const auto& v) { return qp::each<qp::step::relu>(v); }, block.value<char>(HELD), next);
    multiply<HIDDEN>(next.codes, next.scales, block.rows, codes.data(), scales.data(), N, &y[block.first * N], block.threads);
  });
  write(y);
}

// One head as floats, and on an int8 cache. Then two items of two heads as the codes of a layer, where every item and head is that one.
void attention(const std::vector<float>& qkv, const bool* mask, int64_t m, const std::vector<int8_t>& codes, const std::vector<float>& scales) {
  const auto part = [&](int i) { return qp::Heads<float>{&qkv[i * m * HEAD], 0, 0, HEAD}; };
  qp::Attention<float, bool> operands = {part(0), part(1), part(2), {mask, 0, 0, m}, 1, 1, 1, 1, m, m, 0.2f, false};
  std::vector<float> mixed(m * HEAD), row_scales(2 * m), y(2 * m * N);
  qp::attention<HEAD, HEAD, qp::Rows::ANY, 1, false>(operands, mixed.data(), 2);
  write(mixed);
  constexpr int64_t WIDTH = qp::cache_width(HEAD);
  std::vector<int8_t> cached(2 * m * WIDTH);
  qp::to_cache<HEAD>(part(1).data, 2 * m, cached.data(), 2);
  const qp::Attention<float, bool, int8_t> coded = {part(0), {&cached[0], 0, 0, WIDTH}, {&cached[m * WIDTH], 0, 0, WIDTH}, operands.mask, 1, 1, 1, 1, m, m, 0.2f, false};
  qp::attention<HEAD, HEAD, qp::Rows::ANY, 1, false>(coded, mixed.data(), 2);
  write(mixed);
  std::vector<int8_t> rows((2 * m + 15) * HIDDEN);
  operands.batch = operands.heads = 2;
  qp::attention_to_codes<HEAD, HEAD, qp::Rows::ANY, 3, true, true>(operands, {rows.data(), row_scales.data(), nullptr, nullptr}, 2);
  multiply<HIDDEN>(rows.data(), row_scales.data(), 2 * m, codes.data(), scales.data(), N, y.data());
  write(y);
}

int main() {
  const auto int8 = read<int8_t>(N * DEPTH);
  const auto fp8 = read<qp::E4M3>(N * DEPTH);
  const auto scales = read<float>(N);
  const auto grouped = [](auto code) { return read<decltype(code)>(N * qp::Codes<decltype(code)>::stride(DEPTH)); };
  const auto int4 = grouped(qp::Grouped<qp::Levels::CENTRED, qp::Scale::INT8, 4, 32>{});
  const auto affine = grouped(qp::Grouped<qp::Levels::ZEROED, qp::Scale::FP32, 4, 128>{});
  const auto table = grouped(qp::Grouped<qp::Levels::E2M1, qp::Scale::E4M3, 4, 16>{});
  while (const int64_t m = read<int64_t>(1)[0]) {
    const auto x = read<float>(m * K), qkv = read<float>(3 * m * HEAD);
    const auto mask = read<uint8_t>(m * m);
    const auto experts = read<int64_t>(m);
    layer<int8_t>(x, m, int8, scales), layer<float>(x, m, int8, scales), layer<qp::E4M3>(x, m, fp8, scales);
    layer<int8_t>(x, m, int4, scales), layer<int8_t>(x, m, affine, scales), layer<c10::BFloat16>(x, m, table, scales);
    layer<int8_t, DEEP>(x, m / 4, int8, scales, N / 3), mlp(x, m, int8, scales), attention(qkv, (const bool*)mask.data(), m, int8, scales);
    std::vector<float> routed(m * (N / EXPERTS));
    qp::expert_mm<K, N / EXPERTS, EXPERTS, int8_t>(m, experts.data(), int8.data(), scales.data(), nullptr, routed.data(), 2, qp::NoGate{}, Rotating<K>{x.data()});
    write(routed);
  }
  std::fputs(QP_ISA, stderr);
}
