// The steps on images that take each channel on its own: depthwise convolutions, pooling, upsampling, and a norm's statistics.
#ifndef QP_POOLING_H
#define QP_POOLING_H

namespace qp::images {

// This many channels' sums stay in registers. The last of them may lie past the end of a value.
constexpr int SLIDING_COLS = 2 * BATCH;

template <Kind KIND>
inline void slide(const Group& group, const Step& step) {
  const Windows windows = group.windows(step);
  each_tile(group, step, 4.0 * windows.taps() + PREPARE_COST, [&](const Pixels& at, int64_t n, int cols, vfloat* columns) {
    const WindowLanes lanes(windows, at);
    const vfloat blank = KIND == Kind::MAXIMUM ? splat(-INFINITY) : vfloat{};
    const int64_t depth = step.depth;
    QP_LOOP for (int64_t first = n; first < n + cols; first += SLIDING_COLS) {
      const float* const weights = group.tensor<float>(step.weights, first * depth);
      vfloat sums[SLIDING_COLS];
      QP_UNROLL for (vfloat& sum : sums) sum = blank;
      lanes.each([&](const Reading reading) QP_LAMBDA {
        const float* weight = KIND == Kind::DEPTHWISE ? weights + reading.tap : nullptr;
        QP_UNROLL for (int c = 0; c < SLIDING_COLS; ++c) {
          const vfloat v = (vfloat)reading.word(first + c, (vbits)blank);
          if constexpr (KIND == Kind::DEPTHWISE) sums[c] = multiply_add(v, splat(*weight), sums[c]), weight += depth;
          else sums[c] = KIND == Kind::MAXIMUM ? step::maximum(v, sums[c]) : sums[c] + v;
        }
      });
      QP_UNROLL for (int c = 0; c < SLIDING_COLS; ++c) columns[first - n + c] = sums[c];
    }
    if constexpr (KIND == Kind::DEPTHWISE) {
      const float *const scales = group.tensor<float>(step.scales, n), *const bias = group.tensor<float>(step.bias, n);
      for (int c = 0; c < cols; ++c) columns[c] = columns[c] * scales[c] + (bias ? bias[c] : 0.f);
    }
  });
}

// Each image's mean in each group of channels, as an image of one pixel. MOMENTS adds as many channels again, with the inverse deviation.
//
// The sums are over pieces that stay in the cache for a second pass around their own mean. Where an image starts in its vector only
// rotates the lanes' sums, which `lane_sum` does not notice. So the result has the same bits in any batch.
inline void moments(const Group& group, const Step& step) {
  constexpr int64_t PIECE = 1024;
  struct Moments { float mean, squares; };
  const int64_t pixels = step.pixels(), pieces = ceil_div(pixels, PIECE), channels = step.channels, spans = ceil_div(channels, PANEL_COLS);
  const auto length = [&](int64_t piece) { return std::min(PIECE, pixels - piece * PIECE); };
  const auto found = on_heap<Moments>(group.count * pieces * channels);
  share(group.count * pieces * spans, team_for(8.0 * group.count * pixels * channels, group.threads), [&](Tasks& tasks) {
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
      const auto put = [&](int64_t offset, float v) { for (int64_t c = first; c < first + width; ++c) ((float*)out.data)[out.index(image, offset + c, 0)] = v; };
      const double mean = average([](Moments own, double count) { return own.mean * count; });
      put(0, mean);
      if (step.kind != Kind::MOMENTS) continue;
      const double variance = average([&](Moments own, double count) { return own.squares + count * (own.mean - mean) * (own.mean - mean); });
      put(channels, 1 / std::sqrt(variance + ((vfloat)(vbits{} + uint32_t(step.eps)))[0]));
    }
}

}  // namespace qp::images
#endif
