// AVX2. vpmaddubsw adds two u8 x s8 products in int16, and saturates where two adjacent weights
// sum past +-128 (255 * 128 is the most that fits). That is about 2% of real pairs, so the panel
// holds such a group with its odd weights zeroed, and a short list adds them afterwards.
//
// A tile is 2 vectors of rows (16 rows) by 4 weight rows: 8 accumulators, 2 inputs, a constant and
// the temporaries fit the 16 registers.
#if !defined(QP_ISA) && defined(QP_X86_256)
#define QP_ISA "avx2"
#define QP_PAIRS_SATURATE

namespace qp {

constexpr int TILE_VECTORS = 2, TILE_COLS = 4, BLOCK_VECTORS = 16;

QP_INLINE void accumulate(vbits& sums, vbits unsigned_bytes, vbits signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
  sums += (vbits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // Keeps g++ from regrouping the unrolled additions, which spills.
}

// |w| <= 128 and |x| <= 127, so a pair of products fits int16.
QP_INLINE void dot_bytes(vbits& sums, vbits x, vbits w) {
  accumulate(sums, (vbits)_mm256_abs_epi8((__m256i)w), (vbits)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

// The odd weights of each group of four that could saturate, for each row of a panel.
struct Deferred {
  struct Entry { uint32_t group, weights; };
  std::unique_ptr<Entry[]> entries;
  int starts[PANEL_COLS + 1] = {};

  // Moves them out of row `col`. The rows come in order. The lanes of the result add up to the sum of its codes.
  QP_INLINE vbits take_from(int col, uint32_t* groups, int count) {
    int end = starts[col];
    vbits sums = {};
    for (int first = 0; first < count; first += 64) {
      uint64_t risky = 0;  // One bit a group, for 64 groups: the unpredictable loop runs seldom.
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
