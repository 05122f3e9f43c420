// How a kernel gives the next GEMM's codes itself. Its results are columns, with LANES rows along the lanes, and so are the
// codes. In that layout the rotation needs no shuffle, and a row's largest magnitude no work across lanes.
// Rotated values are held as bf16 until their row is whole, and then one pass rounds them. `numerics.held_codes` is the definition.
#ifndef QP_HELD_H
#define QP_HELD_H

namespace qp {

// Where the codes go, and the settings of the layer that reads them. Their rows are a multiple of 64 long.
struct NextLayer {
  int8_t* codes;
  float* scales;
  const float *pre_scale, *fixed_scale;  // Each may be null.
};

QP_INLINE void butterfly(vfloat& a, vfloat& b, vfloat& c, vfloat& d) {
  const vfloat low_sum = a + b, low_difference = a - b, high_sum = c + d, high_difference = c - d;
  a = low_sum + high_difference, b = low_sum - high_difference, c = high_sum + low_difference, d = high_sum - low_difference;
}

// 64 columns of one vector of rows.
struct Held {
  vbits pairs[32];  // Columns j and j + 32. Until the second half comes, they hold the first half in fp32.
  vint amax;

  // Takes the half that starts at column n of the row. columns(c) gives a batch of its columns.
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

  // The codes, as 16 words. The addition leaves code + 128 in the low byte, under bits that are the same for every code.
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

  // Only lanes first:last. Another thread may be writing the others.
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

// What Row::scale gives, for LANES rows at once.
QP_INLINE vfloat scales_for(vint amax, int max_code, const float* fixed) {
  const vfloat own = (vfloat)amax * float(1.0 / max_code), least = splat(0x1p-126f);
  return amax >= 0x7f800000 ? splat(NAN) : fixed ? splat(*fixed) : own > least ? own : least;
}

// Rounds `held`, which is [vectors][width / 64].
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

// The same codes from row-major floats, for the kernels that have no rows along their lanes.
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
