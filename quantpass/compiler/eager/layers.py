"""Describes a layer to the kernels of uncompiled code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core.geometry import Geometry
from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.runtime import layers

# Takes the arguments of `Layer.compute` as one list. Each tensor is contiguous, and x may have any shape.
Kernel = Callable[[list[Any]], Sequence[Tensor]]


class Layer(NamedTuple):
    """All that a kernel needs to know, but the number of rows or images."""

    n: int
    shape: tuple[int, ...]  # of one row or image
    dtype: torch.dtype
    device: torch.device
    scheme: Scheme
    optional: tuple[bool, ...]  # which of pre_scale, mean, input_scale and the bias it has
    geometry: Geometry | None = None

    @classmethod
    def of(cls, x: Tensor, weight: QuantizedWeight, scheme: Scheme, has_bias: bool, geometry: Any = None) -> "Layer":
        optional = (*(part is not None for part in weight[2:5]), has_bias)
        shape = tuple(x.shape[1 if geometry else -1 :])
        return cls(weight.codes.shape[0], shape, x.dtype, x.device, scheme, optional, geometry)

    def compute(self, m: int, x: Tensor, codes: Tensor, scales: Tensor, *given: Tensor) -> tuple[Tensor]:
        """The definition."""
        from quantpass import lowering  # It needs Inductor, which is slow to import.

        remaining = iter(given)
        *extras, bias = (next(remaining) if present else None for present in self.optional)
        rows, weight = (
            lowering.DEVICES[self.device.type].rows(self.scheme, x.dtype),
            QuantizedWeight(codes, scales, *extras),
        )
        return (layers.linear(x, weight, bias, self.geometry, scheme=self.scheme, rows=rows),)
