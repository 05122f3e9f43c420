// A processor with 16 lanes and AMX, in plain C++. Each instruction does what Intel's manual says.
// With -DREFUSED, it stands for a system that does not allow tiles.
#include <cstdlib>

#define QP_TILES
#define QP_BF16
#define QP_ISA (qp::tile_multiplies ? "amx" : "avx512_vnni")

namespace qp {

constexpr int LANES = 16, TILE_VECTORS = 2, TILE_COLS = 8, BLOCK_VECTORS = 2, DOT_ROWS = 6, DOT_COLS = 4;
constexpr uint32_t PRODUCT_OFFSET = 128;

typedef float vfloat __attribute__((vector_size(64)));
typedef uint32_t vbits __attribute__((vector_size(64)));
typedef int32_t vint __attribute__((vector_size(64)));
typedef uint16_t vshort __attribute__((vector_size(32)));

template <class V, class T>
__attribute__((noinline)) V lanes_of(const T* p) {
  V v;
  for (int i = 0; i < LANES; ++i) v[i] = p[i];
  return v;
}

inline vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
inline vfloat widen(const int8_t* p) { return lanes_of<vfloat>(p); }
inline vfloat widen(const c10::Half* p) { return lanes_of<vfloat>(p); }
inline vshort sign_extend(const int8_t* p) { return lanes_of<vshort>(p); }
inline void narrow(c10::Half* p, vfloat v) { for (int i = 0; i < LANES; ++i) p[i] = v[i]; }
inline void store_low_bytes(int8_t* p, vbits v) { for (int i = 0; i < LANES; ++i) p[i] = int8_t(v[i]); }

__attribute__((noinline)) void accumulate(vbits& sums, const vbits& unsigned_bytes, const vbits& signed_bytes) {
  for (int bit = 0; bit < 32; bit += 8) sums += (unsigned_bytes >> bit & 255) * (vbits)((vint)(signed_bytes << (24 - bit)) >> 24);
}

inline void dot_bytes(vbits& sums, vbits x, vbits w) { accumulate(sums, w ^ 0x80808080u, x); }

__attribute__((noinline)) void accumulate_pairs(vbits& sums, const vbits& x, const vbits& w) {
  sums = (vbits)((vfloat)sums + (vfloat)(x << 16) * (vfloat)(w << 16) + (vfloat)(x & 0xffff0000) * (vfloat)(w & 0xffff0000));
}

__attribute__((noinline)) vbits to_bf16(vfloat first, vfloat second) {
  c10::BFloat16 halves[2 * LANES];
  for (int i = 0; i < LANES; ++i) halves[i] = first[i], halves[LANES + i] = second[i];
  vbits words;
  std::memcpy(&words, halves, sizeof words);
  return words;
}

__attribute__((noinline)) vfloat above_floor(vfloat t) {
  for (int i = 0; i < LANES; ++i) t[i] = std::isinf(t[i]) ? 0 : t[i] - std::floor(t[i]);
  return t;
}

__attribute__((noinline)) vfloat times_two_to(vfloat v, vfloat t) {
  for (int i = 0; i < LANES; ++i) v[i] = t[i] <= -90 ? 0 : v[i] * std::exp2(std::floor(t[i]));
  return v;
}

inline bool tiles_are_allowed() {
#ifdef REFUSED
  return false;
#else
  return true;
#endif
}

inline int tile_multiplies = 0;

struct Tiles {
  vbits rows[8][16];

  Tiles() { if (!tiles_are_allowed()) std::abort(); }
  template <int T> void clear() { std::memset(rows[T], 0, 1024); }
  template <int T> void load(const void* p, int64_t stride = 64) {
    for (int row = 0; row < 16; ++row) std::memcpy(&rows[T][row], (const char*)p + row * stride, 64);
  }
  template <int T> void stream(const void* p) { load<T>(p); }
  template <int T> void save(void* p) { std::memcpy(p, rows[T], 1024); }

  template <bool BF16, int SUMS, int W, int X>
  void multiply() {
    tile_multiplies = 1;
    for (int row = 0; row < 16; ++row)
      for (int word = 0; word < 16; ++word) {
        const vbits x = rows[X][word], w = vbits{} + rows[W][row][word];
        if (BF16) accumulate_pairs(rows[SUMS][row], x, w);
        for (int bit = 24; !BF16 && bit >= 0; bit -= 8) rows[SUMS][row] += (vbits)(((vint)(x << bit) >> 24) * ((vint)(w << bit) >> 24));
      }
  }
};

}  // namespace qp
