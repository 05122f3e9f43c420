// The rows of an int8 key-value cache, for uncompiled code. The caller first names Float, the type of the keys or values.

extern "C" void to_cache(int64_t rows, int64_t size, int threads, int8_t* out, const Float* x) {
  qp::to_cache<qp::DYNAMIC>(x, rows, out, threads, {size});
}

// `rows` is contiguous.
extern "C" void from_cache(int64_t heads, int64_t tokens, int64_t size, int threads, Float* out, const int8_t* rows, const float* centres) {
  const int64_t stride = qp::cache_width(size);
  const auto of_head = [=](int64_t head, const int8_t*& first) { first = rows + head * tokens * stride; };
  qp::from_cache<qp::DYNAMIC>(of_head, heads, tokens, stride, centres, out, threads, {size});
}
