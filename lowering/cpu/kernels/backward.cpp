// The gradient of a layer's input: dx[m][k] = dy[m][n] * W[n][k], with W quantized. The caller defines Float and WeightCode before this file.
//
// The reduction runs over N, so the microkernel's operands swap roles. A block of W, 64 columns wide, is unpacked with its columns along
// the lanes, which needs no transpose. The rows of dy, times W's row scales, are broadcast against it. The rotation is undone on the result.

namespace {

using Item = qp::Wide<std::conditional_t<std::is_same_v<Float, c10::BFloat16>, Float, float>>;
using Codes = qp::Codes<WeightCode>;
constexpr qp::Word WORD = qp::WORD_OF<Item>;
constexpr int VECTORS = 64 / qp::LANES, WORDS = 128, PER_WORD = 4 / sizeof(Item);

struct Scratch {
  qp::vbits weights[VECTORS][WORDS + 1], sums[VECTORS][qp::BLOCK_M + 1];
};

// Unpacks columns k:k + 64 of W, for words * PER_WORD rows from `first` on. Rows past N repeat the last one, and dy is zero there.
void unpack(const WeightCode* codes, int64_t n, int64_t depth, int64_t first, int words, int64_t k, Scratch& out) {
  const int64_t stride = Codes::stride(depth);
  for (int word = 0; word < words; ++word) {
    const WeightCode* rows[PER_WORD];
    QP_UNROLL for (int i = 0; i < PER_WORD; ++i) {
      rows[i] = codes + std::min(first + word * PER_WORD + i, n - 1) * stride;
      qp::prefetch<1>(rows[i], WORDS * PER_WORD * stride + Codes::byte_offset(k));
    }
    QP_UNROLL for (int v = 0; v < VECTORS; ++v) {
      const auto floats = [&](int i) QP_LAMBDA { return Codes::floats(rows[i], depth, k, v * qp::LANES); };
      out.weights[v][word] = PER_WORD == 1 ? (qp::vbits)floats(0) : qp::pack_bf16(floats(0), floats(PER_WORD - 1));
    }
  }
}

}  // namespace

// Returns false if there is no memory for the scaled copy of dy.
extern "C" bool backward(int64_t m, int64_t n, int64_t k, bool rotates, int threads, Float* dx, const Float* dy, const WeightCode* codes,
                         const float* scales, const float* pre_scale, const float* mean) {
  const int64_t depth = qp::padded(k), length = qp::padded(n), stride = length + 64 / sizeof(Item), all_rows = qp::ceil_div(m, qp::PANEL_COLS) * qp::PANEL_COLS;
  const std::unique_ptr<qp::vbits[]> dy_buffer(new (std::nothrow) qp::vbits[all_rows * stride * sizeof(Item) / sizeof(qp::vbits)]);
  const std::unique_ptr<float[]> totals(new (std::nothrow) float[m]);
  if (!dy_buffer || !totals) return false;
  Item* const scaled = (Item*)dy_buffer.get();
  std::memset((void*)(scaled + m * stride), 0, (all_rows - m) * stride * sizeof(Item));
  qp::each_row(m, n, threads, [&](int64_t row) {
    qp::vfloat total = {};  // `mean` is part of every weight row with a nonzero scale, so dx gets mean * (dy summed over those rows).
    for (int64_t at = 0; at < length; at += qp::LANES) {
      const qp::vfloat own = qp::widen(dy + row * n + std::min(at, n), n - at), factors = qp::widen(scales + std::min(at, n), n - at);
      qp::narrow(scaled + row * stride + at, own * factors * qp::WIDENED_UNIT<WeightCode>);
      total += factors != 0 ? own : qp::vfloat{};
    }
    totals[row] = qp::lane_sum(total);
  });
  qp::run_tasks(qp::ceil_div(m, qp::BLOCK_M) * depth / 64, qp::team_for(double(m) * n * k, threads), [&](qp::Tasks& tasks) {
    qp::Multiplier<WORD> multiplier;
    const auto scratch = qp::on_heap<Scratch>();
    for (int64_t task; tasks.take(task);) {
      const int64_t m0 = task / (depth / 64) * qp::BLOCK_M, k0 = task % (depth / 64) * 64, rows = std::min<int64_t>(qp::BLOCK_M, m - m0);
      for (int64_t first = 0; first < length; first += WORDS * PER_WORD) {
        const int words = std::min<int64_t>(WORDS, (length - first) / PER_WORD), step = multiplier.block_vectors();
        unpack(codes, n, depth, first, words, k0, *scratch);
        const qp::Operands at = {(const int8_t*)scratch->weights, sizeof scratch->weights[0], (const int8_t*)(scaled + m0 * stride + first),
                                 int64_t(stride * sizeof(Item)), words, scratch->sums[0], qp::BLOCK_M + 1, first > 0};
        for (int v = 0; v < VECTORS; v += step)
          multiplier.multiply(at.from(v, 0), std::min(step, VECTORS - v), rows, [](int, int) { return qp::NoHooks{}; });
      }
      for (int row = 0; row < rows; ++row) {
        alignas(64) float values[64];
        const auto sum = [&](int64_t at, int) QP_LAMBDA { return (qp::vfloat)scratch->sums[at / qp::LANES][row]; };
        qp::Row<64> block{values, {}};
        if (rotates) block.set<true>(qp::Values<64, decltype(sum)>{sum, {}}, [](int64_t) {});
        else block.set<false>(qp::Values<64, decltype(sum)>{sum, {}}, [](int64_t) {});
        qp::map_strip(values, m0 + row, m0 + row + 1, k0, std::min(k, k0 + 64), dx, k, [&](qp::vfloat v, int64_t own_row, int64_t at, int count) {
          if (pre_scale) v *= qp::widen(pre_scale + at, count);
          return mean ? v + qp::widen(mean + at, count) * totals[own_row] : v;
        });
      }
    }
  });
  return true;
}
