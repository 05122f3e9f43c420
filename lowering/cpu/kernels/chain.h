// Runs a sequence of ops on one block of rows at a time, so that the intermediate values stay in cache. For large M, each thread takes
// whole blocks through all the ops, with no barrier. For small M there is a single block, and the threads share each op.
#ifndef QP_CHAIN_H
#define QP_CHAIN_H

namespace qp {

// The scratch bytes that `gemm_to_codes` needs for each row, where N = width.
constexpr int64_t held_bytes(int64_t width) { return width / 64 * sizeof(Held) / LANES; }

// A GEMM that applies `gate`, and quantizes the result for the next layer. `scratch` has held_bytes(N) for each row, with M rounded up to 16.
template <int64_t D, Rows ROWS, bool ROTATE, class W, class Bias, int COUNT, class Gate>
inline void gemm_to_codes(const Activations<int8_t> x, const Weight<W, Bias> (&weights)[COUNT], int threads, const Gate& gate, void* scratch,
                          const NextLayer next) {
  const int64_t width = weights[0].rows;
  if constexpr (ROWS != Rows::FEW)
    if (x.rows > FEW_ROWS) {
      Held* const held = (Held*)scratch;
      tiled_gemm(x, weights, 1, COUNT, D, threads, {}, [&](const AccumulatorTile& acc) {
        const auto rows = acc.row_factors<false>(x);
        held[(acc.m / LANES * width + acc.n) / 64].put<ROTATE>(acc.n, next.pre_scale,
            [&](int c) QP_LAMBDA { return acc.columns<PanelFor<int8_t, W>>(c, rows, gate); });
      });
      return round_held(held, x.rows, width, threads, next);
    }
  if constexpr (ROWS != Rows::MANY) {
    float* const floats = (float*)scratch;
    gemm<D, Rows::FEW, float>(x, weights, threads, gate, [&](const float* strip, int64_t m0, int64_t m1, int64_t n0, int64_t n1) {
      copy_strip(strip, m1 - m0, n1 - n0, floats + m0 * width + n0, width);
    });
    quantize_as_held<ROTATE>(floats, x.rows, width, threads, next);
  }
}

// Rows first:first + rows of a chain, and the scratch buffer for their intermediate values.
struct RowBlock {
  int64_t first, rows;
  int threads;
  char* scratch;

  // The start of an intermediate value. `offset` counts bytes for each row, so it is multiplied by the block's rows, rounded up to 16.
  template <class T>
  T* value(int64_t offset) const { return (T*)(scratch + offset * ceil_div(rows, 16) * 16); }
};

// Calls `ops` for each block of the M rows. `weights` is the size of all the GEMMs' weights in elements, and `row_bytes`, a multiple of 4,
// is the scratch memory for one row.
inline QP_SHARED void chain(int64_t M, int64_t weights, int64_t row_bytes, int threads, Callback<const RowBlock&> ops) {
  if (M == 0) return;
  // Each block rereads all the weights. Blocks are therefore larger with AMX, which multiplies faster, and for weights that overflow L3.
  const int fewest = tiles_are_allowed() || weights > 16 << 20 ? BLOCK_M : BLOCK_M / 2, team = team_for(double(M) * weights, threads);
  const bool per_thread = M >= team * (fewest / 2);
  // Prefers at least two blocks for each thread, so that idle threads can steal from a slow one.
  RowBlocks blocks = RowBlocks::of_at_most(team > 1 && M < 2 * team * BLOCK_M ? fewest : BLOCK_M, M);
  blocks.count = per_thread ? ceil_div(blocks.count, team) * team : 1;
  const int64_t longest = std::min(M, ceil_div(ceil_div(M, RowBlocks::UNIT), blocks.count) * RowBlocks::UNIT);
  const int64_t each = ceil_div(longest, 16) * 16 * row_bytes;
  const auto scratch = on_heap<vbits>((per_thread ? team : 1) * each / sizeof(vbits));
  run_tasks(blocks.count, team, [&](Tasks& tasks) {
    for (int64_t block; tasks.take(block);)
      ops({blocks.start(block), blocks.start(block + 1) - blocks.start(block), per_thread ? 1 : team, (char*)scratch.get() + tasks.thread * each});
  });
}

}  // namespace qp
#endif
