"""Restores a stored weight's original codes when its edits cancel out, as after a LoRA is unmerged.

An edited weight keeps its original codes, and a few random projections of the sum of all its edits. When the
projections return to zero, within rounding error, the edits count as undone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme

_PROJECTIONS = 16


class Edits(NamedTuple):
    base: QuantizedWeight  # the codes before any change, in host memory
    scheme: Scheme  # of those codes
    added: Tensor  # [N, _PROJECTIONS]
    slack: Tensor  # [N]: how much of that may be only the rounding of floats
    changes: int = 0
    is_undone: bool = False


def recorded(contents: Any, before: Tensor, after: Tensor, read_as: torch.dtype | None) -> Edits:
    """The weight's record with one more change of its [N, K] values. With `read_as`, `after` was made elsewhere."""
    step = _projected(after - before)
    size = torch.maximum(before.norm(dim=1), after.norm(dim=1)).cpu() * _PROJECTIONS**0.5
    slack = size * max(torch.finfo(read_as or before.dtype).eps, 2.0**-21)
    if (edits := contents.edits) is None:
        return Edits(contents.parts.each(Tensor.cpu), contents.scheme, step, slack)
    added, slack = edits.added + step, edits.slack + slack
    # Values that were computed from the rounded weight, as DoRA's are, carry a share of its error. And peft may
    # round a change to bf16 on one way only.
    is_small = added.norm(dim=1) <= slack + step.norm(dim=1) / (8 if read_as else 128)
    is_undone = bool(is_small.all() and added.norm() < edits.added.norm())
    return edits._replace(added=added, slack=slack, changes=edits.changes + 1, is_undone=is_undone)


def _projected(values: Tensor) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    directions = torch.randn(values.shape[1], _PROJECTIONS, generator=generator, device="cpu", dtype=values.dtype)
    with torch.autocast(values.device.type, enabled=False):
        return (values @ directions.to(values.device)).cpu()
