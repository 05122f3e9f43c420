"""The steps of the weight program: work on weights that is taken out of a graph, so that it runs once.

A step's `compute` is called with a weight's values, the graph input that they came from, and any further inputs.
Each is a frozen dataclass, and equal ones share their results for a weight.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.runtime import ops


class Step(NamedTuple):
    """Its results are appended to the graph's inputs."""

    compute: Any
    position: int  # of the weight among the inputs
    others: tuple[int, ...]  # the positions of further inputs, which never change in place
    weight_is_offloaded: bool  # The input is then its handle.
    result_is_offloaded: bool  # of the first result
    watched: tuple[int, ...] = ()  # the positions of further inputs that may change. They come after `others`.


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Gives codes and scales, and for a head its pre-scale and mean."""

    view: tuple[int, ...]
    settings: tuple[Any, ...]  # the op's further arguments

    def __call__(self, weight: Tensor, given: Tensor, pre_scale: Tensor | None = None) -> tuple[Tensor, ...]:
        results = ops.quantize_weight(weight.detach(), self.view, *self.settings, pre_scale=pre_scale)
        return tuple(result for result in results if result.numel())


class Earlier(NamedTuple):
    """Among a `Computed`'s arguments: one of its inputs, or after those, the result of one of its calls."""

    number: int


@dataclasses.dataclass(frozen=True)
class Computed:
    """Runs a piece of a graph. It names its ops, so that it can be pickled."""

    calls: tuple[tuple[str, Any, Any, Any], ...]  # an op, its arguments and keywords, and its result's strides
    results: tuple[int, ...]

    def __call__(self, weight: Tensor, given: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        values: list[Any] = [weight, *others]
        for name, args, kwargs, strides in self.calls:
            op = operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
            args, kwargs = pytree.tree_map_only(
                Earlier, lambda earlier: values[earlier.number], (args, kwargs), lambda leaf: isinstance(leaf, Earlier)
            )
            with torch.autocast(weight.device.type, enabled=False):
                result = op(*args, **dict(kwargs))
            if strides is not None and result.stride() != strides:  # Later views count on those that were traced.
                result = result.new_empty_strided(result.shape, strides).copy_(result)
            values.append(result)
        return tuple(values[number] for number in self.results)


@dataclasses.dataclass(frozen=True)
class Fold:
    """Multiplies a vector by a pre-scale, or each row of a float layer's weight by its entry in one."""

    def __call__(self, leaf: Tensor, given: Tensor, pre_scale: Tensor) -> tuple[Tensor, ...]:
        factors = pre_scale[:, None] if leaf.dim() == 2 else pre_scale
        return (torch.mul(leaf.detach(), factors, out=torch.empty_like(leaf)),)
