// The limits that the kernels are judged by. The kernels' own headers come before this.

// Returns the multiply-adds that it did: the tiled loop's own step, with its operands in L1.
extern "C" double multiply(int threads, int64_t repeats) {
#pragma omp parallel num_threads(threads)
  {
    qp::Panel panel;
    alignas(64) int8_t weights[qp::TILE_COLS][256] = {};
    qp::vbits sums[qp::TILE_COLS][qp::TILE_VECTORS] = {}, rows[qp::TILE_VECTORS] = {}, code_sums[qp::TILE_COLS] = {};
    asm volatile("" : : "r"(weights), "r"(rows) : "memory");
    for (int c = 0; c < qp::TILE_COLS; ++c) panel.fill(c, weights[c], 256, code_sums);
    for (int64_t i = 0; i < repeats; ++i)
      QP_UNROLL for (int c = 0; c < qp::TILE_COLS; ++c) panel.step(sums[c], rows, c, i & 63);
    qp::vbits total = {};
    QP_UNROLL for (auto& column : sums) QP_UNROLL for (auto& sum : column) total += sum;
    asm volatile("" : : "r"(qp::lane_sum(total)));
  }
  return 4.0 * qp::LANES * qp::TILE_VECTORS * qp::TILE_COLS * repeats * threads;
}

// Reads the bytes as `streams` interleaved runs for each thread, and prefetches `ahead` bytes on.
extern "C" void stream(int threads, const char* bytes, int64_t size, int streams, int ahead) {
  const int64_t run = size / threads / streams / 64 * 64;
#pragma omp parallel num_threads(threads)
  {
    const char* const own = bytes + omp_get_thread_num() * streams * run;
    qp::vbits total = {};
    for (int64_t line = 0; line < run; line += 64)
      for (const char* p = own + line; p < own + streams * run; p += run) {
        if (ahead) __builtin_prefetch(p + ahead);
        QP_UNROLL for (int i = 0; i < 64; i += sizeof total) total ^= qp::load_as<qp::vbits>(p + i);
      }
    asm volatile("" : : "r"(qp::lane_sum(total)));
  }
}
