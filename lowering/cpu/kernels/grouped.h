// Codes<W> decodes a weight row of any format. A grouped row is its codes, then a scale for each group, then any zero points (core/formats.py).
//
// Each reader returns one vector from column k + part on. k is a multiple of 64, and `part` < 64 is usually a constant after unrolling.
//   floats   LANES values as fp32, divided by WIDENED_UNIT
//   pairs    2 * LANES of the same values as bf16
//   bytes    4 * LANES values as int8. For imported formats (HAS_OWN_SCALES), they are code - zero point, without the group's scale.
#ifndef QP_GROUPED_H
#define QP_GROUPED_H

namespace qp {

enum class Levels { CENTRED, ZEROED, E4M3, E2M1, NF4, FP4 };
enum class Scale { INT8, FP32, E8M0, E4M3 };

template <Levels LEVELS, Scale SCALE, int BITS, int GROUP>
struct Grouped {
  uint8_t byte;
};

template <class W>
struct Codes {
  static constexpr bool IS_GROUPED = false, HAS_OWN_SCALES = false;
  static constexpr int64_t stride(int64_t K) { return K; }
  static constexpr int64_t byte_offset(int64_t k) { return k; }
  static QP_INLINE vbits bytes(const W* row, int64_t, int64_t k, int part) { return load_as<vbits>(row + k + part); }
  static QP_INLINE vfloat floats(const W* row, int64_t, int64_t k, int part) { return widen(row + k + part); }
#ifdef QP_BF16
  static QP_INLINE vbits pairs(const W* row, int64_t, int64_t k, int part) { return to_bf16(widen(row + k + part), widen(row + k + part + LANES)); }
#endif
};

// The value of each 4-bit code, before the zero point and the scale.
template <Levels> alignas(64) inline constexpr float TABLE[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
template <> alignas(64) inline constexpr float TABLE<Levels::CENTRED>[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
template <> alignas(64) inline constexpr float TABLE<Levels::E2M1>[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
template <> alignas(64) inline constexpr float TABLE<Levels::FP4>[16] = {
    0, 1.f / 192, 2.f / 3, 1, 1.f / 3, 0.5, 1.f / 6, 0.25, -0.f, -1.f / 192, -2.f / 3, -1, -1.f / 3, -0.5, -1.f / 6, -0.25};
template <> alignas(64) inline constexpr float TABLE<Levels::NF4>[16] = {
    -1, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f, -0.0910500363f, 0,
    0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f, 0.440709829f, 0.562617004f, 0.722956836f, 1};

// Decodes a byte as a scale of this kind, or without IS_SIGNED as a zero point. With a table, decoding and broadcasting take one load.
template <Scale SCALE, bool IS_SIGNED = true>
inline constexpr auto BYTE_VALUES = [] {
  std::array<float, 256> values = {};
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = SCALE == Scale::E8M0 ? std::min(byte, 254) - 127 : std::max(byte >> 3 & 15, 1) - 10;
    float value = SCALE == Scale::E8M0 ? byte != 0 : (byte & 128 ? -1 : 1) * ((byte & 7) + (byte & 120 ? 8 : 0));
    for (int i = 0; i != exponent; i += exponent < 0 ? -1 : 1) value *= exponent < 0 ? 0.5f : 2;
    values[byte] = SCALE != Scale::INT8 ? value : IS_SIGNED ? int8_t(byte) : byte;
  }
  return values;
}();

// Zero-extends LANES bytes to int32.
QP_INLINE vint widen_bytes(const uint8_t* p) {
#if defined(QP_AVX512_VNNI)
  return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p));
#elif defined(QP_X86_256)
  return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
#else
  return __builtin_convertvector(sign_extend((const int8_t*)p), vint) & 255;
#endif
}

// Unpacks 4 * LANES codes from `part` on, one to a byte. In a block of 64, byte i has code i in its low nibble and code i + 32 in its high one.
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

// A "step" is the int8 group scale of our own 4-bit format. This table repeats it in both int16 halves of a word, ready for a broadcast load.
inline constexpr auto STEP_PAIRS = [] {
  std::array<uint32_t, 256> pairs = {};
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = uint16_t(int8_t(byte)) * 0x10001u;
  return pairs;
}();

// TABLE<LEVELS>[codes & 15] in each lane.
template <Levels LEVELS>
QP_INLINE vfloat table_lookup(vint codes) {
  const float* const table = TABLE<LEVELS>;
#if defined(QP_X86_256)
  // Where bit 3 of a code is just the sign, one permute of the first 8 entries does. Shifting the code up by 28 puts that bit in the
  // float's sign, and the other three in its exponent, where the same bits in the permuted entry cancel them.
  if constexpr (LEVELS == Levels::E2M1 || LEVELS == Levels::FP4) {
    const vbits entries = load_as<vbits>(table) ^ (vbits)lane_numbers() << 28;
    return (vfloat)((vbits)_mm256_permutevar8x32_ps((__m256)entries, (__m256i)codes) ^ (vbits)codes << 28);
  }
  const auto half = [&](int first) QP_LAMBDA { return _mm256_permutevar8x32_ps(_mm256_load_ps(table + first), (__m256i)codes); };
  return _mm256_blendv_ps(half(0), half(8), (__m256)((vbits)codes << 28));
#else
  vfloat entries;
  QP_UNROLL for (int lane = 0; lane < LANES; ++lane) entries[lane] = table[codes[lane] & 15];
  return entries;
#endif
}

template <Levels LEVELS, Scale SCALE, int BITS, int OWN_GROUP>
struct Codes<Grouped<LEVELS, SCALE, BITS, OWN_GROUP>> {
  using W = Grouped<LEVELS, SCALE, BITS, OWN_GROUP>;
  typedef uint16_t vpairs __attribute__((vector_size(sizeof(vbits))));
  static constexpr int GROUP = OWN_GROUP, SIDE_BYTES = (SCALE == Scale::FP32 ? 4 : 1) + (LEVELS == Levels::ZEROED || LEVELS == Levels::E4M3);
  static constexpr bool IS_GROUPED = true, IS_HALVED = GROUP == 32, HAS_OWN_SCALES = SCALE != Scale::INT8;
  static constexpr int64_t byte_offset(int64_t k) { return uint64_t(k) / (8 / BITS); }
  static constexpr int64_t group(int64_t k, int part) { return uint64_t(k) / GROUP + part / GROUP; }
  static constexpr int64_t stride(int64_t K) { return ceil_div(byte_offset(K) + ceil_div(K, GROUP) * SIDE_BYTES, 16) * 16; }

