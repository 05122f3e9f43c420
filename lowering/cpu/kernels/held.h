// Lets a GEMM or attention epilogue quantize its result for the next GEMM. A result vector is one column of LANES rows, which matches the
// interleaved layout of int8 codes. In that layout the Hadamard rotation needs no shuffle, and a row's max(|v|) no reduction across lanes.
// A row's scale is known only once the whole row is done. Until then the rotated values are "held" in a bf16 buffer, and a second pass
// rounds them to int8. `numerics.held_codes` is the reference.
#ifndef QP_HELD_H
#define QP_HELD_H

namespace qp {

// The output buffers for the next layer's codes and row scales, and that layer's settings. Its K is a multiple of 64.
struct NextLayer {
  int8_t* codes;
  float* scales;
  const float *pre_scale, *fixed_scale;  // Each may be null.
};

QP_INLINE void butterfly(vfloat& a, vfloat& b, vfloat& c, vfloat& d) {
  const vfloat low_sum = a + b, low_difference = a - b, high_sum = c + d, high_difference = c - d;
  a = low_sum + high_difference, b = low_sum - high_difference, c = high_sum + low_difference, d = high_sum - low_difference;
}

// The held values of LANES rows x 64 columns, which is one block of the rotation. `amax` is each row's max(|v|) in the block.
struct Held {
  vbits pairs[32];  // pairs[j] is columns j and j + 32 in bf16. Between the two calls of `put`, it is column j in fp32.
  vint amax;

  // Stores columns n:n + 32 of the rows. Call it for the block's first half, then its second. columns(c) returns BATCH columns from n + c on.
  template <bool ROTATE, class Columns>
  QP_INLINE void put(int64_t n, const float* pre_scale, const Columns& columns) {
    vbits second[32];
    vbits* const half = n % 64 ? second : pairs;
    QP_LOOP for (int c = 0; c < 32; c += BATCH) {
      Batch<vfloat> batch = columns(c);
      vfloat* const v = batch.of;
      if (pre_scale) QP_UNROLL for (int i = 0; i < BATCH; ++i) v[i] *= pre_scale[n + c + i];
      QP_UNROLL for (int i = 0; ROTATE && i < BATCH; i += 4) butterfly(v[i] *= 0.125f, v[i + 1] *= 0.125f, v[i + 2] *= 0.125f, v[i + 3] *= 0.125f);
      QP_UNROLL for (int i = 0; i < BATCH; ++i) half[c + i] = (vbits)v[i];
    }
    if (n % 64) complete<ROTATE>(second);
  }

  // Writes the int8 codes as [16][LANES][4]. Adding 1.5 * 2^23 + 128 leaves code + 128 in the low byte. The upper bits are constant,
  // and `bytes` subtracts their sum after four codes have been shifted and added into one word.
  template <bool CLIPS>
  QP_INLINE void round(vfloat inverse, int8_t* out) const {
    const auto code = [inverse](vfloat v) QP_LAMBDA { return (vbits)((CLIPS ? clamped(v * inverse, 127) : v * inverse) + (0x1.8p23f + 128)); };
    const auto bytes = [](vbits sum) QP_LAMBDA { return (sum - 0x8b400000u) ^ (128 - ROW_OFFSET) * 0x01010101u; };
    QP_LOOP for (int word = 0; word < 8; ++word) {
      vbits low = {}, high = {};
      QP_UNROLL for (int i = 0; i < 4; ++i) low += code(low_of(pairs[4 * word + i])) << 8 * i, high += code(high_of(pairs[4 * word + i])) << 8 * i;
      store(out + word * sizeof(vbits), bytes(low)), store(out + (8 + word) * sizeof(vbits), bytes(high));
    }
  }

  // Copies only lanes first:last, because another thread may be writing the other lanes.
  void copy_lanes(const Held& from, int first, int last) {
    for (size_t at = 4 * first; at < sizeof(Held); at += sizeof(vbits)) std::memcpy((char*)this + at, (const char*)&from + at, 4 * (last - first));
  }

 private:
  template <bool ROTATE>
  QP_SHARED void complete(const vbits* second) {
    vint amaxes[2] = {};
    QP_LOOP for (int c = 0; c < 4; ++c) {
      vfloat v[16];
      QP_UNROLL for (int i = 0; i < 8; ++i) v[i] = (vfloat)pairs[c + 4 * i], v[8 + i] = (vfloat)second[c + 4 * i];
      QP_UNROLL for (int i = 0; ROTATE && i < 16; i += 4) butterfly(v[i], v[i + 1], v[i + 2], v[i + 3]);
      QP_UNROLL for (int i = 0; ROTATE && i < 4; ++i) butterfly(v[i], v[i + 4], v[i + 8], v[i + 12]);
      QP_UNROLL for (int i = 0; i < 8; ++i) {
        amaxes[0] = larger_magnitude(amaxes[0], v[i]), amaxes[1] = larger_magnitude(amaxes[1], v[8 + i]);
        pairs[c + 4 * i] = pack_bf16(v[i], v[8 + i]);
      }
    }
    amax = larger_magnitude(amaxes[0], (vfloat)amaxes[1]);
  }
};

// Row::scale (quantize.h) for LANES rows at once.
QP_INLINE vfloat scales_for(vint amax, int max_code, const float* fixed) {
  const vfloat own = (vfloat)amax * float(1.0 / max_code), least = splat(0x1p-126f);
  return amax >= 0x7f800000 ? splat(NAN) : fixed ? splat(*fixed) : own > least ? own : least;
}

// Computes each row's scale, and rounds held[rows / LANES][width / 64] to interleaved int8 codes.
template <bool CLIPS>
inline QP_SHARED void round_held(const Held* held, int64_t rows, int64_t width, int threads, const NextLayer next) {
  run_tasks(ceil_div(rows, LANES), team_for(double(rows) * width * PREPARE_COST / 4, threads), [&](Tasks& tasks) {
    for (int64_t vector; tasks.take(vector);) {
      const Held *const first = held + vector * (width / 64), *const last = first + width / 64;
      vint amax = {};
      for (const Held* own = first; own < last; ++own) amax = larger_magnitude(amax, (vfloat)own->amax);
      const vfloat scale = scales_for(held_magnitude(amax), 127, CLIPS ? next.fixed_scale : nullptr), inverse = 1 / scale;
      std::memcpy(next.scales + vector * LANES, &scale, std::min<int64_t>(LANES, rows - vector * LANES) * sizeof(float));
      int8_t* out = next.codes + vector * LANES * width;
      for (const Held* own = first; own < last; ++own, out += 64 * LANES) own->round<CLIPS>(inverse, out);
    }
  });
}

inline void round_held(const Held* held, int64_t rows, int64_t width, int threads, const NextLayer& next) {
  if (next.fixed_scale) round_held<true>(held, rows, width, threads, next);
  else round_held<false>(held, rows, width, threads, next);
}

// Gives the same codes as round_held from row-major values[rows][width]. The kernels for small M use this.
template <bool ROTATE>
inline QP_SHARED void quantize_as_held(const float* values, int64_t rows, int64_t width, int threads, const NextLayer next) {
  const Size<DYNAMIC> K = {width};
  quantize_rows(rows, threads, next.fixed_scale, next.codes, next.scales, [&](int64_t m, Row<DYNAMIC>& row) {
    row.set<ROTATE>(values_of(values + m * width, K).times_if_given(next.pre_scale), [](int64_t) {});
    row.hold();
  }, K);
}

}  // namespace qp
#endif
