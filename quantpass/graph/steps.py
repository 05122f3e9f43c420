"""The steps of the weight program: work on weights that is taken out of a graph, so that it runs once.

A step's `compute` is called with a weight's values, the graph input that they came from, and any further inputs.
Each is a frozen dataclass, and equal ones share their results for a weight.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core import numerics
from quantpass.recipe import Scheme
from quantpass.runtime import ops


class Step(NamedTuple):
    """Its results are appended to the graph's inputs."""

    compute: Any
    position: int  # of the weight among the inputs
    others: tuple[int, ...]  # the positions of further inputs, which never change in place
    weight_is_offloaded: bool  # The input is then its handle.
    result_is_offloaded: bool  # of the first result


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Gives codes and scales, and for a head its pre-scale and mean."""

    window: tuple[int, ...]
    settings: tuple[Any, ...]  # the op's further arguments

    def __call__(self, weight: Tensor, given: Tensor, pre_scale: Tensor | None = None) -> tuple[Tensor, ...]:
        results = ops.quantize_weight(weight.detach(), self.window, *self.settings, pre_scale)
        return tuple(result for result in results if result.numel())


@dataclasses.dataclass(frozen=True)
class QuantizeExperts:
    """Gives the codes and the scales of `count` windows that lie `stride` apart, one below another."""

    window: tuple[int, ...]
    count: int
    stride: int
    scheme: Scheme

    def __call__(self, weight: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        n, k, down, across, offset = self.window
        sizes, strides = (self.count, n, k), (self.stride, down, across)
        stack = weight.detach().as_strided(sizes, strides, weight.storage_offset() + offset)
        parts = [numerics.quantize_weight(matrix, *self.scheme.weight_settings) for matrix in stack]
        return torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])


@dataclasses.dataclass(frozen=True)
class Fold:
    """Multiplies a vector by a pre-scale, or each row of a float layer's weight by its entry in one."""

    def __call__(self, leaf: Tensor, given: Tensor, pre_scale: Tensor) -> tuple[Tensor, ...]:
        factors = pre_scale[:, None] if leaf.dim() == 2 else pre_scale
        return (torch.mul(leaf.detach(), factors, out=torch.empty_like(leaf)),)
