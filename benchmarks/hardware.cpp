// The limits that the kernels are judged by. The kernels' own headers come before this.

// Returns the multiply-adds that it did: the GEMM's own inner loop, on AMX where that is used, with its operands in L1.
extern "C" double multiply(int threads, int64_t total) {
  constexpr int DEPTH = 512, COLS = qp::PANEL_COLS, VECTORS = qp::TILE_VECTORS, EACH = VECTORS * qp::LANES * COLS * DEPTH;
#pragma omp parallel num_threads(threads)
  {
    qp::Multiplier<qp::Word::INT8> multiplier;
    alignas(64) int8_t rows[VECTORS][DEPTH * qp::LANES] = {}, weights[COLS][DEPTH] = {};
    qp::vbits sums[VECTORS][COLS];
    const qp::Operands at = {rows[0], sizeof rows[0], weights[0], DEPTH, DEPTH / 4, sums[0], COLS, false};
    for (int64_t i = 0; i < total / EACH; ++i) {
      asm volatile("" : : "r"(rows), "r"(weights), "r"(sums) : "memory");
      multiplier.multiply(at, VECTORS, COLS, [](int, int) { return qp::NoHooks{}; });
    }
  }
  return double(total / EACH) * EACH * threads;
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
