// AVX2. vpmaddubsw adds two u8 x s8 products in int16, which can saturate if two adjacent weights sum past +-128 (255 * 128 is the
// most that fits). About 2% of real pairs do. In the packed panel, a group of four weights with such a pair has its two odd-indexed
// weights zeroed. They go on a short list (`Deferred`), and their products are added after the main loop.
//
// The register tile is 16 (M, 2 vectors) x 4 (N): 8 accumulators, 2 activation vectors, a constant and the temporaries fit the
// 16 registers.
#if !defined(QP_ISA) && defined(QP_X86_256)
#define QP_ISA "avx2"
#define QP_PAIRS_SATURATE

namespace qp {

constexpr int TILE_VECTORS = 2, TILE_COLS = 4, BLOCK_VECTORS = 16;

QP_INLINE void accumulate(vbits& sums, vbits unsigned_bytes, vbits signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
  sums += (vbits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // Keeps g++ from reassociating the unrolled additions, which spills registers.
}

// Multiplies |w| by x * sign(w). As |w| <= 128 and |x| <= 127, a pair of products fits int16.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) {
  accumulate(sums, (vbits)_mm256_abs_epi8((__m256i)w), (vbits)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

// The weights that were removed from a panel to avoid saturation. Those of weight row c are entries[starts[c] : starts[c + 1]].
struct Deferred {
  struct Entry { uint32_t group, weights; };
  std::unique_ptr<Entry[]> entries;
  int starts[PANEL_COLS + 1] = {};

  // Moves the risky weights of weight row `col` from groups[0 : count] to the list. Call it for col = 0, 1, ... in order.
  // The lanes of the result add up to the sum of the row's original codes.
  QP_INLINE vbits take_from(int col, uint32_t* groups, int count) {
    int end = starts[col];
    vbits sums = {};
    for (int first = 0; first < count; first += 64) {
      uint64_t risky = 0;  // One bit for each of 64 groups, so that the badly predicted loop below is entered seldom.
      for (int group = first; group < std::min(first + 64, count); group += LANES) {
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), _mm256_loadu_si256((const __m256i*)(groups + group)));
        sums += (vbits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        const vint over = (vint)_mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128));
        risky |= uint64_t(_mm256_movemask_ps((__m256)(over != 0))) << (group - first);
      }
      for (; risky; risky &= risky - 1) {
        const uint32_t group = first + __builtin_ctzll(risky);
        entries[end++] = {group, groups[group] & 0xff00ff00u};
        groups[group] &= 0x00ff00ffu;
      }
    }
    starts[col + 1] = end;
    return sums;
  }

  template <int V>
  QP_INLINE void add_to(vbits (&sums)[V], const int8_t* x, int64_t x_stride, int col) const {
    for (const Entry* rest = &entries[starts[col]]; rest != entries.get() + starts[col + 1]; ++rest)
      QP_UNROLL for (int v = 0; v < V; ++v)
        accumulate(sums[v], (vbits)_mm256_loadu_si256((const __m256i*)(x + v * x_stride) + rest->group), vbits{} + rest->weights);
  }
};

}  // namespace qp
#endif
