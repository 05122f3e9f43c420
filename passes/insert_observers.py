"""Shows each layer's input to a function, for calibration. It runs after `decide`, in place of the other passes."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from quantpass.core.layouts import WeightLayout
from quantpass.graph.unit import Unit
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
    groups: dict[tuple[fx.Node, Any], list[Any]] = collections.defaultdict(list)
    for linear in (each.linear for each in unit.decisions if each.choice.scheme):
        is_plain = _form(linear) is None
        groups[shared_source(linear.input) if is_plain else linear.input, _form(linear)].append(linear)
    sites = {
        key: None if key[1] else match_producer(key[0], [linear.node for linear in linears], unit.is_constant)
        for key, linears in groups.items()
    }
    for (x, form), linears in groups.items():
        readers = [Reader(linear.layout_in(value(linear.base)), linear.weight.uses) for linear in linears]

        def observer(
            x: Any, whole: Any, weights: Any, producers: Any, readers: Any = readers, first: Any = linears[0]
        ) -> None:
            rows = first.weight.rows(x.mT if first.weight_first else x)
            grid = () if first.weight.rows_key else (rows if first.weight_first else whole).shape[:-1]
            observe(rows, grid, weights, readers, producers)

        with unit.graph.inserting_before(linears[0].node):
            producers = [leaf.input for leaf in sites[x, form] or ()]
            unit.graph.call_function(observer, (x, _unflattened(x), [linear.root for linear in linears], producers))
    unit.module.recompile()


def _form(linear: Any) -> Any:
    """Equal for layers that find the same rows in one input. It is None if they are along its last axis."""
    key = linear.weight.rows_key
    return (linear.weight_first, key) if linear.weight_first or key else None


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
