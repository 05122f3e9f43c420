"""On the CPU, makes one op of adjacent convolutions and the work between them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from quantpass.core.formats import INT8
from quantpass.graph.hoisting import can_hoist, hoist
from quantpass.graph.launches import in_launches
from quantpass.graph.unit import Unit
from quantpass.patterns.image_runs import Run, match_runs
from quantpass.patterns.images import POINTWISE, Step, has_channels_last
from quantpass.patterns.nodes import aten, equal, is_call, is_view, same_shape, source, value
from quantpass.patterns.pointwise import read_pointwise
from quantpass.runtime.fused_ops import Chain, Value
from quantpass.runtime.image_ops import BF16, CONVOLVE, FP32, GROUP_NORM, IMAGE_CHAIN


def chain_images(unit: Unit) -> None:
    if unit.calls(CONVOLVE):
        unit.read_sizes_early()
        unit.graph.eliminate_dead_code()
        for run in reversed(match_runs(unit.graph, unit.is_constant)):
            _replace(unit, run)
        _hoist_inputs(unit)
    for node in unit.calls(GROUP_NORM):
        _give_back(unit, node)


def _replace(unit: Unit, run: Run) -> None:
    _read_sizes_from_outputs(run)
    wanted = set(run.outputs())
    steps = _with_types(_with_formulas(run, wanted), wanted)
    end, new = max(run.steps).next, dict[fx.Node, fx.Node]()
    launches = list(in_launches(list(steps), lambda node: _weights(steps[node]), unit.launch_capacity))
    with unit.graph.inserting_before(end):
        for index, launch in enumerate(launches):
            later = {each for own in launches[index + 1 :] for node in own for each in steps[node].inputs}
            new |= _chain(unit, {node: steps[node] for node in launch}, new, wanted | later)
    for node in sorted(wanted):
        node.replace_all_uses_with(new[node])
    # The views, comparisons and sizes that others still read now come after the chain.
    for node in sorted((*run.steps, *run.waiting), reverse=True):
        if not node.users:
            unit.graph.erase_node(node)
        elif node < end:
            end.prepend(end := node)


def _read_sizes_from_outputs(run: Run) -> None:
    """Otherwise a result would be written out only for its size to be read."""
    outputs = run.outputs(ignored=aten.sym_size.int)
    for node in (node for node in run.waiting if is_call(node, aten.sym_size.int)):
        places = (
            (each, axis) for each in outputs for axis, size in enumerate(value(each).shape) if equal(size, value(node))
        )
        node.args = next(places, node.args)


def _with_formulas(run: Run, wanted: set[fx.Node]) -> dict[fx.Node, Step]:
    """The steps by their results, with the pointwise work as formulas. Each goes to the step before it where it can."""
    within: dict[fx.Node, set[fx.Node]] = {}  # for each pointwise node, the ends of the formulas that have it
    for node in (node for node in reversed(run.steps) if run.steps[node].name == POINTWISE):
        users = [user for user in node.users if user in run.steps]
        ends = set[fx.Node]().union(*(within.get(user, ()) for user in users))
        is_inner = all(user in within and same_shape(value(user).shape, value(node).shape) for user in users)
        is_inner = is_inner and len(ends) == 1 and node not in wanted
        within[node] = ends if is_inner or not run.can_be_output(node) else {node}
    steps = {}
    for node, step in run.steps.items():
        if step.name != POINTWISE:
            steps[node] = step
        elif within[node] == {node}:
            inner = {each for each in within if node in within[each]}
            inputs = read_pointwise(node, inner).inputs
            own = [
                each
                for each in inputs
                if each in steps and each not in wanted and inner.issuperset(each.users)
                if "formula" not in steps[each].arguments and same_shape(value(each).shape, value(node).shape)
            ]
            formula, (first, *operands), _ = read_pointwise(node, inner, max(own or inputs, key=_rank))
            name, given = steps.pop(first) if own else ("map", {"x": first})
            steps[node] = Step(name, given | {"formula": formula, "operands": operands})
    return steps


def _rank(node: fx.Node) -> tuple[int, fx.Node]:
    return value(node).dim(), node


def _with_types(steps: dict[fx.Node, Step], wanted: set[fx.Node]) -> dict[fx.Node, Step]:
    """Beside int8 layers, residuals and the inputs of pooling and depthwise layers are bf16, which errs far less."""
    layers = {node: step.arguments for node, step in steps.items() if step.name == "convolve"}
    may_round = {given["rows"] for given in layers.values() if given["format"] not in (FP32, BF16)} == {INT8.name}
    stored, exact = set[fx.Node](), set[fx.Node]()
    for node, (name, given) in steps.items():
        is_sliding = name == "pool" or (node in layers and given["groups"] == given["filters"])
        stored.update(given.get("operands", ()), [given["x"]] * (is_sliding or given.get("rows") == BF16))
        exact.update(() if is_sliding or given.get("rows") in (INT8.name, BF16) else pytree.tree_leaves(given["x"]))
    for node, step in steps.items():
        if node in wanted:
            step.arguments.update(dtype=value(node).dtype, channels_last=bool(has_channels_last(node)))
        elif may_round and step.name in ("convolve", "pool") and node in stored and node not in exact:
            step.arguments.update(dtype=torch.bfloat16)
    return steps


def _weights(step: Step) -> Sequence[fx.Node]:
    return [step.arguments["weight"]] if step.name == "convolve" else []


def _chain(
    unit: Unit, steps: dict[fx.Node, Step], earlier: dict[fx.Node, fx.Node], wanted: set[fx.Node]
) -> dict[fx.Node, fx.Node]:
    """Adds one op for these steps. Returns the new node for each of their results that is `wanted`."""
    inputs = list(dict.fromkeys(node for step in steps.values() for node in step.inputs if node not in steps))
    numbers = {node: Value(number) for number, node in enumerate([*inputs, *steps])}
    calls: Any = [(name, fx.node.map_arg(given, numbers.__getitem__)) for name, given in steps.values()]
    outputs = [node for node in steps if node in wanted]
    text = Chain(calls, [numbers[node] for node in outputs]).encode()
    chain = unit.emit(IMAGE_CHAIN, [earlier.get(node, node) for node in inputs], text)
    return {node: unit.emit(operator.getitem, chain, index) for index, node in enumerate(outputs)}


def _hoist_inputs(unit: Unit) -> None:
    """What the chains need of the model's own tensors is computed once, so that it takes no kernel."""
    computed = set()
    for node in {given for chain in unit.calls(IMAGE_CHAIN) for given in chain.all_input_nodes}:
        while is_view(node):
            node = source(node)
        if node.op != "placeholder" and can_hoist(unit, node):
            computed.add(node)
    if any(node.all_input_nodes for node in computed):
        hoist(unit, sorted(computed))


def _give_back(unit: Unit, norm: Any) -> None:
    """Far from any convolution, Inductor fuses a GroupNorm with its neighbours."""
    x, groups, eps, *_ = norm.args
    with unit.graph.inserting_before(norm):
        norm.replace_all_uses_with(unit.inline(lambda x: torch.group_norm(x.float(), groups, eps=eps), x))
