// AVX2. vpmaddubsw adds two u8 x s8 products in int16, and saturates where two adjacent weights
// sum past +-128 (255 * 128 is the most that fits). That is about 2% of real pairs, so the panel
// holds such a group with its odd weights zeroed, and a short list adds them afterwards.
//
// A tile is 2 vectors of rows (16 rows) by 4 weight rows: 8 accumulators, 2 inputs, a constant and
// the temporaries fit the 16 registers.
#if !defined(QP_ISA) && defined(QP_X86_256)
#define QP_ISA "avx2"
#define QP_PAIRS_SATURATE
#define QP_PANEL_H  // It has a Panel of its own.

namespace qp {

constexpr int TILE_VECTORS = 2, TILE_COLS = 4;

QP_INLINE void accumulate(vbits& sums, vbits unsigned_bytes, vbits signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
  sums += (vbits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // Keeps g++ from regrouping the unrolled additions, which spills.
}

// |w| <= 128 and |x| <= 127, so a pair of products fits int16.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) {
  accumulate(sums, (vbits)_mm256_abs_epi8((__m256i)w), (vbits)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

struct Panel {
  struct Deferred { uint32_t group, weights; };
  alignas(32) uint32_t groups[TILE_COLS][BLOCK_K / 4];
  Deferred deferred[TILE_COLS][BLOCK_K / 4];
  int deferred_count[TILE_COLS];

  QP_INLINE void fill(int col, const int8_t* w, int depth, vbits* code_sums) {
    vbits sums = code_sums[col];
    int count = 0;
    for (int start = 0; start < depth; start += 256) {
      uint64_t risky = 0;  // One bit a group, for 64 groups: the unpredictable loop runs seldom.
      for (int k = start; k < std::min(start + 256, depth); k += 32) {
        const __m256i v = _mm256_loadu_si256((const __m256i*)(w + k));
        _mm256_store_si256((__m256i*)&groups[col][k / 4], v);
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), v);
        sums += (vbits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        const vint over = (vint)_mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128));
        risky |= uint64_t(_mm256_movemask_ps((__m256)(over != 0))) << ((k - start) / 4);
      }
      for (; risky; risky &= risky - 1) {
        const uint32_t group = start / 4 + __builtin_ctzll(risky);
        deferred[col][count++] = {group, groups[col][group] & 0xff00ff00u};
        groups[col][group] &= 0x00ff00ffu;
      }
    }
    deferred_count[col] = count, code_sums[col] = sums;
  }

  QP_INLINE void tally(int, vbits*) const {}

  template <int V>
  QP_INLINE void step(vbits (&sums)[V], const vbits (&x)[V], int col, int64_t group) const {
    const vbits w = vbits{} + groups[col][group];
    QP_UNROLL for (int v = 0; v < V; ++v) accumulate(sums[v], x[v], w);
  }

  template <int V>
  QP_INLINE void finish(vbits (&sums)[V], const int8_t* x, int64_t tile_stride, int col) const {
    for (int i = 0; i < deferred_count[col]; ++i) {
      const Deferred rest = deferred[col][i];
      QP_UNROLL for (int v = 0; v < V; ++v) {
        const __m256i rows = _mm256_loadu_si256((const __m256i*)(x + v * tile_stride) + rest.group);
        accumulate(sums[v], (vbits)rows, vbits{} + rest.weights);
      }
    }
  }
};

}  // namespace qp
#endif
