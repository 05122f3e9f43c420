"""Takes work on the model's own tensors out of a graph, as a step of the weight program."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from quantpass.graph.steps import Computed, Earlier
from quantpass.graph.unit import Unit
from quantpass.patterns.constants import match_constant
from quantpass.patterns.nodes import constant, is_view, value


def can_hoist(unit: Unit, node: Any) -> bool:
    """FSDP refills a sharded tensor for each call, so nothing that is made from one would last."""

    def lasts(given: fx.Node) -> bool:
        return unit.is_constant(given) and (given not in unit.origins or unit.origins[given].kind != "sharded")

    return match_constant(node, lasts) is not None


def hoist(unit: Unit, results: Sequence[fx.Node]) -> None:
    """Each result must be a tensor of its own, and pass `can_hoist`."""
    nodes = sorted({node for result in results for node in match_constant(result, unit.is_constant) or ()})
    calls = [node for node in nodes if node.op != "placeholder"]
    largest, *rest = sorted((node for node in nodes if node.op == "placeholder"), key=lambda node: -value(node).numel())
    others, watched = ([node for node in rest if (node in unit.origins) == changes] for changes in (False, True))
    numbers = {node: number for number, node in enumerate((largest, *others, *watched, *calls))}

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        return Earlier(numbers[argument]) if isinstance(argument, fx.Node) else argument

    def call(node: fx.Node) -> tuple[str, Any, Any, Any]:
        has_strides = isinstance(value(node), Tensor) and not is_view(node)
        strides = tuple(map(constant, value(node).stride())) if has_strides else None
        name = "getitem" if node.target is operator.getitem else str(node.target)
        return name, plain(node.args), plain(tuple(node.kwargs.items())), strides

    step = Computed(tuple(map(call, calls)), tuple(numbers[result] for result in results))
    blanks = {result.name: value(result) for result in results}
    for result, made in zip(results, unit.add_step(step, [largest, *others], blanks, watched=watched), strict=True):
        result.replace_all_uses_with(made)
