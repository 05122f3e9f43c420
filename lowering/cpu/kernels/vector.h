// Loads, stores and shuffles, written once over the vector types of the chosen instruction set.
#ifndef QP_VECTOR_H
#define QP_VECTOR_H

namespace qp {

// `accumulate` wants PRODUCT_OFFSET added to each code of a row, and AMX wants nothing added. Kernels that are built for
// AMX agree on the codes whether or not Linux lets each of them use it.
#ifdef QP_TILES
constexpr uint32_t ROW_OFFSET = 0;
constexpr int FEW_ROWS = 4;
#else
constexpr uint32_t ROW_OFFSET = PRODUCT_OFFSET;
constexpr int FEW_ROWS = std::max(4, LANES / 2);  // With more, the rows fill enough of a vector's lanes.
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

// COUNT values from `index` on, which may lie past the end.
template <int COUNT, class T>
QP_INLINE void prefetch(const T* p, int64_t index) {
  QP_UNROLL for (size_t byte = 0; byte < COUNT * sizeof(T); byte += 64)
    __builtin_prefetch((const void*)(uintptr_t(p) + index * sizeof(T) + byte), 0, 2);
}

QP_INLINE vfloat splat(float value) { return value - vfloat{}; }  // Adding zero would not be free, since it changes -0.

QP_INLINE vfloat widen(const float* p) { return load_as<vfloat>(p); }

QP_INLINE vfloat widen(const c10::BFloat16* p) { return (vfloat)(__builtin_convertvector(load_as<vshort>(p), vbits) << 16); }

// FP8 codes are bytes. Moved to fp16's fields, an e4m3 reads as a 256th of its value, subnormals included.
using E4M3 = uint8_t;
template <class T> constexpr float WIDENED_UNIT = std::is_same_v<T, E4M3> ? 256 : 1;

template <class T> constexpr bool HAS_SCALES = sizeof(T) == 1;

QP_INLINE vfloat widen(const E4M3* p) {
  c10::Half halves[LANES];
  store((void*)halves, (vshort)((vshort)(sign_extend((const int8_t*)p) << 7) & 0xbfff));
  return widen(halves);
}

// The first `count` elements, then zeros.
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

// Two bf16 in each lane, rounded half away from zero. A NaN may be lost.
QP_INLINE vbits pack_bf16(vfloat low, vfloat high) { return ((vbits)low + 0x8000) >> 16 | (((vbits)high + 0x8000) & 0xffff0000); }
QP_INLINE vfloat low_of(vbits pair) { return (vfloat)(pair << 16); }
QP_INLINE vfloat high_of(vbits pair) { return (vfloat)(pair & 0xffff0000); }

// Magnitudes are compared as integers, which ranks NaN and infinity above every finite value.
QP_INLINE vint larger_magnitude(vint amax, vfloat v) {
  const vint magnitude = (vint)v & 0x7fffffff;
  return amax > magnitude ? amax : magnitude;
}

// NaN stays NaN.
QP_INLINE vfloat clamped(vfloat v, float limit) {
#if defined(QP_AVX512_VNNI)
  return _mm512_min_ps(splat(limit), _mm512_max_ps(splat(-limit), v));
#elif defined(QP_X86_256)
  return _mm256_min_ps(splat(limit), _mm256_max_ps(splat(-limit), v));
#else
  return v > limit ? splat(limit) : v < -limit ? splat(-limit) : v;
#endif
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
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

// Turns LANES rows of `depth` bytes into one tile of the layout in prelude.h.
template <uint32_t OFFSET = ROW_OFFSET, class Row>
QP_INLINE void interleave(const Row& row, int64_t depth, int8_t* tile) {
  QP_LOOP for (int64_t k = 0; k < depth; k += 4 * LANES) {
    vbits block[LANES];
    QP_UNROLL for (int i = 0; i < LANES; ++i) block[i] = load_as<vbits>(row(i) + k) ^ OFFSET * 0x01010101u;
    transpose(block);
    QP_UNROLL for (int i = 0; i < LANES; ++i) store(tile + (k + 4 * i) * LANES, block[i]);
  }
}

// Lane i is the sum of the lanes of rows[i], for LANES rows, which it overwrites.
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
