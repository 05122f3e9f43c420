// Elementary functions to nearly fp32's precision. torch's own call out of line for each vector.
#ifndef QP_FUNCTIONS_H
#define QP_FUNCTIONS_H

namespace qp {

// The highest power comes first.
QP_INLINE vfloat polynomial(vfloat x, float first, std::initializer_list<float> rest) {
  vfloat sum = splat(first);
  QP_UNROLL for (float coefficient : rest) sum = multiply_add(sum, x, splat(coefficient));
  return sum;
}

// Range reduction and a degree-6 Taylor series: within 3e-7 of exp(t) for t up to 88. NaN stays NaN.
// It is zero long before the denormals, which some processors multiply very slowly.
QP_INLINE vfloat exp_below_zero(vfloat t) {
  const vfloat shifted = multiply_add(t, splat(1.44269504f), splat(0x1.8p23f + 127)), exponent = shifted - (0x1.8p23f + 127);
  const vfloat r = multiply_add(exponent, splat(2.12194440e-4f), multiply_add(exponent, splat(-0.693359375f), t));
  const vfloat series = polynomial(r, 1.f / 720, {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  return t < -64.f ? vfloat{} : series * (vfloat)((vbits)shifted << 23);
}

QP_INLINE vfloat minus_size(vfloat v) { return (vfloat)((vbits)v | 0x80000000u); }

QP_INLINE vfloat with_sign_of(vfloat v, vfloat size) { return (vfloat)((vbits)size | ((vbits)v & 0x80000000u)); }

QP_INLINE vfloat silu(vfloat v) {
  const vfloat decay = exp_below_zero(minus_size(v));
  return (v < 0 ? v * decay : v) / (1 + decay);
}

// A minimax ratio on [0, 4], within 4e-7. From there on erf rounds to one.
QP_INLINE vfloat erf(vfloat v) {
  const vfloat square = v * v;
  const vfloat above = polynomial(square, 1.98677913e-6f, {2.84567737e-4f, 3.88340186e-3f, 0.0531019233f, 0.19354634f, 1.12837911f});
  const vfloat below = polynomial(square, 3.74202391e-5f, {1.18558621e-3f, 0.0152073652f, 0.115350537f, 0.504858553f, 1.f});
  return square > 16.f ? with_sign_of(v, splat(1)) : v * above / below;
}

// Near zero the difference would cancel, and the Taylor series serves.
QP_INLINE vfloat tanh(vfloat v) {
  const vfloat decay = exp_below_zero(2 * minus_size(v)), square = v * v;
  const vfloat series = v * polynomial(square, 62.f / 2835, {-17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return square < 0.09f ? series : with_sign_of(v, (1 - decay) / (1 + decay));
}

// Within 1.4e-4 of erf, in half the instructions. That serves only where rounding to int8 follows.
// The polynomial passes one at 2.7, and grows from there.
QP_INLINE vfloat coarse_erf(vfloat v) {
  return clamped(v * polynomial(v * v, 6.47791706e-6f, {-2.02298805e-4f, 2.71870907e-3f, -0.0209719353f, 0.105208569f, -0.371614204f, 1.12759511f}), 1);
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
QP_INLINE vfloat maximum(vfloat a, vfloat b) { return (a > b) | (a != a) ? a : b; }
QP_INLINE vfloat minimum(vfloat a, vfloat b) { return (a < b) | (a != a) ? a : b; }
QP_INLINE vfloat relu(vfloat v) { return v < 0 ? vfloat{} : v; }
QP_INLINE vfloat exp(vfloat v) {
  const vfloat root = exp_below_zero(v > 100 ? splat(50) : v * 0.5f);
  return root * root;
}
QP_INLINE vfloat sigmoid(vfloat v) {
  const vfloat decay = exp_below_zero(minus_size(v));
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
using qp::coarse_erf, qp::erf, qp::silu, qp::tanh;
}  // namespace step

// One of the above on Inductor's vector type, which is some whole number of ours.
template <vfloat (*FUNCTION)(vfloat), class Vector>
QP_INLINE Vector on_lanes(Vector v) {
  static_assert(sizeof v % sizeof(vfloat) == 0);
  QP_UNROLL for (size_t i = 0; i < sizeof v; i += sizeof(vfloat)) store((char*)&v + i, FUNCTION(load_as<vfloat>((char*)&v + i)));
  return v;
}

}  // namespace qp
#endif
