// Images with their pixels along the lanes. The pixels of some images are numbered one after another, and a vector holds one
// channel of LANES of them. Kernels work on up to PANEL_COLS channels of one vector at a time, which they call columns.
//
// A tensor lies as torch has it, with its channels first or last. A chain's own images are tiled: [vector][channel][LANES].
#ifndef QP_IMAGES_H
#define QP_IMAGES_H

namespace qp {

// The last three are the input of a quantized convolution. Each 64 channels of a vector are a block, which ends in their largest
// magnitude. Before that come 32 words of bf16 pairs, 16 words of int8 codes, or 64 floats.
enum class Type : int64_t { FP32, BF16, FP16, HELD, CODES, ROTATED };
constexpr int block_words(Type type) { return type == Type::HELD ? 33 : type == Type::CODES ? 17 : 65; }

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
  // In elements. Only tiled images have a vector stride. An image or a channel with a stride of zero stands for all of them.
  int64_t image_stride, channel_stride, pixel_stride, vector_stride;

  int64_t index(int64_t image, int64_t channel, int64_t pixel) const {
    const int64_t number = image * pixels + pixel;
    return channel * channel_stride + (vector_stride ? number / LANES * vector_stride + number % LANES : image * image_stride + pixel * pixel_stride);
  }

  // An image of one pixel gives that to every lane.
  QP_SHARED void read(const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    typed([&](const auto* all) QP_LAMBDA { read(all, at, channel, cols, columns); });
  }

  // This leaves the columns rounded as they are stored.
  QP_SHARED void write(const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    typed([&](auto* all) QP_LAMBDA { write(all, at, channel, cols, columns); });
  }

 private:
  // Planes are too many for the hardware's prefetcher to follow.
  static constexpr int AHEAD = 4 * LANES;

  template <class Visit>
  QP_INLINE void typed(const Visit& visit) const {
    if (type == Type::FP32) visit((float*)data);
    else if (type == Type::BF16) visit((c10::BFloat16*)data);
    else visit((c10::Half*)data);
  }

  template <class T>
  QP_INLINE void read(const T* all, const Pixels& at, int64_t channel, int cols, vfloat* columns) const {
    const int64_t step = channel_stride;
    if (vector_stride && pixels == at.of_image) {
      const T* const from = all + at.first / LANES * vector_stride + channel * step;
      _Pragma("GCC unroll 4") for (int c = 0; c < cols; ++c) columns[c] = widen(from + c * step), prefetch<1>(from, 2 * vector_stride + c * step);
    } else if (pixels == 1) {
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
        turn(square);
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
    if (vector_stride) {
      T* const to = all + at.first / LANES * vector_stride + channel * step;
      _Pragma("GCC unroll 4") for (int c = 0; c < cols; ++c) put(to + c * step, c), prefetch<1>(to, 2 * vector_stride + c * step);
    } else if (pixel_stride == 1) {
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
        turn(square);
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
      for (int i = 0; i < length; ++i) rows[lane + i] = all + image * image_stride + (pixel + i) * pixel_stride + channel;
    });
  }

  static QP_SHARED void turn(vfloat* square) {
    turned([&](int lane) QP_LAMBDA { return square[lane]; }, [&](int lane, vfloat v) QP_LAMBDA { square[lane] = v; });
  }
};

}  // namespace qp
#endif
