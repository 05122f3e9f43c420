// The quantize kernel. Each row is widened to fp32 in a scratch buffer, zero-padded to a multiple
// of 64, and taken through its steps while it is in L1. Rotation and rounding do the same fp32
// operations in the same order as quantpass/numerics.py, so the codes are equal to its codes.
#ifndef QP_QUANTIZE_H
#define QP_QUANTIZE_H

namespace qp {

template <int64_t K>
struct Row {
  static constexpr int64_t PADDED = ceil_div(K, 64) * 64;
  float* values;

  // Calls visit(k, count) for each vector. Only in the padding is count below LANES.
  template <class Visit>
  static QP_INLINE void each(const Visit& visit) {
    for (int64_t k = 0; k < K / LANES * LANES; k += LANES) visit(k, LANES);
    for (int64_t k = K / LANES * LANES; k < PADDED; k += LANES) visit(k, K - k);
  }

  QP_INLINE vfloat at(int64_t k) const { return widen(values + k); }

  template <class T>
  void read(const T* x) { each([&](int64_t k, int64_t count) { store(values + k, widen(x + k, count)); }); }

  template <class T>
  void multiply(const T* factor, float offset = 0) {
    each([&](int64_t k, int64_t count) { store(values + k, at(k) * (widen(factor + k, count) + offset)); });
  }

  template <class T>
  void add(const T* term) { each([&](int64_t k, int64_t count) { store(values + k, at(k) + widen(term + k, count)); }); }

  template <class Term>
  static QP_INLINE float total(const Term& term) {
    vfloat sums[4] = {};
    for (int64_t k = 0; k < PADDED; k += 4 * LANES)
      QP_UNROLL for (int i = 0; i < 4; ++i) sums[i] += term(k + i * LANES);
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  float dot(const float* other) const { return total([&](int64_t k) { return at(k) * widen(other + k, K - k); }); }

  void subtract_mean() {
    const float mean = total([&](int64_t k) { return at(k); }) / K;
    each([&](int64_t k, int64_t) { store(values + k, at(k) - mean); });
    std::fill(values + K, values + PADDED, 0.f);
  }

  void divide_by_rms(float eps) {
    const float inverse = 1 / std::sqrt(total([&](int64_t k) { return at(k) * at(k); }) / K + eps);
    each([&](int64_t k, int64_t) { store(values + k, at(k) * inverse); });
    std::fill(values + K, values + PADDED, 0.f);
  }

  // Rounds to T, as the norm's own output would be, and copies that to `out` unless it is null.
  template <class T>
  void round_to(T* out) {
    each([&](int64_t k, int64_t count) {
      T rounded[LANES];
      narrow(rounded, at(k));
      store(values + k, widen(rounded));
      if (out && count > 0) std::memcpy((void*)(out + k), rounded, count * sizeof(T));
    });
  }

  // This is the longest step and reads no memory, so upcoming(k) prefetches the next row during it.
  template <class Upcoming>
  void rotate(const Upcoming& upcoming) {
    for (int64_t k = 0; k < PADDED; k += 64) {
      upcoming(k);
      vfloat block[64 / LANES];
      QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) block[i] = at(k + i * LANES) * 0.125f;
      butterfly<1>(block), butterfly<4>(block), butterfly<16>(block);
      QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) store(values + k + i * LANES, block[i]);
    }
  }

  // Magnitudes are compared as integers, which ranks NaN and infinity above every finite value.
  float scale(int top_code) const {
    vint top = {};
    each([&](int64_t k, int64_t) {
      const vint magnitude = (vint)at(k) & 0x7fffffff;
      top = top > magnitude ? top : magnitude;
    });
    const int32_t bits = lane_max(top);
    return bits >= 0x7f800000 ? NAN : std::max(load_as<float>(&bits) * float(1.0 / top_code), 0x1p-126f);
  }

  // Zero, or NaN when the row is not finite.
  float fault() const { return total([&](int64_t k) { return at(k) * 0.f; }); }

  // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits.
  void round(float scale, int8_t* codes) const {
    const float inverse = 1 / scale;
    const vfloat limit = vfloat{} + 127.f;
    each([&](int64_t k, int64_t) {
      vfloat v = at(k) * inverse;
      v = v > -limit ? v : -limit;
      v = v < limit ? v : limit;
      store_low_bytes(codes + k, (vbits)(v + 0x1.8p23f));
    });
  }

