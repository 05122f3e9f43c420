"""Writes to a stored weight: its values are changed in fp32, and the changed rows are quantized again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import is_finite
from quantpass.errors import WeightError
from quantpass.tensor import edits
from quantpass.tensor.contents import Contents

aten = torch.ops.aten
# In-place ops whose result does not depend on the values that were there.
_OVERWRITES = {aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_}
_OVERWRITES |= {aten.index_put_, aten._index_put_impl_, aten.index_copy_, aten.index_fill_}


def write_in_place(contents: Contents, op: Any, target: Tensor, apply: Callable[[Tensor], Any], arguments: Any) -> None:
    """`apply` runs the in-place `op` on a plain view of the values that `target` shows. `arguments` are by name."""
    before = contents.matrix()
    values = contents.layout.parameter(before, contents.shape).clone(memory_format=torch.contiguous_format)
    apply(values.as_strided(target.shape, target.stride(), target.storage_offset()))
    after = contents.layout.matrix(values)
    overwrites = op.overloadpacket in _OVERWRITES and not arguments.get("accumulate")
    # Values that were read from this weight and written back have been rounded to its dtype, and are no change.
    is_new = (after != before) & (after != before.to(target.dtype)) if overwrites else after != before
    if not (rows := is_new.any(1)).any():
        return
    changed = _with_rows(contents, after, rows) or requantized(contents, values)
    is_copy = op is aten.copy_.default and target.numel() == values.numel()
    # A row that keeps most of its values is rounded a second time, even if the rest are overwritten.
    if not is_copy and not (overwrites and is_new[rows].float().mean() > 0.5):
        _record(contents, changed, before, after)
        if changed.edits is not None:
            changed.edits = edits.counted(changed.edits, before[rows], after[rows], changed.matrix()[rows])
    elif is_copy and not isinstance(target, nn.Parameter):  # peft merges by copying into `.data`.
        _record_if_near(contents, changed, before, after)
    elif contents.edits is not None and not rows.all():  # Undoing the earlier changes must not undo this one.
        _record(contents, changed, before, after)
    contents.replace(changed.parts, changed.edits)


def assigned(contents: Contents, values: Tensor) -> Contents:
    """The new contents after `weight.data = values`. If rows are added or dropped, the others keep their codes."""
    changed, old = requantized(contents, values), contents.parts.codes
    after = contents.layout.matrix(values).detach()
    is_reshaped = contents.sizes != changed.sizes or contents.k != changed.k
    if contents.deferred is not None or is_reshaped or after.device != old.device:
        return changed
    before, common = contents.matrix(), min(len(old), len(after))
    if len(old) == len(after):
        _record_if_near(contents, changed, before, after.float())
        return changed
    rows = torch.ones(len(after), dtype=torch.bool, device=old.device)
    rows[:common] = (after[:common] != before[:common].to(after.dtype)).any(1)
    return _with_rows(contents, after, rows) or changed


def _with_rows(contents: Contents, matrix: Tensor, rows: Tensor) -> Contents | None:
    """Contents for a new [N, K] matrix, in which only the marked rows are quantized again.

    It is None if the whole must be: all rows are marked, they share a scale, or a column's pre-scale is zero.
    """
    codes, scales, pre_scale, mean, _, order = contents.parts
    is_independent = contents.scheme.weight_scale == "row" and (pre_scale is None or bool(pre_scale.all()))
    if contents.deferred is not None or rows.all() or not is_independent or order is not None:
        return None
    _check(matrix, WeightLayout.PLAIN)
    values, kept = matrix[rows].float(), torch.arange(len(matrix), device=codes.device).clamp_max(len(codes) - 1)
    codes, scales = codes[kept], scales[kept]
    if len(values):
        new = numerics.quantize_weight(
            values if mean is None else values - mean, *contents.scheme.weight_settings, pre_scale
        )
        codes[rows], scales[rows] = new.codes, new.scales if mean is None else new.scales * values.any(1)
    return contents.with_parts(contents.parts._replace(codes=codes, scales=scales))


def _record_if_near(contents: Contents, changed: Contents, before: Tensor, after: Tensor) -> None:
    """New values that are near the old ones were probably made from them, so the change may be undone later."""
    if contents.deferred is None and (after - before).norm() < before.norm():
        _record(contents, changed, before, after)


def _record(contents: Contents, changed: Contents, before: Tensor, after: Tensor) -> None:
    """Notes this change in `changed`. If it undoes all earlier changes, `changed` gets the original codes instead."""
    record, is_undone = edits.recorded(contents.edits, contents.parts, before, after)
    if is_undone:
        changed.replace(record.base.each(lambda part: part.to(after.device)))
    else:
        changed.edits = record


def _check(values: Tensor, layout: WeightLayout) -> None:
    if values.is_floating_point() and values.itemsize == 1:
        raise WeightError("A quantized weight has 8 bits already, and cannot be cast to FP8. Drop layerwise casting.")
    if not layout.fits(values.shape) or not values.is_floating_point() or not is_finite(values):
        raise WeightError(
            "A quantized weight can hold only finite floats, with as many axes as before. It was left as it was."
        )


def requantized(like: Contents, values: Tensor) -> Contents:
    _check(values, like.layout)
    if like.deferred is not None:
        return Contents.quantized(values, like.deferred)
    _, _, pre_scale, mean, input_scale, _ = like.parts
    # Calibrated vectors stay. A head's pre-scale is measured again, unless a static scale was fitted to the old one.
    keeps = mean is None or input_scale is not None
    choice = Choice(like.scheme, like.layout, centred=mean is not None)
    return Contents.quantized(values, choice, (pre_scale if keeps else None, input_scale))