  static QP_INLINE const uint8_t* zeros(const W* row, int64_t K) { return &row[byte_offset(K) + 4 * ceil_div(K, GROUP)].byte; }

  static QP_INLINE float scale(const W* row, int64_t K, int64_t g) {
    if constexpr (SCALE == Scale::FP32) return load_as<float>(row + byte_offset(K) + 4 * g);
    else return BYTE_VALUES<SCALE>[row[byte_offset(K) + g].byte];
  }

  static QP_INLINE float zero(const W* row, int64_t K, int64_t g) { return LEVELS == Levels::ZEROED ? BYTE_VALUES<Scale::INT8, false>[zeros(row, K)[g]] : 0; }

  static QP_INLINE vbits steps(const W* row, int64_t K, int64_t k, int part) {
    return vbits{} + STEP_PAIRS[row[byte_offset(K) + group(k, part)].byte];
  }

  // Computes (code - 8) * step, or code - zero point. With 128 added, each result lies in [0, 255] and cannot carry into the next byte,
  // so a 16-bit multiply handles two codes, and a 32-bit subtraction four.
  static QP_INLINE vbits bytes(const W* row, int64_t K, int64_t k, int part) {
    const auto of_group = [&](int at) QP_LAMBDA { return HAS_OWN_SCALES ? vbits{} + zeros(row, K)[group(k, at)] * 0x01010101u : steps(row, K, k, at); };
    const vbits codes = nibbles(&row[byte_offset(k)].byte, part);
    const vbits own = 4 * LANES <= GROUP ? of_group(part) : lane_numbers() < 8 ? of_group(0) : of_group(32);
    return (HAS_OWN_SCALES ? codes + 0x80808080u - own : (vbits)(((vpairs)codes - 0x0808) * (vpairs)own + 0x8080)) ^ 0x80808080u;
  }

