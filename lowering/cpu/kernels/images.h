// Image layouts. The pixels of a group of images are numbered consecutively, and a vector holds one channel of LANES consecutive pixels.
// As in a GEMM, pixels are rows (M) and channels are "columns" (N). Kernels work on LANES pixels x up to PANEL_COLS channels at a time.
//
// Inputs and outputs are torch tensors, with channels first or last. A chain's intermediate images are "tiled": [pixels / LANES][channel][LANES]
// in fp32, or in bf16 with two adjacent channels in each 32-bit word.
#ifndef QP_IMAGES_H
#define QP_IMAGES_H

namespace qp {

// HELD, CODES and ROTATED are inputs of quantized convolutions, stored in blocks of LANES pixels x 64 channels. A block is 32 vectors of bf16
// pairs (HELD, see held.h), 16 of int8 codes (CODES) or 64 of fp32 (ROTATED), and then one vector with each pixel's max(|v|).
enum class Type : int64_t { FP32, BF16, FP16, HELD, CODES, ROTATED };
constexpr int block_words(Type type) { return type == Type::HELD ? 33 : type == Type::CODES ? 17 : 65; }

// Like pack_bf16, but ties round to even, and NaN stays NaN.
QP_INLINE vbits pack_bf16_even(vfloat low, vfloat high) {
#if defined(QP_BF16) && defined(QP_AVX512_VNNI)
  const vint places = lane_numbers() * 0x10001 + (LANES << 16);
  return (vbits)_mm512_permutexvar_epi16((__m512i)places, (__m512i)to_bf16(low, high));
#else
  const auto rounded = [](vfloat v) QP_LAMBDA { return v == v ? (vbits)v + 0x7fffu + ((vbits)v >> 16 & 1) : vbits{} + 0x7fc00000u; };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
#endif
}

// The pixels in one vector: first:first + count, numbered across images of `of_image` pixels each.
struct Pixels {
  int64_t first;
  int count;
  int64_t of_image;

  // Calls visit(image, pixel, lane, length) for each run of lanes that lies in one image.
  template <class Visit>
  QP_INLINE void each_image(const Visit& visit) const {
    int64_t image = first / of_image, pixel = first % of_image;
    for (int lane = 0, length; lane < count; lane += length, ++image, pixel = 0)
      visit(image, pixel, lane, length = std::min<int64_t>(count - lane, of_image - pixel));
  }

  // Gathers table[image] for each lane's image.
  QP_INLINE vfloat spread(const float* table) const {
    vfloat result = {};
    each_image([&](int64_t image, int64_t, int lane, int) QP_LAMBDA { result = lane_numbers() >= lane ? splat(table[image]) : result; });
    return result;
  }
};

struct Images {
  void* data;
  Type type;
  int64_t pixels;
  // A torch tensor's strides, in elements. A stride of zero broadcasts over images or channels.
  int64_t image_stride, channel_stride, pixel_stride;
  int64_t vector_words;  // For tiled images, the stride in vectors from one LANES pixels to the next. 0 for a torch tensor.

  vbits* tile(int64_t pixel) const { return (vbits*)data + pixel / LANES * vector_words; }

  // Loads channels channel:channel + cols of the pixels `at`, one vector each. A 1 x 1 image is broadcast to all that image's lanes.
  QP_SHARED void read(const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    if (!vector_words) return typed([&](const auto* all) QP_LAMBDA { read(all, at, channel, cols, columns); });
    const auto each = [&, step = channel_stride](const vbits* words, const auto& use) QP_LAMBDA {
      if (type == Type::FP32) _Pragma("GCC unroll 4") for (int c = 0; c < cols; ++c) use(c, (const vfloat&)words[(channel + c) * step]);
      else for (int64_t c = 0, own = channel * step; c < cols; ++c, own += step) use(c, own % 2 ? high_of(words[own / 2]) : low_of(words[own / 2]));
    };
    if (pixels == at.of_image) return prefetch_tile(at, channel, cols), each(tile(at.first), [&](int c, const vfloat& v) QP_LAMBDA { columns[c] = v; });
    at.each_image([&](int64_t image, int64_t, int lane, int) QP_LAMBDA {
      each(tile(image), [&](int c, const vfloat& v) QP_LAMBDA { columns[c] = lane_numbers() >= lane ? splat(v[image % LANES]) : columns[c]; });
    });
  }

  // Stores the channels, and rounds `columns` in place to the stored type. `columns` must have space for `cols` rounded up to an even number.
  QP_SHARED void write(const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    if (!vector_words) return typed([&](auto* all) QP_LAMBDA { write(all, at, channel, cols, columns); });
    vbits* const words = tile(at.first) + (type == Type::FP32 ? channel : channel / 2);
    prefetch_tile(at, channel, cols);
    if (type == Type::FP32) _Pragma("GCC unroll 4") for (int c = 0; c < cols; ++c) words[c] = (vbits)columns[c];
    else for (int c = 0; c < cols; c += 2) put_pair(words[c / 2], columns[c], columns[c + 1] = c + 1 < cols ? columns[c + 1] : vfloat{});
  }

