// Runs the kernels without Inductor, so that they can be cross-compiled and sanitized. It reads the operands
// from standard input, and writes each result to standard output. Buffers have their exact sizes.
#include <cstdio>
#include <vector>

constexpr int64_t K = 1100, DEPTH = 1152, N = 101, HEAD = 32, EXPERTS = 2;

template <class T>
std::vector<T> read(int64_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != size_t(count)) std::abort();
  return values;
}

struct Rotating {
  const std::vector<float>& x;
  void operator()(int64_t i, qp::Row<K>& row) const { row.set<true>(qp::values_of<K>(&x[i * K]), [](int64_t) {}); }
};

template <class X, class W>
void layer(const std::vector<float>& x, int64_t m, const std::vector<W>& codes, const std::vector<float>& scales) {
  std::vector<X> rows((m + (std::is_same_v<X, int8_t> ? 15 : 0)) * DEPTH);
  std::vector<float> row_scales(m), y(m * N);
  if constexpr (std::is_same_v<X, float>) qp::prepare_rows<K>(m, 2, rows.data(), Rotating{x});
  else qp::quantize_rows<K, X>(m, 2, {}, rows.data(), row_scales.data(), Rotating{x});
  const qp::Weight<W, float> weights[] = {{codes.data(), scales.data(), nullptr, N}};
  qp::gemm<DEPTH, qp::Rows::ANY, false, float>(qp::Activations<X>{rows.data(), row_scales.data(), nullptr, m}, weights, 2,
      [&](const float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
        qp::copy_strip(strip, m1 - m0, n1 - n0, &y[m0 * N + n0], N);
      });
  std::fwrite(y.data(), sizeof(float), y.size(), stdout);
}

int main() {
  const auto int8 = read<int8_t>(N * DEPTH);
  const auto fp8 = read<qp::E4M3>(N * DEPTH);
  const auto scales = read<float>(N);
  const auto grouped = [](auto code) { return read<decltype(code)>(N * qp::Codes<decltype(code)>::stride(DEPTH)); };
  const auto int4 = grouped(qp::Grouped<qp::Kind::STEPPED, 4, 32>{});
  const auto affine = grouped(qp::Grouped<qp::Kind::AFFINE, 4, 128>{});
  while (const int64_t m = read<int64_t>(1)[0]) {
    const auto x = read<float>(m * K), qkv = read<float>(3 * m * HEAD);
    const auto mask = read<uint8_t>(m * m);
    const auto experts = read<int64_t>(m);
    layer<int8_t>(x, m, int8, scales), layer<float>(x, m, int8, scales), layer<qp::E4M3>(x, m, fp8, scales);
    layer<int8_t>(x, m, int4, scales), layer<float>(x, m, affine, scales);
    std::vector<float> mixed(m * HEAD), routed(m * (N / EXPERTS));
    const auto part = [&](int i) { return qp::Heads<float>{&qkv[i * m * HEAD], 0, 0, HEAD}; };
    qp::attention<HEAD, HEAD, qp::Rows::ANY, float, bool>(
        part(0), part(1), part(2), {(const bool*)mask.data(), 0, 0, m}, mixed.data(), {1, 1, 1, 1, m, m}, 0.2f, false, 2);
    std::fwrite(mixed.data(), sizeof(float), mixed.size(), stdout);
    qp::expert_mm<K, N / EXPERTS, EXPERTS, false, int8_t>(m, experts.data(), int8.data(), scales.data(), nullptr, routed.data(), 2, Rotating{x});
    std::fwrite(routed.data(), sizeof(float), routed.size(), stdout);
  }
  std::fputs(QP_ISA, stderr);
}
