"""A decomposition that shows a convolution as the linear layer that it is, where its windows are cheap to lay out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from quantpass.core.formats import FLOATS
from quantpass.lowering import DEVICES
from quantpass.patterns.nodes import constant
from quantpass.plan import is_large_enough

# Overlapping windows must be copied. That pays for the short, wide 1-D stems of speech transformers.
_STEM_KERNEL, _STEM_CHANNELS = 3, 256


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """NotImplemented leaves the convolution as it is."""
    sizes: list[Any] = [constant(size) for size in weight.shape]
    if transposed or groups != 1 or set(dilation) != {1} or None in sizes or x.dim() != weight.dim():
        return NotImplemented
    if x.device.type not in DEVICES or x.dtype not in FLOATS or not is_large_enough(sizes[0], math.prod(sizes[1:])):
        return NotImplemented
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    if torch.channels_last_3d in formats:
        return NotImplemented  # The layout that torch gives the result then depends on the sizes.
    kernel = sizes[2:]
    steps = list(stride) * (len(kernel) // len(stride))
    if not any(padding) and all(size in (1, step) for size, step in zip(kernel, steps, strict=True)):
        x = _patches(x, kernel, steps)
    elif kernel == [_STEM_KERNEL] and sizes[1] >= _STEM_CHANNELS:
        x = _short_windows(F.pad(x, (padding[0], padding[0])), steps[0])
    else:
        return NotImplemented
    # The values of a window follow the weight's own layout, so that flattening it is a view.
    places, within = list(range(2, x.dim(), 2)), list(range(3, x.dim(), 2))
    if weight.is_contiguous():
        x = x.permute(0, *places, 1, *within)
    else:
        x, weight = x.permute(0, *places, *within, 1), weight.movedim(1, -1)
    y = F.linear(x.flatten(len(places) + 1), weight.flatten(1), bias)
    return y.movedim(-1, 1).contiguous(memory_format=formats.pop() if formats else torch.contiguous_format)


def _patches(x: Tensor, kernel: Sequence[int], steps: Sequence[int]) -> Tensor:
    """As [batch, channel, row, within the row, column, within the column], for any number of axes."""
    for axis, (size, step) in reversed(list(enumerate(zip(kernel, steps, strict=True), 2))):
        kept = slice(0, x.shape[axis] // size * size, step if size == 1 else 1)
        x = x[(slice(None),) * axis + (kept,)].unflatten(axis, (-1, size))
    return x


def _short_windows(x: Tensor, step: int) -> Tensor:
    starts = x.shape[2] - _STEM_KERNEL + 1
    return torch.stack([x[:, :, offset : offset + starts : step] for offset in range(_STEM_KERNEL)], 3)
