// Takes the place of kernels/isa_amx.h. With AVX-512, the kernels then take their route for AMX, and its tiles do no work.
#if defined(QP_AVX512_VNNI) && !defined(QP_TILES)
#define QP_TILES

namespace qp {

inline bool tiles_are_allowed() { return true; }

struct Tiles {
  template <int> void clear() {}
  template <int> void load(const void*, int64_t = 64) {}
  template <int> void stream(const void*) {}
  template <auto...> void multiply() {}
  template <int> void save(void* p) { QP_UNROLL for (int row = 0; row < 16; ++row) ((volatile vbits*)p)[row] = vbits{}; }
};

}  // namespace qp
#endif
