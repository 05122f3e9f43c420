// The quantize kernel, from [M][K] floats to codes and a scale for each row. The steps are composed lazily, so that one pass takes each
// block of 64 values through the norm and the Hadamard rotation into a scratch row in L1. A second pass rounds the scratch row to codes.
// Rotation and rounding do the same fp32 operations in the same order as core/numerics.py, so the codes match it bit for bit.
#ifndef QP_QUANTIZE_H
#define QP_QUANTIZE_H

namespace qp {

// A lazily evaluated row of K values. at(k, count) computes the vector at column k, whose first min(count, LANES) lanes are valid.
template <int64_t D, class At>
struct Values {
  At at;
  Size<D> K;

  // Calls visit(k, block) for each 64 values, padded with zeros.
  template <class Visit>
  QP_INLINE void each(const Visit& visit) const {
    vfloat block[64 / LANES];
    QP_LOOP for (int64_t k = 0; k < K / 64 * 64; k += 64) {
      QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) block[i] = at(k + i * LANES, LANES);
      visit(k, block);
    }
    if constexpr (D % 64 != 0) if (K % 64 != 0) {
      QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) {
        const int count = K % 64 - i * LANES;
        block[i] = count <= 0 ? vfloat{} : lane_numbers() < count ? at(K - count, count) : vfloat{};
      }
      visit(K / 64 * 64, block);
    }
  }

  template <class Step>
  QP_INLINE auto then(Step step) const {
    const auto next = [at = at, step](int64_t k, int count) QP_LAMBDA { return step(at(k, count), k, count); };
    return Values<D, decltype(next)>{next, K};
  }

  QP_INLINE float total() const {
    vfloat sums[4] = {};
    each([&](int64_t, const vfloat* block) QP_LAMBDA { QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) sums[i % 4] += block[i]; });
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  template <bool PLUS_ONE = false, class T>
  QP_INLINE auto times(const T* factor) const {
    return then([=](vfloat v, int64_t k, int count) QP_LAMBDA {
      return v * (PLUS_ONE ? widen(factor + k, count) + 1 : widen(factor + k, count));
    });
  }

  QP_INLINE auto times_if_given(const float* factor) const {
    return then([=](vfloat v, int64_t k, int count) QP_LAMBDA { return factor ? v * widen(factor + k, count) : v; });
  }

  template <class T>
  QP_INLINE auto plus(const T* term) const {
    return then([=](vfloat v, int64_t k, int count) QP_LAMBDA { return v + widen(term + k, count); });
  }

  QP_INLINE auto centred() const { return then([mean = total() / K](vfloat v, int64_t, int) QP_LAMBDA { return v - mean; }); }

  QP_INLINE auto over_rms(float eps) const {
    const float squares = then([](vfloat v, int64_t, int) QP_LAMBDA { return v * v; }).total();
    return then([inverse = 1 / std::sqrt(squares / K + eps)](vfloat v, int64_t, int) QP_LAMBDA { return v * inverse; });
  }

  // Rounds to T, as an unfused norm's output would be. Also stores the rounded values to `out`, unless `out` is null.
  template <class T>
  QP_INLINE auto rounded_to(T* out) const {
    return then([=](vfloat v, int64_t k, int count) QP_LAMBDA {
      T rounded[LANES];
      narrow(rounded, v);
      if (out) std::memcpy((void*)(out + k), rounded, std::min(count, LANES) * sizeof(T));
      return widen(rounded);
    });
  }
};

template <int64_t D, class T>
QP_INLINE auto values_of(const T* x, Size<D> K = {}) {
  const auto at = [x](int64_t k, int count) QP_LAMBDA { return widen(x + k, count); };
  return Values<D, decltype(at)>{at, K};
}

constexpr int64_t padded(int64_t k) { return ceil_div(k, 64) * 64; }

// Rounds a max(|v|) to bf16 as pack_bf16 rounds the values themselves. Infinity and NaN are kept.
QP_INLINE vint held_magnitude(vint amax) { return amax >= 0x7f800000 ? amax : (vint)pack_bf16(vfloat{}, (vfloat)amax); }

// One row of activations in an fp32 scratch buffer of padded(K) values, ready to be rounded to codes.
template <int64_t D>
struct Row {
  float* values;
  Size<D> K;
  vint amax = {};  // the largest magnitude in each lane

