// Loads, stores and shuffles, written once over the vector types of the chosen instruction set.
#ifndef QP_VECTOR_H
#define QP_VECTOR_H

namespace qp {

// ROW_OFFSET is added to each interleaved int8 activation in memory. `accumulate` needs an offset of PRODUCT_OFFSET, and AMX needs none.
// An AMX build stores no offset even if Linux refuses AMX, so that all its kernels agree. multiply_tile then adds the offset as it loads.
#ifdef QP_TILES
constexpr uint32_t ROW_OFFSET = 0;
constexpr int FEW_ROWS = 4;
#else
constexpr uint32_t ROW_OFFSET = PRODUCT_OFFSET;
constexpr int FEW_ROWS = std::max(4, LANES / 2);  // A larger M fills enough lanes for the tiled GEMM to win.
inline constexpr bool tiles_are_allowed() { return false; }
struct Tiles {};
#endif

template <class V>
QP_INLINE V load_as(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
QP_INLINE void store(void* p, V v) { std::memcpy(p, &v, sizeof v); }

// Returns v, held in a register. With AVX2's 16 registers, g++ would otherwise load an operand again for each FMA that uses it,
// and a tile would wait for its loads.
template <class V>
QP_INLINE V in_register(V v) {
#ifdef QP_X86_256
  asm("" : "+x"(v));
#endif
  return v;
}

// Prefetches p[index : index + COUNT] into L2. The addresses may lie past the end of the buffer.
template <int COUNT, class T>
QP_INLINE void prefetch(const T* p, int64_t index) {
  QP_UNROLL for (size_t byte = 0; byte < COUNT * sizeof(T); byte += 64)
    __builtin_prefetch((const void*)(uintptr_t(p) + index * sizeof(T) + byte), 0, 2);
}

QP_INLINE vfloat splat(float value) { return value - vfloat{}; }  // Subtracting zero compiles away. Adding it would not, as -0 + 0 is +0.

// `widen` loads LANES values of any type as fp32, and `narrow` stores fp32 lanes as the pointer's type.
QP_INLINE vfloat widen(const float* p) { return load_as<vfloat>(p); }

QP_INLINE vfloat widen(const c10::BFloat16* p) { return (vfloat)(__builtin_convertvector(load_as<vshort>(p), vbits) << 16); }

// FP8 codes are stored as bytes. `widen` shifts their bits into an fp16, which gives value / 256, subnormals included.
// Callers multiply by WIDENED_UNIT to correct for that.
using E4M3 = uint8_t;
template <class T> constexpr float WIDENED_UNIT = std::is_same_v<T, E4M3> ? 256 : 1;

template <class T> constexpr bool HAS_SCALES = sizeof(T) == 1;

QP_INLINE vfloat widen(const E4M3* p) {
  c10::Half halves[LANES];
  store((void*)halves, (vshort)((vshort)(sign_extend((const int8_t*)p) << 7) & 0xbfff));
  return widen(halves);
}

// Loads only the first `count` elements. The other lanes are zero.
template <class T>
QP_INLINE vfloat widen(const T* p, int64_t count) {
  if (count >= LANES) return widen(p);
#ifdef QP_AVX512_VNNI
  const __mmask16 lanes = count > 0 ? (1 << count) - 1 : 0;
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(lanes, p);
  if constexpr (std::is_same_v<T, int8_t>) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(lanes, p)));
#endif
  T part[LANES] = {};
  if (count > 0) std::memcpy((void*)part, p, count * sizeof(T));
  return widen(part);
}

QP_INLINE void narrow(float* p, vfloat v) { store(p, v); }

QP_INLINE void narrow(c10::BFloat16* p, vfloat v) {
  const vbits bits = (vbits)v, nearest_even = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  store(p, __builtin_convertvector(v == v ? nearest_even : vbits{} + 0x7fc0u, vshort));
}

// Packs two bf16 into each 32-bit lane, rounded to nearest with ties away from zero. A NaN may be lost. low_of and high_of unpack them.
QP_INLINE vbits pack_bf16(vfloat low, vfloat high) { return ((vbits)low + 0x8000) >> 16 | (((vbits)high + 0x8000) & 0xffff0000); }
QP_INLINE vfloat low_of(vbits pair) { return (vfloat)(pair << 16); }
QP_INLINE vfloat high_of(vbits pair) { return (vfloat)(pair & 0xffff0000); }

