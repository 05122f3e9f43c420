// Weights whose rows end with a scale for each group of codes. core/formats.py has the layout.
//
// STEPPED values are int8, so many rows unpack a panel once and take the int8 tiles, and a few rows unpack in registers.
// The other kinds meet float rows only.
#ifndef QP_GROUPED_H
#define QP_GROUPED_H

namespace qp {

enum class Kind { STEPPED, AFFINE, FP8 };

template <Kind KIND, int BITS, int GROUP>
struct Grouped {
  uint8_t byte;
};

// How the GEMM reads a row of K weights of type W.
template <class W>
struct Codes {
  static constexpr bool IS_GROUPED = false;
  static constexpr int64_t stride(int64_t K) { return K; }
  static constexpr int64_t place(int64_t k) { return k; }
  static QP_INLINE vbits bytes(const W* row, int64_t, int64_t k, int part) { return load_as<vbits>(row + k + part); }
  static QP_INLINE vfloat floats(const W* row, int64_t, int64_t k, int part) { return widen(row + k + part); }
};

// LANES unsigned bytes.
QP_INLINE vint widen_bytes(const uint8_t* p) {
#if defined(QP_AVX512_VNNI)
  return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p));
#elif defined(QP_X86_256)
  return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
#else
  return __builtin_convertvector(sign_extend((const int8_t*)p), vint) & 255;
#endif
}

// The 4-bit codes of a block of 64 from `part` on, one in each byte.
QP_INLINE vbits nibbles(const uint8_t* block, int part) {
  if constexpr (LANES < 16) return load_as<vbits>(block + part % 32) >> part / 32 * 4 & 0x0f0f0f0fu;
#ifdef QP_AVX512_VNNI
  const vbits twice = (vbits)_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)block));
#else
  vbits twice;
  for (int lane = 0; lane < LANES; ++lane) twice[lane] = load_as<uint32_t>(block + lane % 8 * 4);
#endif
  return twice >> (vbits)(lane_numbers() / 8 * 4) & 0x0f0f0f0fu;
}

// Each step as two 16-bit numbers, which one load spreads over a vector.
inline constexpr auto STEP_PAIRS = [] {
  std::array<uint32_t, 256> pairs = {};
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = uint16_t(int8_t(byte)) * 0x10001u;
  return pairs;
}();

// Column k + part is asked for with k a multiple of 64, and `part` known when the loop is unrolled.
template <Kind KIND, int BITS, int GROUP>
struct Codes<Grouped<KIND, BITS, GROUP>> {
  using W = Grouped<KIND, BITS, GROUP>;
  typedef uint16_t vpairs __attribute__((vector_size(sizeof(vbits))));
  static constexpr bool IS_GROUPED = true, IS_HALVED = GROUP == 32;
  static constexpr int64_t place(int64_t k) { return uint64_t(k) / (8 / BITS); }
  static constexpr int64_t group(int64_t k, int part) { return uint64_t(k) / GROUP + part / GROUP; }
  static constexpr int64_t stride(int64_t K) { return ceil_div(place(K) + ceil_div(K, GROUP) * (KIND == Kind::STEPPED ? 1 : 5), 16) * 16; }

  static QP_INLINE vbits steps(const W* row, int64_t K, int64_t k, int part) { return vbits{} + STEP_PAIRS[row[place(K) + group(k, part)].byte]; }

  // Each byte's value plus 128 lies in [0, 255], so two can share a 16-bit multiply.
  static QP_INLINE vbits bytes(const W* row, int64_t K, int64_t k, int part) {
    vbits own = steps(row, K, k, part);
    if constexpr (4 * LANES > GROUP) own = lane_numbers() < 8 ? own : steps(row, K, k, 32);
    return (vbits)(((vpairs)nibbles(&row[place(k)].byte, part) - 0x0808) * (vpairs)own + 0x8080) ^ 0x80808080u;
  }

  static QP_INLINE vfloat floats(const W* row, int64_t K, int64_t k, int part) {
    const uint8_t *const block = &row[place(k)].byte, *const side = &row[place(K)].byte;
    const int64_t g = group(k, part);
    if constexpr (KIND == Kind::FP8) return widen(block + part) * (WIDENED_UNIT<E4M3> * load_as<float>(side + 4 * g));
    const vint codes = BITS == 8 ? widen_bytes(block + part) : widen_bytes(block + part % 32) >> part / 32 * 4 & 15;
    if constexpr (KIND == Kind::STEPPED) return __builtin_convertvector(codes - 8, vfloat) * float(int8_t(side[g]));
    return __builtin_convertvector(codes - side[4 * ceil_div(K, GROUP) + g], vfloat) * load_as<float>(side + 4 * g);
  }

#ifdef QP_PAIRS_SATURATE
  // Adds a block of 64 to each sum. A 4-bit code cannot saturate, and the step takes the place of AVX2's multiply by one.
  template <int C>
  static QP_INLINE void add_block(vbits (&sums)[C], const int8_t* x, const W* const (&rows)[C], int64_t K, int64_t k) {
    const auto pairs = [x](vbits codes, int part) { return (vpairs)_mm256_maddubs_epi16((__m256i)codes, load_as<__m256i>(x + part)); };
    const vpairs offsets[2] = {pairs(vbits{} + 0x08080808u, 0), pairs(vbits{} + 0x08080808u, 32)};
    QP_UNROLL for (int c = 0; c < C; ++c) {
      const auto add = [&](vpairs products, int part) { sums[c] += (vbits)_mm256_madd_epi16((__m256i)products, (__m256i)steps(rows[c], K, k, part)); };
      const vpairs low = pairs(nibbles(&rows[c][place(k)].byte, 0), 0), high = pairs(nibbles(&rows[c][place(k)].byte, 32), 32);
      if constexpr (IS_HALVED) add(low - offsets[0], 0), add(high - offsets[1], 32);
      else add(low + high - (offsets[0] + offsets[1]), 0);
    }
  }
#endif
};

}  // namespace qp
#endif
