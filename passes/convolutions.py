"""A decomposition that shows a convolution whose windows do not overlap as the linear layer that it is."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from quantpass.lowering import DEVICES
from quantpass.patterns.nodes import FLOATS, constant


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
    """A 1 x 1 convolution of any stride, or a patch embedding. Any other gives NotImplemented."""
    sizes: list[Any] = [constant(size) for size in weight.shape]
    kernel, axes = sizes[2:], range(2, weight.dim())
    steps = list(stride) * (len(kernel) // len(stride))
    if transposed or groups != 1 or any(padding) or None in sizes or x.dim() != weight.dim() or x.dtype not in FLOATS:
        return NotImplemented
    if set(dilation) != {1} or any(size not in (1, step) for size, step in zip(kernel, steps, strict=True)):
        return NotImplemented
    if x.device.type not in DEVICES or not DEVICES[x.device.type].gains(sizes[0], math.prod(sizes[1:])):
        return NotImplemented
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    for axis, size, step in reversed(list(zip(axes, kernel, steps, strict=True))):
        end = x.shape[axis] // size * size
        x = x[(slice(None),) * axis + (slice(0, end, step if size == 1 else 1),)].unflatten(axis, (-1, size))
    # x is now [batch, channel, row, within the row, column, within the column]. Its patches follow the weight's layout.
    places, within = list(range(2, x.dim(), 2)), list(range(3, x.dim(), 2))
    if weight.is_contiguous():
        x = x.permute(0, *places, 1, *within)
    else:
        x, weight = x.permute(0, *places, *within, 1), weight.movedim(1, -1)
    y = F.linear(x.flatten(len(places) + 1), weight.flatten(1), bias)
    return y.movedim(-1, 1).contiguous(memory_format=formats.pop() if formats else torch.contiguous_format)
