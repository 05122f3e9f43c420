// The inner loops for many rows. They multiply a few vectors of rows by PANEL_COLS weight rows, which are read where they lie.
// A word is four bytes along K: four int8 codes, two bf16 or one fp32. A vector of x holds one word of LANES rows, and meets one
// broadcast word of a weight row. So a vector of sums is one column of LANES rows. AMX has the same layouts.
#ifndef QP_TILES_H
#define QP_TILES_H

namespace qp {

enum class Word { INT8, BF16, FP32 };

// With 16 registers, the floats' longer latency needs twelve sums.
constexpr int tile_vectors(Word word) { return LANES == 8 && word != Word::INT8 ? 3 : TILE_VECTORS; }

struct Operands {
  const int8_t* x;  // [vectors][words][LANES]
  int64_t x_stride;
  const int8_t* w;  // [cols][words]
  int64_t w_stride;
  int words;    // a multiple of 16
  vbits* sums;  // [vectors][cols]
  int64_t sums_stride;
  bool accumulates;  // whether the products are added to what `sums` holds

  Operands from(int vector, int col) const {
    return {x + vector * x_stride, x_stride, w + col * w_stride, w_stride, words, sums + vector * sums_stride + col, sums_stride, accumulates};
  }
};

// What a tile does beside multiplying. `line` runs for each 16 words, and `finish` once for each column.
// They have a spare register for each column, but not on AMX.
struct NoHooks {
  QP_INLINE void line(const Operands&, int, vbits*) const {}
  template <int V> QP_INLINE void finish(vbits (&)[V], const Operands&, int, vbits) const {}
};

template <Word WORD>
QP_INLINE void add_words(vbits& sums, vbits x, vbits w) {
#ifdef QP_BF16
  if constexpr (WORD == Word::BF16) accumulate_pairs(sums, x, w);
#else
  if constexpr (WORD == Word::BF16) sums = (vbits)multiply_add(low_of(x), low_of(w), multiply_add(high_of(x), high_of(w), (vfloat)sums));
#endif
  if constexpr (WORD == Word::FP32) sums = (vbits)multiply_add((vfloat)x, (vfloat)w, (vfloat)sums);
  if constexpr (WORD == Word::INT8) accumulate(sums, x, w);
}

// V vectors of rows by TILE_COLS weight rows, in registers.
template <Word WORD, int V, class Hooks>
inline QP_SHARED void multiply_tile(const Operands& given, const Hooks& given_hooks) {
  const Operands at = given;
  const Hooks hooks = given_hooks;
  constexpr uint32_t FLIP = WORD != Word::INT8 ? 0 : (ROW_OFFSET ^ PRODUCT_OFFSET) * 0x01010101u;
  vbits sums[TILE_COLS][V] = {}, spare[TILE_COLS] = {};
  if (at.accumulates)
    QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) QP_UNROLL for (int v = 0; v < V; ++v) sums[c][v] = at.sums[v * at.sums_stride + c];
  QP_LOOP for (int64_t line = 0; line < at.words; line += 16) {
    hooks.line(at, line, spare);
    QP_LOOP for (int64_t group = line; group < line + 16; group += 4)
      QP_UNROLL for (int i = 0; i < 4; ++i) {
        vbits rows[V];
        QP_UNROLL for (int v = 0; v < V; ++v) rows[v] = load_as<vbits>(at.x + v * at.x_stride + (group + i) * sizeof(vbits)) ^ FLIP;
        QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) {
          const vbits w = vbits{} + load_as<uint32_t>(at.w + c * at.w_stride + 4 * (group + i));
          QP_UNROLL for (int v = 0; v < V; ++v) add_words<WORD>(sums[c][v], rows[v], w);
        }
      }
  }
  QP_UNROLL for (int c = 0; c < TILE_COLS; ++c) {
    hooks.finish(sums[c], at, c, spare[c]);
    QP_UNROLL for (int v = 0; v < V; ++v) at.sums[v * at.sums_stride + c] = sums[c][v];
  }
}

