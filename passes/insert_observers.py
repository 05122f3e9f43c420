"""Shows each layer's input to a function, for calibration. It runs after `decide`, in place of the other passes."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from quantpass.core.layouts import WeightLayout
from quantpass.graph.unit import Unit
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import RESHAPES, aten, equal, is_call, source, value
from quantpass.patterns.producer import match_producer, shared_source


class Reader(NamedTuple):
    """How one matmul uses its parameter."""

    layout: WeightLayout | None  # None unless it takes whole rows, which lets one pre-scale serve all its uses
    outputs: int


def insert_observers(unit: Unit, observe: Callable[..., None]) -> None:
    """`observe(x, grid, weights, readers, producers)` runs once for each input, with all the layers that read it.

    `grid` is the shape of the rows before any flattening.
    """
    groups: dict[tuple[fx.Node, bool], list[Linear]] = collections.defaultdict(list)
    for linear in (each.linear for each in unit.decisions if each.choice.scheme and each.linear.is_matrix):
        groups[linear.input if linear.weight_first else shared_source(linear.input), linear.weight_first].append(linear)
    sites = {
        key: None if key[1] else match_producer(key[0], [linear.node for linear in linears], unit.is_constant)
        for key, linears in groups.items()
    }
    for (x, weight_first), linears in groups.items():
        readers = [Reader(_layout(linear), linear.window.n) for linear in linears if linear.window]

        def observer(x: Any, whole: Any, weights: Any, producers: Any, readers: list[Reader] = readers) -> None:
            observe(x, whole.shape[:-1], weights, readers, producers)

        with unit.graph.inserting_before(linears[0].node):
            rows = unit.graph.call_function(aten.transpose.int, (x, -1, -2)) if weight_first else x
            producers = [leaf.input for leaf in sites[x, weight_first] or ()]
            unit.graph.call_function(
                observer,
                (rows, rows if weight_first else _unflattened(x), [linear.root for linear in linears], producers),
            )
    unit.module.recompile()


def _unflattened(x: fx.Node) -> fx.Node:
    """The nearest tensor with more axes whose rows these are, or else x. Rows that were gathered have no order."""
    waiting, seen = [x], {x}
    while waiting and value(x).dim() == 2:
        node = waiting.pop(0)
        if is_call(node, *RESHAPES) and value(source(node)).dim() > 2:
            if equal(value(source(node)).shape[-1], value(node).shape[-1]):
                return source(node)
        elif not is_call(node, aten.index.Tensor, aten.permute.default):
            matrices = [each for each in node.all_input_nodes if getattr(value(each), "ndim", 0) == 2]
            waiting += [
                each for each in matrices if each not in seen and equal(value(each).shape[0], value(x).shape[0])
            ]
            seen.update(waiting)
    return x


def _layout(linear: Linear) -> WeightLayout | None:
    weight = value(linear.base)
    return linear.window.layout_in(weight) if linear.window is not None and linear.stored is None else None