  static QP_INLINE void put_pair(vbits& word, vfloat& low, vfloat& high) {
    const vbits pair = word = pack_bf16_even(low, high);
    low = low_of(pair), high = high_of(pair);
  }

  // Prefetches the same channels, 4 * LANES pixels ahead.
  QP_INLINE void prefetch_tile(const Pixels& at, int64_t channel, int cols) const {
    const int shift = type == Type::BF16;
    const vbits* const words = tile(at.first) + (channel >> shift);
    _Pragma("GCC unroll 4") for (int i = 0; i < cols >> shift; i += 64 / sizeof(vbits)) prefetch<1>(words, 4 * vector_words + i);
  }

 private:
  // The prefetch distance in pixels. With channels first, each channel is a stream: too many for the hardware prefetcher.
  static constexpr int AHEAD = 4 * LANES;

  int64_t index(int64_t image, int64_t channel, int64_t pixel) const { return image * image_stride + channel * channel_stride + pixel * pixel_stride; }

  template <class Visit>
  QP_INLINE void typed(const Visit& visit) const {
    if (type == Type::FP32) visit((float*)data);
    else if (type == Type::BF16) visit((c10::BFloat16*)data);
    else visit((c10::Half*)data);
  }

  template <class T>
  QP_INLINE void read(const T* all, const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    const int64_t step = channel_stride;
    if (pixels == 1) {
      at.each_image([&](int64_t image, int64_t, int lane, int) QP_LAMBDA {
        const T* const from = all + index(image, channel, 0);
        for (int c = 0; c < cols; ++c) columns[c] = lane_numbers() >= lane ? splat(from[c * step]) : columns[c];
      });
    } else if (pixel_stride == 1) {
      if (at.count < LANES) std::fill_n(columns, cols, vfloat{});
      at.each_image([&](int64_t image, int64_t pixel, int lane, int length) QP_LAMBDA {
        const T* from = all + index(image, channel, pixel);
        if (length == LANES) for (int c = 0; c < cols; ++c, from += step) columns[c] = widen(from), prefetch<1>(from, AHEAD);
        else for (int c = 0; c < cols; ++c, from += step) QP_LOOP for (int i = 0; i < length; ++i) columns[c][lane + i] = from[i];
      });
    } else {
      const T* rows[LANES];
      find_rows(all, at, channel, rows);
      QP_LOOP for (int c = 0; c < cols; c += LANES) {
        vfloat square[LANES];
        QP_LOOP for (int lane = 0; lane < LANES; ++lane) square[lane] = lane < at.count ? widen(rows[lane] + c, cols - c) : vfloat{};
        transpose_in_place(square);
        std::copy_n(square, std::min(LANES, cols - c), columns + c);
      }
    }
  }

  template <class T>
  QP_INLINE void write(T* all, const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    const int64_t step = channel_stride;
    const auto put = [&](T* to, int c) QP_LAMBDA {
      narrow(to, columns[c]);
      if constexpr (sizeof(T) < 4) columns[c] = widen(to);
    };
    if (pixel_stride == 1) {
      at.each_image([&](int64_t image, int64_t pixel, int lane, int length) QP_LAMBDA {
        T *to = all + index(image, channel, pixel), part[LANES];
        if (length == LANES) for (int c = 0; c < cols; ++c, to += step) put(to, c), prefetch<1>(to, AHEAD);
        else for (int c = 0; c < cols; ++c, to += step) put(part, c), std::memcpy((void*)to, part + lane, length * sizeof(T));
      });
    } else {
      T *rows[LANES], part[LANES];
      find_rows(all, at, channel, rows);
      if constexpr (sizeof(T) < 4) for (int c = 0; c < cols; ++c) put(part, c);
      QP_LOOP for (int c = 0; c < cols; c += LANES) {
        vfloat square[LANES];
        std::copy_n(columns + c, LANES, square);
        transpose_in_place(square);
        QP_LOOP for (int lane = 0; lane < at.count; ++lane)
          if (cols - c >= LANES) narrow(rows[lane] + c, square[lane]);
          else narrow(part, square[lane]), std::memcpy((void*)(rows[lane] + c), part, (cols - c) * sizeof(T));
      }
    }
  }

  // For channels-last tensors: points rows[lane] at `channel` of each lane's pixel.
  template <class T>
  QP_INLINE void find_rows(T* all, const Pixels& at, int64_t channel, T** rows) const {
    at.each_image([&](int64_t image, int64_t pixel, int lane, int length) QP_LAMBDA {
      for (int i = 0; i < length; ++i) rows[lane + i] = all + index(image, channel, pixel + i);
    });
  }

  static QP_SHARED void transpose_in_place(vfloat* square) {
    transpose_block([&](int lane) QP_LAMBDA { return square[lane]; }, [&](int lane, vfloat v) QP_LAMBDA { square[lane] = v; });
  }
};

}  // namespace qp
#endif
