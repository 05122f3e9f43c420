"""A stack of weights of which each row of the input meets one, as in a mixture of experts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from quantpass.core.layouts import STACKS, WeightLayout
from quantpass.patterns.nodes import aten, equal, is_call, same_shape, source, value
from quantpass.patterns.weight import WeightView, view_chain, view_of, without_copies

# By name, since transformers registers the second, for the types that torch's own cannot compile.
GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


@dataclasses.dataclass(frozen=True)
class Experts(WeightView):
    """A stack, seen as [E, N, K]. With neither `ends` nor `ids`, each batch item has its own expert."""

    ends: fx.Node | None = None  # the row at which each expert's run ends
    ids: fx.Node | None = None  # the expert of each batch item
    rows_key = "experts"

    @property
    def sizes(self) -> tuple[int, int]:
        return self.shape[1], self.shape[2]

    def is_all_of(self, stored: torch.Tensor) -> bool:
        is_sized = same_shape(stored.shape, self.layout.sizes(self.shape))
        return is_sized and view_of(stored.unflatten(0, (self.shape[0], -1)), stored) == self.view

    def layout_in(self, parameter: torch.Tensor) -> WeightLayout | None:
        ways = zip(STACKS, (parameter, parameter.mT), strict=True) if parameter.dim() == 3 else ()
        return next((layout for layout, stack in ways if view_of(stack, parameter) == self.view), None)


def match_experts(
    node: fx.Node, operand: Any, is_base: Callable[[fx.Node], bool], k_axis: int
) -> tuple[Experts, fx.Node] | None:
    """The stack, and the node that it is a view of."""
    ends: Any = None
    chain, ids = view_chain(operand), None
    if str(node.target) in GROUPED:
        x, _, ends, *others = *node.args, *node.kwargs.values(), None
        if ends is None or any(other is not None for other in others) or k_axis != -2 or value(x).dim() != 2:
            return None
    elif is_call(picked := chain[0], aten.index.Tensor, aten.index_select.default):
        indices: Any = (
            picked.args[1] if picked.target is aten.index.Tensor else [picked.args[2]] if picked.args[1] == 0 else []
        )
        swapped = _is_transposed(without_copies(chain), value(picked))
        if len(indices) != 1 or value(indices[0]).dim() != 1 or value(indices[0]).itemsize < 4 or swapped is None:
            return None
        chain, ids, k_axis = view_chain(source(picked)), indices[0], -3 - k_axis if swapped else k_axis
    stack, base = without_copies(chain) if is_base(chain[0]) else None, chain[0]
    if stack is None or stack.dim() != 3:
        return None
    view = view_of(stack if k_axis == -1 else stack.mT, value(base))
    is_repeated = view is not None and view[0] > 1 and not view[3]
    return (Experts(view, STACKS[0], ends=ends, ids=ids), base) if view and view[0] and not is_repeated else None


def _is_transposed(view: torch.Tensor | None, stack: torch.Tensor) -> bool | None:
    """None if the view is neither the stack nor its matrices transposed."""
    for swapped, other in enumerate((stack, stack.mT) if view is not None and stack.dim() == 3 else ()):
        assert view is not None
        steps = zip(other.shape, view.stride(), other.stride(), strict=False)
        if same_shape(view.shape, other.shape) and all(equal(size, 1) or equal(a, b) for size, a, b in steps):
            return bool(swapped)
    return None