// Updates a running max(|v|), kept as fp32 bits. Comparing the bits as integers ranks NaN and infinity above every finite value.
QP_INLINE vint larger_magnitude(vint amax, vfloat v) {
  const vint magnitude = (vint)v & 0x7fffffff;
  return amax > magnitude ? amax : magnitude;
}

// Clamps to [-limit, limit]. NaN stays NaN.
QP_INLINE vfloat clamped(vfloat v, float limit) {
#if defined(QP_AVX512_VNNI)
  return _mm512_min_ps(splat(limit), _mm512_max_ps(splat(-limit), v));
#elif defined(QP_X86_256)
  return _mm256_min_ps(splat(limit), _mm256_max_ps(splat(-limit), v));
#else
  return v > limit ? splat(limit) : v < -limit ? splat(-limit) : v;
#endif
}

// Lane i of the result is lane Pick::at(i) of the concatenation of a and b.
template <class Pick, class V, int... I>
QP_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, vint{Pick::at(I)...});
#endif
}

using EveryLane = std::make_integer_sequence<int, LANES>;
template <int D> struct Partner { static constexpr int at(int i) { return i ^ D; } };
template <int D> struct LowBlocks { static constexpr int at(int i) { return i & D ? LANES + (i ^ D) : i; } };
template <int D> struct HighBlocks { static constexpr int at(int i) { return i & D ? LANES + i : i ^ D; } };

// Exchanges each lane with the one whose index differs in bit D.
template <int D, class V>
QP_INLINE V exchange(V v) { return shuffle<Partner<D>>(v, v, EveryLane{}); }

template <class V, int D = LANES / 2>
QP_INLINE auto lane_sum(V v) {
  if constexpr (D == 0) return v[0];
  else return lane_sum<V, D / 2>(v + exchange<D>(v));
}

template <class V, int D = LANES / 2>
QP_INLINE auto lane_max(V v) {
  if constexpr (D == 0) return v[0];
  else return lane_max<V, D / 2>(v > exchange<D>(v) ? v : exchange<D>(v));
}

template <int... I>
QP_INLINE vint lane_numbers(std::integer_sequence<int, I...>) { return vint{I...}; }
QP_INLINE vint lane_numbers() { return lane_numbers(EveryLane{}); }

template <int D = LANES / 2>
QP_INLINE void transpose(vbits (&rows)[LANES]) {
  QP_UNROLL for (int i = 0; i < LANES; ++i) {
    if (i & D) continue;
    const vbits a = rows[i], b = rows[i | D];
    rows[i] = shuffle<LowBlocks<D>>(a, b, EveryLane{});
    rows[i | D] = shuffle<HighBlocks<D>>(a, b, EveryLane{});
  }
  if constexpr (D > 1) transpose<D / 2>(rows);
}

// Interleaves LANES rows of `depth` bytes into [depth / 4][LANES][4] (see prelude.h), and adds OFFSET to each byte. row(i) points at row i.
template <uint32_t OFFSET = ROW_OFFSET, class Row>
QP_INLINE void interleave(const Row& row, int64_t depth, int8_t* tile) {
  QP_LOOP for (int64_t k = 0; k < depth; k += 4 * LANES) {
    vbits block[LANES];
    QP_UNROLL for (int i = 0; i < LANES; ++i) block[i] = load_as<vbits>(row(i) + k) ^ OFFSET * 0x01010101u;
    transpose(block);
    QP_UNROLL for (int i = 0; i < LANES; ++i) store(tile + (k + 4 * i) * LANES, block[i]);
  }
}

// Reduces LANES vectors at once: lane i of the result is the sum of the lanes of rows[i]. Overwrites `rows`.
template <int D = LANES / 2, class V>
QP_INLINE V lane_sums(V* rows) {
  QP_UNROLL for (int i = 0; i < D; ++i)
    rows[i] = shuffle<LowBlocks<D>>(rows[i], rows[i + D], EveryLane{}) + shuffle<HighBlocks<D>>(rows[i], rows[i + D], EveryLane{});
  if constexpr (D > 1) return lane_sums<D / 2>(rows);
  else return rows[0];
}

// Transposes a LANES x LANES block. make(i) gives row i, and use(i, vector) gets column i.
template <class Make, class Use>
QP_INLINE void transpose_block(const Make& make, const Use& use) {
  vbits square[LANES];
  QP_UNROLL for (int lane = 0; lane < LANES; ++lane) square[lane] = (vbits)make(lane);
  transpose(square);
  QP_UNROLL for (int lane = 0; lane < LANES; ++lane) use(lane, (vfloat)square[lane]);
}

}  // namespace qp
#endif
