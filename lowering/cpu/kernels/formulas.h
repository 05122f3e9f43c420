// What ../formulas.py writes formulas with. A formula takes single vectors, or batches of them.
#ifndef QP_FORMULAS_H
#define QP_FORMULAS_H

namespace qp {

// Each step of a formula waits for the one before. Taking several vectors through it side by side keeps the core busy.
constexpr int BATCH = LANES == 16 ? 8 : 4;
template <class V>
struct Batch { V of[BATCH]; };

template <class V> QP_INLINE const V& member(const V& same, int) { return same; }
template <class V> QP_INLINE const V& member(const Batch<V>& batch, int i) { return batch.of[i]; }

// FUNCTION of vectors, or of each member of some batches. The result is a batch if any operand is.
template <auto FUNCTION, class... Operands>
QP_INLINE auto each(const Operands&... operands) {
  if constexpr (std::is_invocable_v<decltype(FUNCTION), Operands...>) return FUNCTION(operands...);
  else {
    Batch<decltype(FUNCTION(member(operands, 0)...))> result;
    QP_UNROLL for (int i = 0; i < BATCH; ++i) {
      auto own = FUNCTION(member(operands, i)...);
#if defined(QP_AVX512_VNNI) || defined(QP_X86_256)
      asm volatile("" : "+v"(own));  // g++ would put the members' steps one after another again.
#endif
      result.of[i] = own;
    }
    return result;
  }
}

// The steps of core/formulas.py, under their names there.
namespace step {
QP_INLINE vfloat abs(vfloat v) { return (vfloat)((vbits)v & 0x7fffffffu); }
QP_INLINE vfloat add(vfloat a, vfloat b) { return a + b; }
QP_INLINE vfloat sub(vfloat a, vfloat b) { return a - b; }
QP_INLINE vfloat mul(vfloat a, vfloat b) { return a * b; }
QP_INLINE vfloat truediv(vfloat a, vfloat b) { return a / b; }
QP_INLINE vfloat neg(vfloat v) { return -v; }
QP_INLINE vfloat reciprocal(vfloat v) { return 1 / v; }
QP_INLINE vint ge(vfloat a, vfloat b) { return a >= b; }
QP_INLINE vint gt(vfloat a, vfloat b) { return a > b; }
QP_INLINE vint le(vfloat a, vfloat b) { return a <= b; }
QP_INLINE vint lt(vfloat a, vfloat b) { return a < b; }
QP_INLINE vfloat where(vint condition, vfloat a, vfloat b) { return condition ? a : b; }
#ifdef QP_AVX512_VNNI
QP_INLINE vfloat maximum(vfloat a, vfloat b) { return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b); }
QP_INLINE vfloat minimum(vfloat a, vfloat b) { return _mm512_mask_min_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b); }
#else
QP_INLINE vfloat maximum(vfloat a, vfloat b) { return (a > b) | (a != a) ? a : b; }
QP_INLINE vfloat minimum(vfloat a, vfloat b) { return (a < b) | (a != a) ? a : b; }
#endif
QP_INLINE vfloat relu(vfloat v) { return v < 0 ? vfloat{} : v; }
QP_INLINE vfloat exp(vfloat v) {
  const vfloat root = exp_below_zero(v > 100 ? splat(50) : v * 0.5f);
  return root * root;
}
QP_INLINE vfloat sigmoid(vfloat v) {
  const vfloat decay = exp_below_zero(neg_abs(v));
  return (v < 0 ? decay : splat(1)) / (1 + decay);
}
QP_INLINE vfloat expm1(vfloat v) {
  return abs(v) < 0.3f ? v * polynomial(v, 1.f / 720, {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f}) : exp(v) - 1;
}
// v is 2^e * m, with m near one, and log(m) is twice the atanh of (m - 1) / (m + 1).
QP_INLINE vfloat log(vfloat v) {
  const vint is_tiny = v < 0x1p-126f, bits = (vint)(is_tiny ? v * 0x1p24f : v), e = (vint)((vbits)bits - 0x3f3504f3u) >> 23;
  const vfloat m = (vfloat)((vbits)bits - ((vbits)e << 23)), s = (m - 1) / (m + 1);
  const vfloat result = __builtin_convertvector(e - (is_tiny & 24), vfloat) * 0.693147181f + s * polynomial(s * s, 2.f / 9, {2.f / 7, 0.4f, 2.f / 3, 2.f});
  return v == 0 ? splat(-INFINITY) : v < 0 ? splat(NAN) : v < INFINITY ? result : v;
}
QP_INLINE vfloat log1p(vfloat v) {
  const vfloat sum = 1 + v;
  return (sum == 1) | (sum == INFINITY) ? v : log(sum) * (v / (sum - 1));
}
using qp::erf, qp::silu, qp::tanh;
}  // namespace step

// Within 1.4e-4 of erf, in half the instructions. That serves only where rounding to int8 follows.
// The polynomial passes one at 2.7, and grows from there.
template <class V>
QP_INLINE V coarse_erf(const V& v) {
  const V square = each<step::mul>(v, v);
  V sum = each<multiply_add>(square, splat(6.47791706e-6f), splat(-2.02298805e-4f));
  QP_UNROLL for (float coefficient : {2.71870907e-3f, -0.0209719353f, 0.105208569f, -0.371614204f, 1.12759511f})
    sum = each<multiply_add>(sum, square, splat(coefficient));
  return each<clamped>(each<step::mul>(v, sum), 1.f);
}

}  // namespace qp
#endif
