"""Describes a layer to the kernels of uncompiled code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.runtime import ops

# Takes the arguments of `Layer.compute` as one list. Each tensor is contiguous, and x may have any shape.
Kernel = Callable[[list[Any]], Sequence[Tensor]]


class Layer(NamedTuple):
    """All that a kernel needs to know, but the number of rows."""

    n: int
    k: int
    dtype: torch.dtype
    device: torch.device
    scheme: Scheme
    optional: tuple[bool, ...]  # which of pre_scale, mean, input_scale and the bias it has

    def compute(self, m: int, x: Tensor, codes: Tensor, scales: Tensor, *given: Tensor) -> tuple[Tensor]:
        """The definition."""
        from quantpass import lowering  # It needs Inductor, which is slow to import.

        remaining = iter(given)
        *extras, bias = (next(remaining) if present else None for present in self.optional)
        rows = lowering.DEVICES[self.device.type].rows(self.scheme, x.dtype)
        return (ops.linear(x, QuantizedWeight(codes, scales, *extras), self.scheme, bias, rows),)
