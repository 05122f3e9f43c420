// Quantizes and dequantizes an int8 key-value cache, for uncompiled code. The caller defines Float, the keys' or values' type, before this file.

extern "C" void to_cache(int64_t rows, int64_t size, int threads, int8_t* out, const Float* x) {
  qp::to_cache<qp::DYNAMIC>(x, rows, out, threads, {size});
}

// `rows` is contiguous: [heads][tokens][cache_width(size)].
extern "C" void from_cache(int64_t heads, int64_t tokens, int64_t size, int threads, Float* out, const int8_t* rows, const float* centres) {
  const int64_t stride = qp::cache_width(size);
  const auto of_head = [=](int64_t head, const int8_t*& first) { first = rows + head * tokens * stride; };
  qp::from_cache<qp::DYNAMIC>(of_head, heads, tokens, stride, centres, out, threads, {size});
}
