// The image steps that need no GEMM across channels: depthwise convolution, pooling, upsampling, and the statistics of a norm.
#ifndef QP_POOLING_H
#define QP_POOLING_H

namespace qp::images {

// The number of channels whose accumulators stay in registers. The last such group may read past a value's last channel.
constexpr int SLIDING_COLS = 2 * BATCH;

// Advances a pointer behind an optimization barrier. g++ would otherwise keep an offset for each filter row, and run out of registers.
QP_INLINE const float* next_row(const float* row, int64_t stride) {
  row += stride;
  asm("" : "+r"(row));
  return row;
}

// Reduces LANES windows over their taps (first:last), for channels n:n + SLIDING_COLS. A word holds IN_WORD channels: 1 in fp32, 2 in bf16.
template <Kind KIND, int IN_WORD>
QP_INLINE void slide_columns(const Group& group, const Step& step, const TapRead* first, const TapRead* last, int64_t n, vfloat* columns) {
  const vfloat lowest = KIND == Kind::MAXIMUM ? splat(-INFINITY) : vfloat{};
  const vbits blank = IN_WORD == 1 ? (vbits)lowest : pack_bf16(lowest, lowest);
  const int64_t depth = step.depth;
  const float* const weights = group.tensor<float>(step.weights, n * depth);
  vfloat sums[SLIDING_COLS];
  QP_UNROLL for (vfloat& sum : sums) sum = lowest;
  QP_LOOP for (const TapRead* each = first; each < last; ++each) {
    TapRead reading = *each;
    reading.low += n / IN_WORD, reading.high += n / IN_WORD;
    const float* weight = KIND == Kind::DEPTHWISE ? weights + reading.tap : nullptr;
    const auto take = [&](vfloat& sum, vfloat v) QP_LAMBDA {
      if constexpr (KIND == Kind::DEPTHWISE) sum = multiply_add(v, splat(*weight), sum), weight = next_row(weight, depth);
      else sum = KIND == Kind::MAXIMUM ? step::maximum(sum, v) : sum + v;
    };
    QP_UNROLL for (int c = 0; c < SLIDING_COLS; c += IN_WORD) {
      const vbits word = reading.word(c / IN_WORD, blank);
      if constexpr (IN_WORD == 1) take(sums[c], (vfloat)word);
      else take(sums[c], low_of(word)), take(sums[c + 1], high_of(word));
    }
  }
  if constexpr (KIND == Kind::DEPTHWISE) {
    alignas(64) float scales[std::max(SLIDING_COLS, LANES)], bias[std::max(SLIDING_COLS, LANES)];
    Weight<float, float>{nullptr, group.tensor<float>(step.scales), group.tensor<float>(step.bias), 0}.read(n, std::min<int64_t>(SLIDING_COLS, step.channels - n), scales, bias);
    const vfloat floor = splat(step.has_relu ? 0 : -INFINITY);
    QP_UNROLL for (int c = 0; c < SLIDING_COLS; ++c) sums[c] = sums[c] * scales[c] + bias[c], sums[c] = floor > sums[c] ? floor : sums[c];
  }
  QP_UNROLL for (int c = 0; c < SLIDING_COLS; ++c) columns[c] = sums[c];
}

template <Kind KIND, int IN_WORD>
inline void slide(const Group& group, const Step& step) {
  const Windows windows = group.windows(step);
  const Strips strips = {step, group.count * step.pixels(), 256};
  strips.run_tasks(4.0 * windows.taps() + PREPARE_COST, group.threads, [&](Tasks& tasks) {
    Output output(group, step);
    const auto readings = on_heap<TapRead>(windows.taps() * LANES);
    TapRead* last = nullptr;
    const auto find = [&](const Pixels& at) {
      last = readings.get();
      WindowLanes(windows, at).each([&](const TapRead& reading) QP_LAMBDA { *last++ = reading; });
    };
    strips.each(tasks, find, [&](const Pixels& at, int64_t n, int cols) {
      QP_LOOP for (int c = 0; c < cols; c += SLIDING_COLS) {
        prefetch<SLIDING_COLS / IN_WORD>(last[-1].high, 2 * windows.vector_stride + (n + c) / IN_WORD);
        slide_columns<KIND, IN_WORD>(group, step, readings.get(), last, n + c, output.columns() + c);
      }
      output.finish(at, n, cols);
    });
  });
}

template <Kind KIND>
inline void slide(const Group& group, const Step& step) {
  if (group.value(step.source).type == Type::BF16) slide<KIND, 2>(group, step);
  else slide<KIND, 1>(group, step);
}

// Writes a 1 x 1 image in which each channel has the mean of its channel group. MOMENTS appends as many channels with 1 / standard deviation.
//
// Pixels are summed in pieces that stay in cache for a second pass, which sums the squared deviations from the piece's mean. The lane at which
// an image starts only rotates the per-lane sums, and `lane_sum` is invariant under that. The result is therefore the same in any batch.
inline void moments(const Group& group, const Step& step) {
  constexpr int64_t PIECE = 1024;
  struct Moments { float mean, squares; };
  const int64_t pixels = step.pixels(), pieces = ceil_div(pixels, PIECE), channels = step.channels, spans = ceil_div(channels, PANEL_COLS);
  const auto length = [&](int64_t piece) { return std::min(PIECE, pixels - piece * PIECE); };
  const auto found = on_heap<Moments>(group.count * pieces * channels);
  run_tasks(group.count * pieces * spans, team_for(8.0 * group.count * pixels * channels, group.threads), [&](Tasks& tasks) {
    Output input(group, step);
    const vfloat* const columns = input.columns();
    for (int64_t task; tasks.take(task);) {
      const int64_t piece = task / spans % pieces, start = task / spans / pieces * pixels + piece * PIECE, end = start + length(piece), n = task % spans * PANEL_COLS;
      const int cols = std::min<int64_t>(PANEL_COLS, channels - n);
      Moments* const own = &found[task / spans * channels + n];
      const auto add_up = [&](const auto& term, const auto& keep) QP_LAMBDA {
        vfloat sums[PANEL_COLS] = {};
        for (int64_t m = start / LANES * LANES; m < end; m += LANES) {
          input.read_slices({m, int(std::min<int64_t>(LANES, end - m)), pixels}, n, cols);
          const vint inside = (vbits)(lane_numbers() + int(m - start)) < uint32_t(end - start);
          for (int c = 0; c < cols; ++c) sums[c] += inside ? term(c) : vfloat{};
        }
        for (int c = 0; c < cols; ++c) keep(own[c], lane_sum(sums[c]));
      };
      add_up([&](int c) QP_LAMBDA { return columns[c]; }, [&](Moments& to, float sum) { to = {sum / length(piece), 0}; });
      if (step.kind == Kind::MOMENTS)
        add_up([&](int c) QP_LAMBDA { return (columns[c] - own[c].mean) * (columns[c] - own[c].mean); }, [](Moments& to, float sum) { to.squares = sum; });
    }
  });
  const Images out = group.images(step.floats);
  const int64_t width = channels / step.groups;
  for (int64_t image = 0; image < group.count; ++image)
    for (int64_t first = 0; first < channels; first += width) {
      const auto average = [&](const auto& total) {
        double sum = 0;
        for (int64_t piece = 0; piece < pieces; ++piece)
          for (int64_t c = first; c < first + width; ++c) sum += total(found[(image * pieces + piece) * channels + c], double(length(piece)));
        return sum / (pixels * width);
      };
      const auto put = [&](int64_t offset, float v) { for (int64_t c = first; c < first + width; ++c) ((vfloat*)out.tile(image))[offset + c][image % LANES] = v; };
      const double mean = average([](Moments own, double count) { return own.mean * count; });
      put(0, mean);
      if (step.kind != Kind::MOMENTS) continue;
      const double variance = average([&](Moments own, double count) { return own.squares + count * (own.mean - mean) * (own.mean - mean); });
      put(channels, 1 / std::sqrt(variance + ((vfloat)(vbits{} + uint32_t(step.eps)))[0]));
    }
}

}  // namespace qp::images
#endif
