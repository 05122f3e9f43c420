"""Writes to a stored weight: its values are changed in fp32, and quantized again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantpass.choices import Choice
from quantpass.core.numerics import is_finite
from quantpass.errors import WeightError
from quantpass.tensor import edits
from quantpass.tensor.contents import Contents

aten = torch.ops.aten
# In-place ops whose result does not depend on the values that were there.
_OVERWRITES = (aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_)


def write_in_place(contents: Contents, op: Any, apply: Callable[[Tensor], Any], is_parameter: bool) -> None:
    """`apply` runs the in-place `op` on the [N, K] values. `is_parameter` is False for a write through `.data`."""
    before = contents.matrix()
    apply(after := before.clone())
    changed = _requantized(contents, contents.layout.matrix(after))
    if op.overloadpacket not in _OVERWRITES:
        if torch.equal(before, after):
            return
        _record(contents, changed, before, after)
        if changed.edits is not None:
            changed.edits = edits.counted(changed.edits, before, after, changed.matrix())
    elif not is_parameter:  # peft merges by copying into `.data`. load_state_dict copies into the parameter.
        _record_if_near(contents, changed, before, after)
    contents.replace(changed.parts, changed.edits)


def assigned(contents: Contents, values: Tensor) -> Contents:
    """The new contents after `weight.data = values`."""
    changed = _requantized(contents, values)
    if contents.deferred is None and (values.shape, values.device) == (contents.shape, contents.parts.codes.device):
        _record_if_near(contents, changed, contents.matrix(), contents.layout.matrix(values).detach().float())
    return changed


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


def _requantized(like: Contents, values: Tensor) -> Contents:
    if values.is_floating_point() and values.itemsize == 1:
        raise WeightError("A quantized weight has 8 bits already, and cannot be cast to FP8. Drop layerwise casting.")
    if values.dim() != 2 or not values.is_floating_point() or not is_finite(values):
        raise WeightError("A quantized weight can hold only a matrix of finite floats. It was left as it was.")
    if like.deferred is not None:
        return Contents.quantized(values, like.deferred)
    _, _, pre_scale, mean, input_scale = like.parts
    # Calibrated vectors stay. A head's pre-scale is measured again, unless a static scale was fitted to the old one.
    keeps = mean is None or input_scale is not None
    choice = Choice(like.scheme, like.layout, centred=mean is not None)
    return Contents.quantized(values, choice, (pre_scale if keeps else None, input_scale))
