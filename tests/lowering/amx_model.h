// A processor with 16 lanes and AMX, in plain C++. Each instruction does what Intel's manual says.
// With -DREFUSED, it stands for a system that does not allow tiles.
#include <cstdlib>

#define QP_TILES
#define QP_ISA (qp::tile_multiplies ? "amx" : "avx512_vnni")

namespace qp {

constexpr int LANES = 16, TILE_VECTORS = 4, TILE_COLS = 6, DOT_ROWS = 6, DOT_COLS = 4;
constexpr uint32_t ROW_OFFSET = 128;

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
  template <int T> void load(const void* p) { std::memcpy(rows[T], p, 1024); }
  template <int T> void stream(const void* p) { load<T>(p); }
  template <int T> void save(void* p) { std::memcpy(p, rows[T], 1024); }

  template <int SUMS, int W, int X>
  void multiply() {
    tile_multiplies = 1;
    for (int row = 0; row < 16; ++row)
      for (int group = 0; group < 16; ++group) accumulate(rows[SUMS][row], rows[X][group], vbits{} + rows[W][row][group]);
  }
};

}  // namespace qp
