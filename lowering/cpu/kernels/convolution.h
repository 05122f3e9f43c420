// Convolution as im2col and the tiled GEMM: M is the output pixels, K is taps x input channels, and N is the output channels. A thread gathers
// the windows of one block of M directly in the GEMM's interleaved layout, and reuses them for every span of N that it takes.
#ifndef QP_CONVOLUTION_H
#define QP_CONVOLUTION_H

namespace qp::images {

// Rounds to the nearest value that type X can hold, and returns that value as fp32.
template <class X>
QP_INLINE vfloat as_code(vfloat v) {
  if constexpr (std::is_same_v<X, E4M3>) {
    vfloat size = step::abs(v);
    size = size < 448.f ? size : splat(448);
    const vfloat normal = (vfloat)(((vbits)size + 0x7ffffu + ((vbits)size >> 20 & 1)) & 0xfff00000u);
    return with_sign_of(v, size < 0x1p-6f ? size + 0x1p14f - 0x1p14f : normal);
  } else {
    X codes[LANES];
    narrow(codes, v);
    return widen(codes);
  }
}

// One thread's im2col buffer, for a block of up to BLOCK_M windows. Without IS_QUANTIZED, the pixels are copied with no rounding.
template <class X, bool IS_QUANTIZED>
class WindowRows {
  const Group& group;
  const Step& step;
  const Value& source = group.value(step.source);
  const Windows windows = group.windows(step);
  const int64_t blocks = windows.taps() * source.blocks(), words = step.depth * sizeof(Wide<X>) / 4;
  const std::unique_ptr<vbits[]> scratch = on_heap<vbits>(ceil_div(std::min<int64_t>(group.count * step.pixels(), BLOCK_M), LANES) * words);
  std::unique_ptr<vbits[]> staged;  // LANES gathered windows, before they are scaled and rounded

 public:
  vfloat scales[BLOCK_M / LANES] = {};
  int64_t first = -1;

  WindowRows(const Group& group, const Step& step) : group(group), step(step) {}

  QP_SHARED const int8_t* at(int64_t m0, int rows) {
    for (int m = 0; first != m0 && m < rows; m += LANES)
      gather({m0 + m, std::min(LANES, rows - m), step.pixels()}, scratch.get() + m / LANES * words, scales[m / LANES]);
    first = m0;
    return (const int8_t*)scratch.get();
  }

 private:
  void gather(const Pixels& at, vbits* out, vfloat& scale) {
    if (source.scaling > Scaling::WINDOW) scale = at.spread(group.scales(step.source));
    if constexpr (std::is_same_v<X, int8_t>) {
      if (source.scaling == Scaling::WINDOW) round_held((const Held*)whole_blocks(at), at.count, step.depth, 1, {(int8_t*)out, (float*)&scale, nullptr, nullptr});
      else WindowLanes(windows, at).gather(source.blocks(), block_words(source.type), Size<16>{}, ROW_OFFSET * 0x01010101u, out);
    } else if constexpr (IS_QUANTIZED) {
      round_floats((const vfloat*)whole_blocks(at), out, scale);
    } else {
      const vbits* const pixels = windows.data + at.first / LANES * windows.vector_stride;
      if (windows.are_pixels()) QP_LOOP for (int64_t i = 0; i < step.words; ++i) out[i] = pixels[i], prefetch<1>(pixels, 2 * windows.vector_stride + i);
      else if (step.words == 2) WindowLanes(windows, at).gather(1, 0, Size<2>{}, 0, out);  // Unrolled for RGB in bf16.
      else WindowLanes(windows, at).gather(1, 0, Size<DYNAMIC>{step.words}, 0, out);
      std::fill(out + windows.taps() * step.words, out + words, vbits{});
    }
  }

  const vbits* whole_blocks(const Pixels& at) {
    if (windows.are_pixels()) return windows.data + at.first / LANES * windows.vector_stride;
    if (!staged) staged = on_heap<vbits>(windows.taps() * windows.vector_stride);
    WindowLanes(windows, at).gather(1, 0, Size<DYNAMIC>{windows.vector_stride}, 0, staged.get());
    return staged.get();
  }

  void round_floats(const vfloat* block, vbits* out, vfloat& scale) const {
    if (source.scaling == Scaling::WINDOW) {
      vint amax = {};
      for (int64_t i = 0; i < blocks; ++i) amax = larger_magnitude(amax, block[65 * i + 64]);
      scale = scales_for(amax, source.largest_code, nullptr);
    }
    const auto code = [inverse = 1 / scale](vfloat v) QP_LAMBDA { return as_code<X>(HAS_SCALES<X> ? v * inverse : v); };
    for (const vfloat* const end = block + 65 * blocks; block < end; block += 65)
      for (int c = 0; c < 64; c += 2)
        if constexpr (WORD_OF<X> == Word::BF16) *out++ = pack_bf16(code(block[c]), code(block[c + 1]));
        else *out++ = (vbits)code(block[c]), *out++ = (vbits)code(block[c + 1]);
  }
};

template <class X, class W>
inline void convolve(const Group& group, const Step& step) {
  const Weight<W, float> weight = {group.tensor<W>(step.weights, step.first_row * Codes<W>::stride(step.depth)), group.tensor<float>(step.scales, step.first_row),
                                   group.tensor<float>(step.bias, step.first_row), step.channels};
  const Tiling<X, W, float> tiling(group.count * step.pixels(), &weight, 1, 1, step.depth, group.threads);
  const Images residual = step.residual < 0 ? Images{} : group.images(step.residual);
  run_tasks(tiling.tasks(), tiling.team, [&](Tasks& tasks) {
    WindowRows<X, sizeof(W) == 1> rows(group, step);
    Output output(group, step);
    const auto finish = [&](const AccumulatorTile& acc) {
      const RowFactors<X, false> factors({nullptr, (const float*)rows.scales, nullptr, 0},
                                         [&](const float* all) QP_LAMBDA { return widen(all + (acc.m - rows.first)); });
      const Pixels at = {acc.m, acc.rows, step.pixels()};
      const vbits* const pairs = residual.data ? residual.tile(acc.m) + acc.n / 2 : nullptr;
      if (pairs) residual.prefetch_tile(at, acc.n, PANEL_COLS);
      output.finish(at, acc.n, acc.cols, [&, floor = splat(step.has_relu ? 0 : -INFINITY)](int c) QP_LAMBDA {
        Batch<vfloat> y = acc.columns<PanelFor<X, W>>(c, factors, NoGate{});
        if (pairs) QP_UNROLL for (int i = 0; i < BATCH; i += 2) y.of[i] += low_of(pairs[(c + i) / 2]), y.of[i + 1] += high_of(pairs[(c + i) / 2]);
        QP_UNROLL for (vfloat& v : y.of) v = floor > v ? floor : v;
        return y;
      });
    };
    TiledWorker<X, W, float>(tiling, {}, finish).work(tasks, [&](int64_t m0, int count) { return rows.at(m0, count); });
  });
}

}  // namespace qp::images
#endif
