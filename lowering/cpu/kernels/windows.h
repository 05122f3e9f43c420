// A convolution's rows, for the GEMM. The codes are images, [batch][depth][height][width][channels]. A thread
// gathers the windows of one block of rows into the GEMM's own layout, and uses them for all the columns that it takes.
#ifndef QP_WINDOWS_H
#define QP_WINDOWS_H

namespace qp {

struct Windows {
  struct Axis {
    int64_t size, taps, stride, padding, dilation;
    int64_t outputs() const { return (size + 2 * padding - dilation * (taps - 1) - 1) / stride + 1; }
  };
  int64_t channels;
  Axis axes[3];

  int64_t pixels() const { return axes[0].size * axes[1].size * axes[2].size; }
  int64_t outputs() const { return axes[0].outputs() * axes[1].outputs() * axes[2].outputs(); }

  // Calls visit(k, pixels) for each tap of LANES windows from `first` on. A pixel is -1 in the padding, and past `count`.
  template <class Visit>
  QP_INLINE void each_tap(int64_t first, int count, const Visit& visit) const {
    int64_t corner[3][LANES], origin[LANES], pixels[LANES], place[3], image = first, k = 0;
    for (int a = 2; a >= 0; --a) place[a] = image % axes[a].outputs(), image /= axes[a].outputs();
    const int64_t ends[3] = {axes[0].outputs(), axes[1].outputs(), axes[2].outputs()};
    for (int lane = 0; lane < LANES; ++lane) {
      origin[lane] = image;
      for (int a = 0; a < 3; ++a) {
        corner[a][lane] = place[a] * axes[a].stride - axes[a].padding;
        origin[lane] = origin[lane] * axes[a].size + corner[a][lane];
      }
      int a = 2;
      while (a >= 0 && ++place[a] == ends[a]) place[a--] = 0;
      image += a < 0;
    }
    const auto each = [](const Axis& axis, const auto& body) QP_LAMBDA {
      for (int64_t tap = 0; tap < axis.taps; ++tap) body(tap * axis.dilation);
    };
    each(axes[0], [&](int64_t z) QP_LAMBDA { each(axes[1], [&](int64_t y) QP_LAMBDA { each(axes[2], [&](int64_t x) QP_LAMBDA {
      const int64_t step = (z * axes[1].size + y) * axes[2].size + x;
      for (int lane = 0; lane < LANES; ++lane) {
        const auto within = [&](int a, int64_t at) { return uint64_t(corner[a][lane] + at) < uint64_t(axes[a].size); };
        pixels[lane] = (lane < count) & within(0, z) & within(1, y) & within(2, x) ? origin[lane] + step : -1;
      }
      visit(k, pixels);
      k += channels;
    }); }); });
  }
};

// With no `windows`, it gives plain rows.
template <class X>
struct WindowRows {
  using Code = Wide<X>;
  BlockRows<X> plain;
  std::unique_ptr<vbits[]> room;
  int64_t held = -1;

  const Code* at(const Activations<X>& x, int64_t m0, int rows, int64_t K) {
    if (!x.windows) return plain.at(x, m0, rows, K);
    const int64_t channels = x.windows->channels, most = ceil_div(std::min<int64_t>(x.rows, BLOCK_M), LANES) * LANES;
    if (!room) {  // It starts with a pixel of zeros.
      room.reset(new vbits[(channels + most * K) * sizeof(Code) / sizeof(vbits)]);
      std::memset(room.get(), 0, channels * sizeof(Code));
    }
    if (std::exchange(held, m0) != m0) gather(x, m0, rows, K, (const X*)room.get(), (Code*)room.get() + channels);
    return (Code*)room.get() + channels;
  }

 private:
  static QP_SHARED void gather(const Activations<X>& x, int64_t m0, int rows, int64_t K, const X* zeros, Code* out) {
    const int64_t channels = x.windows->channels;
    const bool tiled = std::is_same_v<X, int8_t> && x.rows > FEW_ROWS;
    for (int m = 0; m < rows; m += LANES, out += LANES * K)
      x.windows->each_tap(m0 + m, rows - m, [&](int64_t k, const int64_t* pixels) QP_LAMBDA {
        const X* from[LANES];
        for (int lane = 0; lane < LANES; ++lane) from[lane] = pixels[lane] < 0 ? zeros : x.codes + pixels[lane] * channels;
        if constexpr (std::is_same_v<X, int8_t>)
          if (tiled) return interleave([&](int lane) { return from[lane]; }, channels, out + k * LANES);
        for (int lane = 0; lane < LANES; ++lane) copy_wide(from[lane], channels, out + lane * K + k);
      });
  }
};

}  // namespace qp
#endif
