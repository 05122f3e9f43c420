// Images with their pixels along the lanes. The pixels of some images are numbered one after another, and a vector holds one
// channel of LANES of them. Kernels work on up to PANEL_COLS channels of one vector at a time, which they call columns.
//
// A tensor lies as torch has it, with its channels first or last. A chain's own images are tiled: [vector][channel][LANES] in
// fp32, or with two channels of bf16 in each word.
#ifndef QP_IMAGES_H
#define QP_IMAGES_H

namespace qp {

// The last three are the input of a quantized convolution. Each 64 channels of a vector are a block, which ends in their largest
// magnitude. Before that come 32 words of bf16 pairs, 16 words of int8 codes, or 64 floats.
enum class Type : int64_t { FP32, BF16, FP16, HELD, CODES, ROTATED };
constexpr int block_words(Type type) { return type == Type::HELD ? 33 : type == Type::CODES ? 17 : 65; }

// As `paired`, but to the nearest even, and a NaN stays one.
QP_INLINE vbits pack_bf16_even(vfloat low, vfloat high) {
#ifdef QP_BF16
  const vint places = lane_numbers() * 0x10001 + (LANES << 16);
  return (vbits)_mm512_permutexvar_epi16((__m512i)places, (__m512i)to_bf16(low, high));
#else
  const auto rounded = [](vfloat v) QP_LAMBDA { return v == v ? (vbits)v + 0x7fffu + ((vbits)v >> 16 & 1) : vbits{} + 0x7fc00000u; };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
#endif
}

// The pixels of one vector.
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

  // Each lane's entry in a table with one for each image.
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
  // A tensor's are in elements. An image or a channel with a stride of zero stands for all of them.
  int64_t image_stride, channel_stride, pixel_stride;
  int64_t vector_words;  // only of tiled images

  vbits* tile(int64_t pixel) const { return (vbits*)data + pixel / LANES * vector_words; }

  // An image of one pixel gives that to every lane.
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

  // This leaves the columns rounded as they are stored. There must be room for an even number of them.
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

  // The same columns, a few vectors on.
  QP_INLINE void prefetch_tile(const Pixels& at, int64_t channel, int cols) const {
    const int shift = type == Type::BF16;
    const vbits* const words = tile(at.first) + (channel >> shift);
    _Pragma("GCC unroll 4") for (int i = 0; i < cols >> shift; i += 64 / sizeof(vbits)) prefetch<1>(words, 4 * vector_words + i);
  }

 private:
  // Planes are too many for the hardware's prefetcher to follow.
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

  // With the channels last, each lane's pixel is a row.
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