  static QP_INLINE vfloat floats(const W* row, int64_t K, int64_t k, int part) {
    const uint8_t* const block = &row[byte_offset(k)].byte;
    const int64_t g = group(k, part);
    if constexpr (LEVELS == Levels::E4M3) return widen(block + part) * (WIDENED_UNIT<E4M3> * scale(row, K, g));
    const vint codes = BITS == 8 ? widen_bytes(block + part) : widen_bytes(block + part % 32) >> part / 32 * 4;
#ifdef QP_AVX512_VNNI
    if constexpr (BITS == 4) return _mm512_permutexvar_ps((__m512i)codes, table(row, K, g));
#endif
    if constexpr (LEVELS != Levels::CENTRED && LEVELS != Levels::ZEROED) return table_lookup<LEVELS>(codes) * scale(row, K, g);
    const vfloat levels = __builtin_convertvector(BITS == 8 ? codes : codes & 15, vfloat);
    return (levels - (LEVELS == Levels::CENTRED ? 8 : zero(row, K, g))) * scale(row, K, g);
  }

#ifdef QP_AVX512_VNNI
  // The dequantized values of the 16 codes in group g.
  static QP_INLINE vfloat table(const W* row, int64_t K, int64_t g) { return (widen(TABLE<LEVELS>) - zero(row, K, g)) * scale(row, K, g); }
#endif

#ifdef QP_BF16
  static QP_INLINE vbits pairs(const W* row, int64_t K, int64_t k, int part) {
#ifdef QP_AVX512_VNNI
    if constexpr (BITS == 4) {  // Index bit 4 picks one of two groups' tables. With GROUP > 16 both are the same, and it needs no mask.
      const vbits codes = (vbits)((vpairs)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i*)(row + byte_offset(k)))) >> part / 32 * 4);
      const vbits places = GROUP > 16 ? codes : (codes & 0x000f000fu) | (vbits)(lane_numbers() / 8 * 0x00100010);
      return (vbits)_mm512_permutexvar_epi16((__m512i)places, (__m512i)to_bf16(table(row, K, group(k, part)), table(row, K, group(k, part + 16))));
    }
#endif
    return to_bf16(floats(row, K, k, part), floats(row, K, k, part + LANES));
  }
#endif

#ifdef QP_PAIRS_SATURATE
  // For AVX2: adds x[0:64] . rows[c][k : k + 64] to sums[c]. 4-bit codes cannot saturate vpmaddubsw, and vpmaddwd applies the step for free.
  template <int C>
  static QP_INLINE void add_block(vbits (&sums)[C], const int8_t* x, const W* const (&rows)[C], int64_t K, int64_t k) {
    const auto pairs = [x](vbits codes, int part) { return (vpairs)_mm256_maddubs_epi16((__m256i)codes, load_as<__m256i>(x + part)); };
    const vpairs offsets[2] = {pairs(vbits{} + 0x08080808u, 0), pairs(vbits{} + 0x08080808u, 32)};
    QP_UNROLL for (int c = 0; c < C; ++c) {
      const auto add = [&](vpairs products, int part) { sums[c] += (vbits)_mm256_madd_epi16((__m256i)products, (__m256i)steps(rows[c], K, k, part)); };
      const vpairs low = pairs(nibbles(&rows[c][byte_offset(k)].byte, 0), 0), high = pairs(nibbles(&rows[c][byte_offset(k)].byte, 32), 32);
      if constexpr (IS_HALVED) add(low - offsets[0], 0), add(high - offsets[1], 32);
      else add(low + high - (offsets[0] + offsets[1]), 0);
    }
  }
#endif
};

}  // namespace qp
#endif
