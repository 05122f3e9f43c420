// The microkernels of the tiled GEMM. They multiply a few vectors of activation rows (M) by row-major weight rows (N).
// A word is four bytes along K: four int8, two bf16 or one fp32. A vector of x holds one word of each of LANES rows, and is multiplied
// by one broadcast word of a weight row. An accumulator therefore holds one output column of LANES rows. AMX uses the same layouts.
#ifndef QP_TILES_H
#define QP_TILES_H

namespace qp {

enum class Word { INT8, BF16, FP32 };

// The register tile's height in vectors. With 256-bit vectors, float FMAs need 3 x 4 accumulators to hide their latency.
constexpr int tile_vectors(Word word) { return LANES == 8 && word != Word::INT8 ? 3 : TILE_VECTORS; }

struct Operands {
  const int8_t* x;  // [vectors][words][LANES], with x_stride bytes between vectors of rows
  int64_t x_stride;
  const int8_t* w;  // [cols][words], with w_stride bytes between weight rows
  int64_t w_stride;
  int words;    // the length along K, a multiple of 16
  vbits* sums;  // [vectors][cols], with sums_stride accumulators between vectors of rows
  int64_t sums_stride;
  bool accumulates;  // whether to add to `sums`, or overwrite them

  Operands from(int vector, int col) const {
    return {x + vector * x_stride, x_stride, w + col * w_stride, w_stride, words, sums + vector * sums_stride + col, sums_stride, accumulates};
  }
};

// Hooks run inside the microkernel: `line` for each 16 words (64 bytes) of K, and `finish` for each column before its sums are stored.
// They share one spare register for each column. On AMX, `line` gets null for the spare registers, and `finish` is not called.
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
  if constexpr (WORD == Word::FP32) sums = in_register((vbits)multiply_add((vfloat)x, (vfloat)w, (vfloat)sums));
  if constexpr (WORD == Word::INT8) accumulate(sums, x, w);
}

// One register tile: V * LANES (M) x TILE_COLS (N).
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
        QP_UNROLL for (int v = 0; v < V; ++v) rows[v] = in_register(load_as<vbits>(at.x + v * at.x_stride + (group + i) * sizeof(vbits)) ^ FLIP);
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

// Covers `vectors` vectors of rows x TILE_COLS with register tiles. hooks(vector) makes the hooks for the tile that starts at `vector`.
template <Word WORD, int V = tile_vectors(WORD), class MakeHooks>
QP_INLINE void multiply_tiles(const Operands& at, int vectors, const MakeHooks& hooks, int first = 0) {
  // Splits the last V + 1 vectors into smaller tiles, because a final tile of one vector would run at half speed.
  for (; vectors - first >= V && (V <= 2 || vectors - first != V + 1); first += V) multiply_tile<WORD, V>(at.from(first, 0), hooks(first));
  if constexpr (V > 1) multiply_tiles<WORD, (V + 1) / 2>(at, vectors, hooks, first);
}

#ifdef QP_TILES
// The AMX microkernel: 16 * V (M) x 32 (N). Tiles 0-3 accumulate, 4-5 hold weights, 6-7 activations. With V = 2, each load feeds two multiplies.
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

// One thread's choice of microkernel: AMX if it is allowed and WORD is not fp32, or else vector registers. Holds the AMX configuration.
template <Word WORD>
class Multiplier {
  std::optional<Tiles> tiles;

 public:
  Multiplier() { if (WORD != Word::FP32 && tiles_are_allowed()) tiles.emplace(); }

  // The most vectors of rows that one call of `multiply` may be given.
  int block_vectors() const { return tiles ? 2 : BLOCK_VECTORS; }

  // The number of microkernel calls in one `multiply`. Each calls the `line` hook once for each 16 words of K.
  int passes(int vectors, int cols) const {
    return tiles ? ceil_div(vectors, 2) * ceil_div(cols, PANEL_COLS) : ceil_div(vectors, tile_vectors(WORD)) * ceil_div(cols, TILE_COLS);
  }

  // Weights and sums may be accessed up to `cols` rounded up to PANEL_COLS. hooks(vector, col) makes the hooks for the tile that starts there.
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