// Any number of vectors by TILE_COLS weight rows. extras(vector) gives those of the tile that starts at this vector.
template <Word WORD, int V = tile_vectors(WORD), class MakeHooks>
QP_INLINE void multiply_tiles(const Operands& at, int vectors, const MakeHooks& hooks, int first = 0) {
  // A last vector on its own would run at half the speed.
  for (; vectors - first >= V && (V <= 2 || vectors - first != V + 1); first += V) multiply_tile<WORD, V>(at.from(first, 0), hooks(first));
  if constexpr (V > 1) multiply_tiles<WORD, (V + 1) / 2>(at, vectors, hooks, first);
}

#ifdef QP_TILES
// On AMX: V vectors by 32 weight rows. With two vectors, each tile that is loaded serves two multiplies.
template <Word WORD, int V, class Hooks>
inline QP_SHARED void multiply_block(Tiles& tiles, const Operands& given, const Hooks& given_hooks) {
  const Operands at = given;
  const Hooks hooks = given_hooks;
  constexpr bool BF16 = WORD == Word::BF16;
  vbits *const first = at.sums, *const second = at.sums + at.sums_stride * (V - 1);
  if (at.accumulates) tiles.load<0>(first), tiles.load<1>(first + 16);
  else tiles.clear<0>(), tiles.clear<1>();
  if (V == 2 && at.accumulates) tiles.load<2>(second), tiles.load<3>(second + 16);
  else if (V == 2) tiles.clear<2>(), tiles.clear<3>();
  QP_LOOP for (int64_t line = 0; line < at.words; line += 16) {
    const int8_t *const w = at.w + 4 * line, *const x = at.x + line * sizeof(vbits);
    tiles.load<4>(w, at.w_stride), tiles.stream<6>(x), tiles.multiply<BF16, 0, 4, 6>();
    tiles.load<5>(w + 16 * at.w_stride, at.w_stride), tiles.multiply<BF16, 1, 5, 6>();
    if constexpr (V == 2) tiles.stream<7>(x + at.x_stride), tiles.multiply<BF16, 2, 4, 7>(), tiles.multiply<BF16, 3, 5, 7>();
    hooks.line(at, line, nullptr);
  }
  tiles.save<0>(first), tiles.save<1>(first + 16);
  if constexpr (V == 2) tiles.save<2>(second), tiles.save<3>(second + 16);
}
#endif

// A thread's means of multiplying: AMX while this lives, if it may be used, and else vector registers.
template <Word WORD>
class Multiplier {
  std::optional<Tiles> tiles;

 public:
  Multiplier() { if (WORD != Word::FP32 && tiles_are_allowed()) tiles.emplace(); }

  // How many vectors `multiply` takes at most.
  int block_vectors() const { return tiles ? 2 : BLOCK_VECTORS; }

  // How often `multiply` calls `line` for each 16 words.
  int passes(int vectors, int cols) const {
    return tiles ? ceil_div(vectors, 2) * ceil_div(cols, PANEL_COLS) : ceil_div(vectors, tile_vectors(WORD)) * ceil_div(cols, TILE_COLS);
  }

  // It may read and write up to a multiple of PANEL_COLS. extras(vector, col) gives those of the tile that starts there.
  template <class MakeHooks>
  QP_INLINE void multiply(const Operands& at, int vectors, int cols, const MakeHooks& hooks) {
#ifdef QP_TILES
    for (int col = 0; WORD != Word::FP32 && tiles && col < cols; col += PANEL_COLS)
      if (vectors == 2) multiply_block<WORD, 2>(*tiles, at.from(0, col), hooks(0, col));
      else multiply_block<WORD, 1>(*tiles, at.from(0, col), hooks(0, col));
#endif
    for (int col = 0; !tiles && col < cols; col += TILE_COLS)
      multiply_tiles<WORD>(at.from(0, col), vectors, [&](int vector) QP_LAMBDA { return hooks(vector, col); });
  }
};

}  // namespace qp
#endif
