// Gathers the input pixels for the convolution or pooling windows of LANES output pixels, from tiled images (images.h). A "tap" is one position
// in the window. Lanes whose windows start at most LANES pixels apart form a "run". At each tap, a run's pixels lie in two adjacent vectors,
// so one two-source permute gathers them. With a stride of one, all the lanes are usually a single run.
#ifndef QP_WINDOWS_H
#define QP_WINDOWS_H

namespace qp {

// Tap t of output i reads input (i * stride - padding + t * dilation) >> shift. `shift` is for upsampling, whose axes have one tap.
struct Axis {
  int64_t taps, stride, padding, dilation, shift;
};

struct Windows {
  const Axis* axes;                   // depth, height and width
  const int64_t *inputs, *outputs;    // the input's and the output's sizes along those axes
  const vbits* data;
  int64_t vector_stride, last_vector;

  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  bool are_pixels() const { return std::all_of(axes, axes + 3, [](const Axis& a) { return a.taps == 1 && a.stride == 1 && a.padding == 0; }); }
};

// The load for one run at one tap: two source vectors, the permute's indices (`places`), and the mask of lanes that it fills (`inside`).
struct TapRead {
  int64_t tap;
  bool is_first;  // whether this is the tap's first run
  const vbits *low, *high;
  vint places, inside;

  // Gathers 32-bit word `index` of each lane's pixel. Lanes that fall in the padding, or belong to another run, get `other`.
  QP_INLINE vbits word(int64_t index, vbits other) const { return inside ? picked(low[index], high[index]) : other; }

 private:
  QP_INLINE vbits picked(vbits a, vbits b) const {
#if defined(QP_AVX512_VNNI)
    return (vbits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)places, (__m512i)b);
#elif defined(QP_X86_256)
    const auto from = [&](vbits v) QP_LAMBDA { return _mm256_permutevar8x32_ps((__m256)v, (__m256i)places); };
    return (vbits)_mm256_blendv_ps(from(a), from(b), (__m256)((vbits)places << 28));
#else
    vbits result;
    for (int lane = 0; lane < LANES; ++lane) result[lane] = (places[lane] & LANES ? b : a)[places[lane] & (LANES - 1)];
    return result;
#endif
  }
};

class WindowLanes {
  const Windows& windows;
  vint corners[3] = {};  // for each axis, the input coordinate where each lane's window starts
  struct Run { vint offsets, lanes; int first; } runs[LANES];
  int run_count = 0;

 public:
  QP_SHARED WindowLanes(const Windows& windows, const Pixels& at) : windows(windows) {
    const int64_t *const inputs = windows.inputs, *const outputs = windows.outputs;
    const auto corner = [&](int a, auto output) { return (output * int(windows.axes[a].stride) - int(windows.axes[a].padding)) >> int(windows.axes[a].shift); };
    vint origins = {};
    uint32_t row = uint32_t(at.first) / uint32_t(outputs[2]);
    for (int lane = 0, x = at.first - row * outputs[2]; lane < at.count; lane += outputs[2] - x, x = 0, ++row) {
      const uint32_t plane = row / uint32_t(outputs[1]), image = plane / uint32_t(outputs[0]);
      const int z = corner(0, int(plane - image * outputs[0])), y = corner(1, int(row - plane * outputs[1]));
      const vint own = lane_numbers() >= lane, across = corner(2, lane_numbers() + (x - lane));
      corners[0] = own ? z : corners[0], corners[1] = own ? y : corners[1], corners[2] = own ? across : corners[2];
      origins = own ? across + int(((image * inputs[0] + z) * inputs[1] + y) * inputs[2]) : origins;
    }
    for (vint left = lane_numbers() < at.count;;) {
      const int first = ~lane_max(left ? ~origins : vint{} + INT32_MIN);
      if (first == INT32_MAX) break;
      const Run& run = runs[run_count++] = {origins - first, left & (origins - first <= LANES), first};
      left &= ~run.lanes;
    }
  }

  template <class Visit>
  QP_INLINE void each(const Visit& visit) const {
    const Windows own = windows;
    const auto along = [&](int a, vint inside, int64_t offset, const auto& body) QP_LAMBDA {
      const int64_t size = own.inputs[a], dilation = own.axes[a].dilation, end = own.axes[a].taps * dilation;
      QP_LOOP for (int64_t at = 0; at < end; at += dilation) body(inside & ((vbits)(corners[a] + int(at)) < uint32_t(size)), offset * size + at);
    };
    const auto vector = [&](int64_t number) QP_LAMBDA {
      return own.data + std::min<uint64_t>(number, own.last_vector) * own.vector_stride;  // Clamps. Such lanes are masked off.
    };
    int64_t tap = 0;
    along(0, ~vint{}, 0, [&](vint in_depth, int64_t plane) QP_LAMBDA { along(1, in_depth, plane, [&](vint in_height, int64_t row) QP_LAMBDA {
      along(2, in_height, row, [&](vint inside, int64_t offset) QP_LAMBDA {
        QP_LOOP for (const Run* run = runs; run < runs + run_count; ++run) {
          const int64_t first = run->first + offset, lane = first & (LANES - 1), number = first >> __builtin_ctz(LANES);
          visit(TapRead{tap, run == runs, vector(number), vector(number + 1), run->offsets + int(lane), inside & run->lanes});
        }
        ++tap;
      });
    }); });
  }

  // im2col, into out[tap][blocks][words]. A pixel has `blocks` blocks, `block_stride` apart, and the first `words` words of each are copied.
  // Lanes that fall in the padding get `blank`.
  template <int64_t WORDS>
  QP_SHARED void gather(int64_t blocks, int64_t block_stride, Size<WORDS> words, uint32_t blank, vbits* out) const {
    each([=](const TapRead reading) QP_LAMBDA {
      vbits* to = out + reading.tap * blocks * words;
      const auto copy = [&](int64_t from, const auto& other) QP_LAMBDA {
        if constexpr (WORDS == DYNAMIC) QP_LOOP for (int64_t i = 0; i < words; ++i) to[i] = reading.word(from + i, other(i));
        else QP_UNROLL for (int i = 0; i < WORDS; ++i) to[i] = reading.word(from + i, other(i));
      };
      QP_LOOP for (int64_t block = 0; block < blocks; ++block, to += words)
        if (reading.is_first) copy(block * block_stride, [&](int64_t) QP_LAMBDA { return vbits{} + blank; });
        else copy(block * block_stride, [&](int64_t i) QP_LAMBDA { return to[i]; });
    });
  }
};

}  // namespace qp
#endif
