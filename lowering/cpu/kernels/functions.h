// Inlined elementary functions, to nearly fp32's precision. torch's vectorized versions make an out-of-line call for each vector.
#ifndef QP_FUNCTIONS_H
#define QP_FUNCTIONS_H

namespace qp {

// Horner's rule. The coefficient of the highest power comes first.
QP_INLINE vfloat polynomial(vfloat x, float first, std::initializer_list<float> rest) {
  vfloat sum = splat(first);
  QP_UNROLL for (float coefficient : rest) sum = multiply_add(sum, x, splat(coefficient));
  return sum;
}

// Range reduction and a degree-6 Taylor series: within 3e-7 of exp(t) for t up to 88. NaN stays NaN.
// The result is flushed to zero for t < -64, to stay clear of denormals, which some processors multiply very slowly.
QP_INLINE vfloat exp_below_zero(vfloat t) {
  const vfloat shifted = multiply_add(t, splat(1.44269504f), splat(0x1.8p23f + 127)), exponent = shifted - (0x1.8p23f + 127);
  const vfloat r = multiply_add(exponent, splat(2.12194440e-4f), multiply_add(exponent, splat(-0.693359375f), t));
  const vfloat series = polynomial(r, 1.f / 720, {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  return t < -64.f ? vfloat{} : series * (vfloat)((vbits)shifted << 23);
}

QP_INLINE vfloat neg_abs(vfloat v) { return (vfloat)((vbits)v | 0x80000000u); }

QP_INLINE vfloat with_sign_of(vfloat v, vfloat size) { return (vfloat)((vbits)size | ((vbits)v & 0x80000000u)); }

QP_INLINE vfloat silu(vfloat v) {
  const vfloat decay = exp_below_zero(neg_abs(v));
  return (v < 0 ? v * decay : v) / (1 + decay);
}

// A minimax rational approximation for |v| <= 4, within 4e-7. Beyond that, erf rounds to +-1.
QP_INLINE vfloat erf(vfloat v) {
  const vfloat square = v * v;
  const vfloat above = polynomial(square, 1.98677913e-6f, {2.84567737e-4f, 3.88340186e-3f, 0.0531019233f, 0.19354634f, 1.12837911f});
  const vfloat below = polynomial(square, 3.74202391e-5f, {1.18558621e-3f, 0.0152073652f, 0.115350537f, 0.504858553f, 1.f});
  return square > 16.f ? with_sign_of(v, splat(1)) : v * above / below;
}

// Uses the Taylor series for |v| < 0.3, where 1 - exp(-2|v|) would lose precision by cancellation.
QP_INLINE vfloat tanh(vfloat v) {
  const vfloat decay = exp_below_zero(2 * neg_abs(v)), square = v * v;
  const vfloat series = v * polynomial(square, 62.f / 2835, {-17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return square < 0.09f ? series : with_sign_of(v, (1 - decay) / (1 + decay));
}

// Applies FUNCTION to one of Inductor's vectors, whose size is a multiple of vfloat's.
template <vfloat (*FUNCTION)(vfloat), class Vector>
QP_INLINE Vector on_lanes(Vector v) {
  static_assert(sizeof v % sizeof(vfloat) == 0);
  QP_UNROLL for (size_t i = 0; i < sizeof v; i += sizeof(vfloat)) store((char*)&v + i, FUNCTION(load_as<vfloat>((char*)&v + i)));
  return v;
}

}  // namespace qp
#endif
