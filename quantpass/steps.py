"""The steps of the weight program. Each is a value, and equal steps on one weight share their results.

A step gets a weight's values, the graph input that they came from, and any further inputs.
"""

import dataclasses

import torch
from torch import Tensor

from quantpass import names, numerics, ops
from quantpass.recipe import Recipe, Scheme
from quantpass.statistics import another_model


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Codes and scales, and for a head its pre-scale and mean."""

    window: tuple[int, ...]
    rotate: bool
    per_row: bool
    dtype: torch.dtype

    def __call__(self, weight: Tensor, given: Tensor, pre_scale: Tensor | None = None) -> tuple[Tensor, ...]:
        results = ops.quantize_weight(weight.detach(), self.window, self.rotate, self.per_row, pre_scale, self.dtype)
        return tuple(result for result in results if result.numel())


@dataclasses.dataclass(frozen=True)
class QuantizeExperts:
    """The codes and the scales of a stack of windows, one below another."""

    window: tuple[int, ...]
    count: int
    stride: int
    scheme: Scheme

    def __call__(self, weight: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        n, k, down, across, offset = self.window
        stack = weight.detach().as_strided(
            (self.count, n, k), (self.stride, down, across), weight.storage_offset() + offset
        )
        settings = self.scheme.rotate, self.scheme.weight_scale == "row", None, numerics.CODE_TYPES[self.scheme.dtype]
        parts = [numerics.quantize_weight(matrix, *settings, centre=False) for matrix in stack]
        return torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])


@dataclasses.dataclass(frozen=True)
class LookUp:
    """A weight's pre-scale and input scale, where it has them.

    A graph can serve many layers. So this goes by the weight that arrives, and checks that it is the calibrated one.
    """

    recipe: Recipe

    def __call__(self, weight: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        # `decide` has checked the settings of the layer that reads it. A tied embedding's may differ.
        layers = [names.layer_of(name) for name in names.full_names(given)]
        known = self.recipe.calibration.layers if self.recipe.calibration else {}
        found = [(layer, statistics) for layer in layers if (statistics := known.get(layer))]
        if not found:
            raise another_model("a weight of this graph has none of its names")
        layer, statistics = found[0]
        statistics.check(layer, weight)
        vectors = (statistics.input.pre_scale, statistics.input.input_scale)
        return tuple(vector.to(weight.device) for vector in vectors if vector is not None)


@dataclasses.dataclass(frozen=True)
class Fold:
    """A vector times a pre-scale, or each row of a float layer's weight times its entry."""

    def __call__(self, leaf: Tensor, given: Tensor, pre_scale: Tensor) -> tuple[Tensor, ...]:
        factors = pre_scale[:, None] if leaf.dim() == 2 else pre_scale
        return (torch.mul(leaf.detach(), factors, out=torch.empty_like(leaf)),)