  // Evaluates `source` into the row, rotated if ROTATE. prefetch_next(k) runs for each 64 values, to hide the next row's loads behind the work.
  template <bool ROTATE, class At, class Prefetch>
  QP_INLINE void set(const Values<D, At>& source, const Prefetch& prefetch_next) {
    vint highest = {};
    source.each([&, values = values](int64_t k, vfloat* block) QP_LAMBDA {
      prefetch_next(k);
      if constexpr (ROTATE) {
        QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) block[i] *= 0.125f;
        butterfly<1>(block), butterfly<4>(block), butterfly<16>(block);
      }
      QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) {
        store(values + k + i * LANES, block[i]);
        highest = larger_magnitude(highest, block[i]);
      }
    });
    amax = highest;
  }

  // Rounds the values to bf16, so that the codes equal those that held.h gives for large M.
  void hold() {
    for (int64_t k = 0; k < padded(K); k += LANES) store(values + k, high_of(pack_bf16(vfloat{}, widen(values + k))));
    amax = held_magnitude(amax);
  }

  // The row's scale: *fixed if given, or else max(|v|) / max_code. NaN if the row is not finite.
  QP_INLINE float scale(int max_code, const float* fixed) const {
    const int32_t bits = lane_max(amax);
    return bits >= 0x7f800000 ? NAN : fixed ? *fixed : std::max(load_as<float>(&bits) * float(1.0 / max_code), 0x1p-126f);
  }

  // Rounds to int8. Adding 1.5 * 2^23 rounds to the nearest integer, ties to even, and leaves the integer in the low bits.
  // `clips` is needed only with a fixed scale: a scale that comes from the row's own maximum cannot overflow.
  QP_INLINE void round(float scale, bool clips, int8_t* codes) const {
    const float inverse = 1 / scale, *const values = this->values;
    const vfloat limit = splat(127);
    const int64_t depth = padded(K);
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k += LANES) {
      vfloat v = widen(values + k) * inverse;
      if (clips) v = v > -limit ? v : -limit, v = v < limit ? v : limit;
      store_low_bytes(codes + k, (vbits)(v + 0x1.8p23f));
    }
  }

  // Rounds to e4m3, ties to even. Normal results round by integer arithmetic on the bits, and subnormal ones by adding 2^14, whose ulp is 2^-9.
  QP_INLINE void round(float scale, bool, E4M3* codes) const {
    const float inverse = 1 / scale;
    for (int64_t k = 0; k < padded(K); k += LANES) {
      const vbits bits = (vbits)(widen(values + k) * inverse);
      vfloat size = (vfloat)(bits & 0x7fffffffu);
      size = size < 448.f ? size : vfloat{} + 448.f;
      const vbits normal = ((vbits)size + 0x7ffffu + ((vbits)size >> 20 & 1) - (120u << 23)) >> 20;
      store_low_bytes((int8_t*)codes + k, (size < 0x1p-6f ? (vbits)(size + 0x1p14f) : normal) | (bits >> 24 & 0x80));
    }
  }

 private:
  template <int GAP>
  static QP_INLINE vfloat partner(const vfloat* block, int i) {
    if constexpr (GAP < LANES) return exchange<GAP>(block[i]);
    else return block[i ^ (GAP / LANES)];
  }

  template <int GAP>
  static QP_INLINE void butterfly(vfloat* block) {
    vfloat sums[64 / LANES], differences[64 / LANES];
    QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) {
      sums[i] = block[i] + partner<GAP>(block, i);
      differences[i] = block[i] - partner<GAP>(block, i);
    }
    QP_UNROLL for (int i = 0; i < 64 / LANES; ++i) block[i] = sums[i] + partner<2 * GAP>(differences, i);
  }
};

// Normalizing, rotating and rounding one value takes about as long as this many int8 multiply-adds.
constexpr int PREPARE_COST = 16;

template <class Visit>
inline void each_row(int64_t M, int64_t K, int threads, const Visit& visit) {
  run_tasks(ceil_div(M, LANES), team_for(double(M) * K * PREPARE_COST, threads), [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);)
      for (int64_t m = task * LANES; m < std::min(M, (task + 1) * LANES); ++m) visit(m);
  });
}

// For weight-only layers: writes float rows to out[M][padded(K)]. prepare(m, row) fills row m, directly in `out` if X is fp32.
template <int64_t D, class X, class Prepare>
inline void prepare_rows(int64_t M, int threads, X* out, const Prepare& prepare, Size<D> K = {}) {
  constexpr bool IS_FP32 = std::is_same_v<X, float>;
  run_tasks(ceil_div(M, LANES), team_for(double(M) * K * PREPARE_COST, threads), [&](Tasks& tasks) {
    const auto scratch = on_heap<vfloat>(IS_FP32 ? 0 : padded(K) / LANES);
    for (int64_t task; tasks.take(task);)
      for (int64_t m = task * LANES; m < std::min(M, (task + 1) * LANES); ++m) {
        X* const own = out + m * padded(K);
        Row<D> row{IS_FP32 ? (float*)own : (float*)scratch.get(), K};
        prepare(m, row);
        for (int64_t k = 0; !IS_FP32 && k < padded(K); k += LANES) narrow(own + k, widen(row.values + k));
      }
  });
}

// Quantizes M rows into the layouts of prelude.h. prepare(m, row) fills row m. `fixed` is null, or points at a static scale for all rows.
// Interleaved `codes` need space for M rounded up to a multiple of LANES. If `codes` is null, only the scales are written.
template <int64_t D, class Code, class Prepare>
inline void quantize_rows(int64_t M, int threads, const float* fixed, Code* codes, float* scales,
                          const Prepare& prepare, Size<D> K = {}) {
  constexpr bool IS_INT8 = std::is_same_v<Code, int8_t>;
  const bool tiled = IS_INT8 && codes && M > FEW_ROWS;
  run_tasks(ceil_div(M, LANES), team_for(double(M) * K * PREPARE_COST, threads), [&](Tasks& tasks) {
    const int64_t depth = padded(K);
    const auto scratch = on_heap<vfloat>((depth + LANES * depth / 4) / LANES);
    Row<D> row{(float*)scratch.get(), K};
    for (int64_t task; tasks.take(task);) {
      const int64_t m0 = task * LANES;
      Code* const staged = tiled ? (Code*)(row.values + depth) : codes ? codes + m0 * depth : nullptr;
      const int64_t count = std::min<int64_t>(LANES, M - m0);
      for (int64_t i = 0; i < count; ++i) {
        prepare(m0 + i, row);
        scales[m0 + i] = row.scale(IS_INT8 ? 127 : 448, fixed);
        if (codes) row.round(scales[m0 + i], fixed != nullptr, staged + i * depth);
      }
      if (!tiled) continue;
      std::memset(staged + count * depth, 0, (LANES - count) * depth);
      interleave([&](int lane) { return (const int8_t*)staged + lane * depth; }, depth, (int8_t*)codes + m0 * depth);
    }
  });
}

}  // namespace qp
#endif
