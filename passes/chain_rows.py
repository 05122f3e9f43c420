"""On the CPU, makes one op of the layers between two attentions, so that their values stay in the cache."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.utils import _pytree as pytree

from quantpass.graph.launches import in_launches
from quantpass.graph.unit import Unit
from quantpass.offloading.ops import FETCH
from quantpass.patterns.chain import Step, is_row_step, match_chain, rows_source
from quantpass.patterns.nodes import is_call, keeps_order, value
from quantpass.patterns.weight import view_chain
from quantpass.runtime.fused_ops import CHAIN, MM_TO_CODES, Chain, Value


def chain_rows(unit: Unit) -> None:
    for node in list(filter(is_row_step, unit.graph.nodes)):
        steps = match_chain(node, functools.partial(_is_weight, unit)) if node.users else []
        if sum(step.is_gemm for step in steps) > 1 or any(step.op is MM_TO_CODES for step in steps):
            _replace(unit, steps)


def _is_weight(unit: Unit, node: fx.Node) -> bool:
    whole = view_chain(node)[0]
    return is_call(whole, FETCH) or (whole in unit.origins and value(whole).dim() > 1)


def _replace(unit: Unit, steps: list[Step]) -> None:
    old = set[fx.Node]().union(*(step.nodes for step in steps))
    results = {result for step in steps for result in step.results if result is not None}
    wanted = {result for result in results if _is_read_outside(result, old)}
    end, new = max(old).next, dict[fx.Node, fx.Node]()
    between = [node for node in unit.graph.nodes if not node < min(old) and node < end]
    launches = list(in_launches(steps, lambda step: step.arguments.get("weights", ()), unit.launch_capacity))
    with unit.graph.inserting_before(end):
        for index, launch in enumerate(launches):
            later = [rows_source(node, results) for own in launches[index + 1 :] for node in _tensors(own)]
            new |= _chain(unit, launch, results, new, wanted.union(later))
        for result in sorted(wanted):
            result.replace_all_uses_with(unit.reshape(new[result], value(result).shape), lambda user: user not in old)
    # What is left between the steps and reads their results is views, which now go after the chain.
    moved = set[fx.Node]()
    for node in between:
        if node not in old and any(given in moved or given > node for given in node.all_input_nodes):
            moved.add(node)
            end.prepend(node)
    for node in reversed(between):
        if node in old or (keeps_order(node) and not node.users):
            unit.graph.erase_node(node)


def _is_read_outside(node: fx.Node, chain: set[fx.Node]) -> bool:
    return any(user not in chain and (not keeps_order(user) or _is_read_outside(user, chain)) for user in node.users)


def _tensors(steps: Sequence[Step]) -> list[fx.Node]:
    return [leaf for step in steps for leaf in pytree.tree_leaves(step.arguments) if isinstance(leaf, fx.Node)]


def _chain(
    unit: Unit, steps: Sequence[Step], results: set[fx.Node], earlier: dict[fx.Node, fx.Node], wanted: set[fx.Node]
) -> dict[fx.Node, fx.Node]:
    """Adds one op for these steps. Returns the new node for each of their results that is `wanted`."""

    def origin(node: fx.Node) -> fx.Node:
        return found if (found := rows_source(node, results)) in results else node

    own = [result for step in steps for result in step.results]
    inputs = list(dict.fromkeys(node for node in map(origin, _tensors(steps)) if node not in own))
    numbers = {node: Value(number) for number, node in enumerate([*inputs, *own])}
    calls = [(step.op._opname, fx.node.map_arg(step.arguments, lambda node: numbers[origin(node)])) for step in steps]
    operands = {node for step in steps for node in step.arguments.get("operands") or ()}
    given = [earlier.get(node) or (unit.rows(node) if node in operands else node) for node in inputs]
    outputs: list[Any] = [result for result in own if result in wanted]
    node = unit.emit(CHAIN, given, Chain(calls, [numbers[output] for output in outputs]).encode())
    return {output: unit.emit(operator.getitem, node, index) for index, output in enumerate(outputs)}
