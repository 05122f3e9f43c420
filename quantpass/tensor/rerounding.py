"""Requantizes a stored weight after an edit, and limits the rounding error of repeated edits.

An edited weight is widened to 8 bits. Rounding to the nearest level would drop any change of under half a step, so
changed values are rounded stochastically, which is unbiased.
"""

import math

import torch
from torch import Tensor

from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.formats import INT8, Foreign, Format, Grouped, Stepped
from quantpass.core.layouts import WeightLayout
from quantpass.errors import WeightError
from quantpass.recipe import Scheme
from quantpass.tensor.contents import Contents


def check(values: Tensor, layout: WeightLayout) -> None:
    if values.is_floating_point() and values.itemsize == 1:
        raise WeightError("A quantized weight has 8 bits already, and cannot be cast to FP8. Drop layerwise casting.")
    if not layout.fits(values.shape) or not values.is_floating_point() or not numerics.is_finite(values):
        raise WeightError(
            "A quantized weight can hold only finite floats, with as many axes as before. It was left as it was."
        )


def wider(scheme: Scheme) -> Scheme:
    """What a weight is stored as once it has been changed: 8 bits, with a scale for each row."""
    if isinstance(scheme.format, Foreign):  # The rotation does what its groups did.
        scheme = scheme.weight_only()._replace(rotate=True)
    return scheme._replace(dtype=INT8.name if isinstance(scheme.format, Grouped) else scheme.dtype, weight_scale="row")


def widened(old: Contents) -> Contents:
    """It has the same values, unless they were in another tool's groups."""
    format, parts = old.scheme.format, old.parts
    if isinstance(format, Foreign):
        return requantized(old, old.values(), wider(old.scheme))
    codes = format.decode(parts.codes).to(INT8.storage) if isinstance(format, Stepped) else parts.codes
    return old.with_parts(parts._replace(codes=codes), scheme=wider(old.scheme))


def requantized(like: Contents, values: Tensor, scheme: Scheme | None = None) -> Contents:
    """As `quantize_` would store `values`, given the vectors that calibration gave `like`."""
    check(values, like.layout)
    if like.deferred is not None:
        return Contents.quantized(values, like.deferred)
    _, _, pre_scale, mean, input_scale, _ = like.parts
    # A head's pre-scale is measured again, unless a static scale was fitted to the old one.
    keeps = mean is None or input_scale is not None
    choice = Choice(scheme or like.scheme, like.layout, centred=mean is not None)
    return Contents.quantized(values, choice, (pre_scale if keeps else None, input_scale))


def row_factors(before: Tensor, after: Tensor) -> Tensor:
    """The multiple of each old row that is nearest to the new one. It is NaN for a row of zeros."""
    return ((before * after).sum(1, dtype=torch.float64) / before.square().sum(1, dtype=torch.float64)).float()


def with_scaled_rows(old: Contents, factors: Tensor, rows: Tensor) -> Contents:
    if not rows.any():
        return old
    parts = old.parts._replace(scales=torch.where(rows, old.parts.scales * factors, old.parts.scales))
    return old.with_parts(parts, scheme=old.scheme._replace(weight_scale="row"))


def with_new_rows(old: Contents, values: Tensor, rows: Tensor) -> Contents:
    """For marked rows that owe nothing to the old ones, and so keep the format. There may be more or fewer rows."""
    if rows.all():
        return requantized(old, values)
    if not _has_independent_rows(old):
        return requantized(old, values, wider(old.scheme))
    scheme, (codes, scales, pre_scale, mean, _, order) = old.scheme._replace(weight_scale="row"), old.parts
    kept = torch.arange(len(rows), device=codes.device).clamp_max(len(codes) - 1)
    codes, scales, new = codes[kept], scales[kept], old.layout.matrix(values)[rows].float()
    if len(new):
        prepared = (new if mean is None else new - mean)[:, slice(None) if order is None else order]
        made = numerics.quantize_weight(prepared, *scheme.weight_settings, pre_scale)
        codes[rows], scales[rows] = made.codes, made.scales if mean is None else made.scales * new.any(1)
    return old.with_parts(old.parts._replace(codes=codes, scales=scales), scheme=scheme)


def with_changed_rows(
    old: Contents, values: Tensor, rows: Tensor, before: Tensor, factors: Tensor, turn: int, is_replaced: bool
) -> Contents:
    """For marked rows that were made from `before`. `turn` counts the changes, so that each draws other chances."""
    if isinstance(old.scheme.format, Foreign) or not _has_independent_rows(old):
        return requantized(old, values, wider(old.scheme))
    wide, after = widened(old), old.layout.matrix(values).float()
    format, (codes, scales, pre_scale, *_) = wide.scheme.format, wide.parts
    # Each row is first scaled as a whole, so that only the rest of its change is rounded.
    rest, scales = after - factors[:, None] * before, scales * factors
    rest = numerics.transform(rest if pre_scale is None else rest / pre_scale, wide.scheme.rotate)
    levels = format.decode(codes) + rest / scales[:, None]
    if is_replaced and rows.all() and not _lie_near_codes(levels.nan_to_num(0.5, 0.5, 0.5), format):
        return _from_other_floats(old, values)
    fits = ((levels - format.clamp(levels)).abs() <= format.spacing(levels)).all(1) & (scales > 0) & after.any(1)
    changed = with_new_rows(wide, values, rows & ~fits)
    if (rows := rows & fits).any():
        seed = turn + int(codes[rows].view(torch.uint8).sum())
        changed.parts.codes[rows], changed.parts.scales[rows] = _by_chance(levels[rows], format, seed), scales[rows]
    return changed


def _has_independent_rows(contents: Contents) -> bool:
    """Where a column's pre-scale is zero, no row can differ from the others."""
    return contents.parts.pre_scale is None or bool(contents.parts.pre_scale.all())


def _lie_near_codes(levels: Tensor, format: Format) -> bool:
    """Whether they are nearer than chance explains. Nearest rounding would lose twice this cosine of their change."""
    weights = (spacing := format.spacing(levels)).square()
    cosines = (weights * torch.cos(2 * math.pi * levels / spacing)).sum()
    return bool(cosines > 0.01 * weights.sum() + 2 * weights.norm())


def _from_other_floats(old: Contents, values: Tensor) -> Contents:
    """For values that fall anywhere between the codes, such as the float model's, or those after a strong merge."""
    again = requantized(old, values)
    if all(map(torch.equal, again.parts[:2], old.parts[:2])):
        return old
    return requantized(old, values, wider(old.scheme)) if isinstance(old.scheme.format, Grouped) else again


def _by_chance(levels: Tensor, format: Format, seed: int) -> Tensor:
    """The chances are drawn on the host, so every device and every rank gets the same codes."""
    generator, spacing = torch.Generator("cpu").manual_seed(seed), format.spacing(levels)
    chances = torch.rand(levels.shape, generator=generator, device="cpu", dtype=levels.dtype).to(levels.device)
    below = (steps := levels / spacing).floor()
    return format.clamp((below + (chances < steps - below)) * spacing).to(format.element).view(format.storage)
