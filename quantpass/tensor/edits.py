"""Keeps changes to a stored weight from wearing it down, or from being lost.

Each change rounds the weight again. So a changed weight keeps its earlier codes, and a few random projections of
all that has been added since. When those come back to zero, as after a LoRA is unmerged, so do the codes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantpass.core.numerics import QuantizedWeight
from quantpass.errors import WeightError

# After this many further roundings, a weight has three times the error of its first.
MOST_CHANGES = 8
_PROJECTIONS = 16
# The share of a row that an undone change may leave behind. It allows for a weight that was read as bf16.
_LEFT_OVER = 2.0**-7
_REMEDY = "Change the float model and quantize that, or skip this layer in the recipe. It was left as it was."


class Edits(NamedTuple):
    base: QuantizedWeight  # the codes before any change, in host memory
    added: Tensor  # [N, _PROJECTIONS]
    changes: int  # how many were made in place; assignments do not count


def recorded(edits: Edits | None, parts: QuantizedWeight, before: Tensor, after: Tensor) -> tuple[Edits, bool]:
    """Adds a change of the [N, K] values to the record. Also returns whether it undoes all earlier changes."""
    step = _projected(after - before)
    if edits is None:
        return Edits(parts.each(Tensor.cpu), step, 0), False
    added = edits.added + step
    is_small = added.norm(dim=1) <= _LEFT_OVER * _projected(after).norm(dim=1) + 1e-5 * step.norm(dim=1)
    return edits._replace(added=added), bool(added.norm() < step.norm() / 4 and is_small.all())


def counted(edits: Edits, before: Tensor, wanted: Tensor, rounded: Tensor) -> Edits:
    """Counts a change in place. Raises if rounding takes most of it away, or if the roundings add up to too much."""
    change = wanted - before
    if ((rounded - before) * change).sum() < change.square().sum() / 2:
        raise WeightError(
            "This change to a quantized weight is smaller than its codes can hold, and would be rounded away, as an "
            f"optimizer's steps or a weak adapter's merge are. {_REMEDY}"
        )
    if edits.changes == MOST_CHANGES:
        raise WeightError(
            f"A quantized weight takes {MOST_CHANGES} changes in place, since each rounds it again. {_REMEDY}"
        )
    return edits._replace(changes=edits.changes + 1)


def refuse_training(weight: Tensor) -> None:
    if weight.requires_grad and weight.is_leaf and weight.grad is not None:
        raise WeightError(f"A quantized weight cannot be trained, since its steps would be rounded away. {_REMEDY}")


def _projected(values: Tensor) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    directions = torch.randn(values.shape[1], _PROJECTIONS, generator=generator, device="cpu", dtype=values.dtype)
    with torch.autocast(values.device.type, enabled=False):
        return (values @ directions.to(values.device)).cpu()