  // A normal value rounds on its bits. A subnormal one rounds in an addition whose last place is 2^-9.
  void round(float scale, E4M3* codes) const {
    const float inverse = 1 / scale;
    each([&](int64_t k, int64_t) {
      const vbits bits = (vbits)(at(k) * inverse);
      vfloat size = (vfloat)(bits & 0x7fffffffu);
      size = size < 448.f ? size : vfloat{} + 448.f;
      const vbits normal = ((vbits)size + 0x7ffffu + ((vbits)size >> 20 & 1) - (120u << 23)) >> 20;
      store_low_bytes((int8_t*)codes + k, (size < 0x1p-6f ? (vbits)(size + 0x1p14f) : normal) | (bits >> 24 & 0x80));
    });
  }

 private:
  template <int D>
  static QP_INLINE vfloat partner(const vfloat* block, int i) {
    if constexpr (D < LANES) return exchange<D>(block[i]);
    else return block[i ^ (D / LANES)];
  }

  template <int D>
  static QP_INLINE void butterfly(vfloat* block) {
    vfloat sums[64 / LANES], differences[64 / LANES];
    QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) {
      sums[i] = block[i] + partner<D>(block, i);
      differences[i] = block[i] - partner<D>(block, i);
    }
    QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) block[i] = sums[i] + partner<2 * D>(differences, i);
  }
};

// A float takes about as long to prepare as this many int8 multiply-adds.
constexpr int PREPARE_COST = 16;

// For weight-only layers: prepare(m, row) works directly in the output.
template <int64_t K, class Prepare>
inline void prepare_rows(int64_t M, int threads, float* out, const Prepare& prepare) {
  parallel_runs(M, double(M) * K * PREPARE_COST, threads, [&](int64_t first, int64_t last) {
    for (int64_t m = first; m < last; ++m) prepare(m, Row<K>{out + m * Row<K>::PADDED});
  });
}

// Turns LANES rows of codes into one tile of the layout in prelude.h.
inline void interleave(const int8_t* rows, int64_t depth, int8_t* tile) {
  for (int64_t k = 0; k < depth; k += 4 * LANES) {
    vbits block[LANES];
    QP_UNROLL for (int i = 0; i < LANES; ++i) block[i] = load_as<vbits>(rows + i * depth + k) ^ ROW_OFFSET * 0x01010101u;
    transpose(block);
    QP_UNROLL for (int i = 0; i < LANES; ++i) store(tile + (k + 4 * i) * LANES, block[i]);
  }
}

// `fixed_scale`, unless null, replaces each row's own. `codes` has room for a whole last tile, or
// is null when only the scales are wanted.
template <int64_t K, class Code, class Prepare>
inline void quantize_rows(int64_t M, int threads, const float* fixed_scale, Code* codes, float* scales,
                          const Prepare& prepare) {
  constexpr int64_t DEPTH = Row<K>::PADDED;
  constexpr bool IS_INT8 = std::is_same_v<Code, int8_t>;
  const bool tiled = IS_INT8 && codes && M > FEW_ROWS;
  parallel_runs(ceil_div(M, LANES), double(M) * K * PREPARE_COST, threads, [&](int64_t first, int64_t last) {
    const std::unique_ptr<vfloat[]> scratch(new vfloat[(DEPTH + LANES * DEPTH / 4) / LANES]);
    Row<K> row{(float*)scratch.get()};
    for (int64_t m0 = first * LANES; m0 < last * LANES; m0 += LANES) {
      Code* const staged = tiled ? (Code*)(row.values + DEPTH) : codes ? codes + m0 * DEPTH : nullptr;
      const int64_t count = std::min<int64_t>(LANES, M - m0);
      for (int64_t i = 0; i < count; ++i) {
        prepare(m0 + i, row);
        scales[m0 + i] = fixed_scale ? *fixed_scale + row.fault() : row.scale(IS_INT8 ? 127 : 448);
        if (codes) row.round(scales[m0 + i], staged + i * DEPTH);
      }
      if (!tiled) continue;
      std::memset(staged + count * DEPTH, 0, (LANES - count) * DEPTH);
      interleave((const int8_t*)staged, DEPTH, (int8_t*)codes + m0 * DEPTH);
    }
  });
}

}  // namespace qp
#endif
