"""Gives each matmul that has a weight its entry in the plan, or the obstacle that keeps this use in float."""

import dataclasses

from quantpass.choices import Choice
from quantpass.core.formats import FLOATS
from quantpass.core.layouts import MATRICES
from quantpass.errors import ShardingError
from quantpass.graph.hoisting import can_hoist
from quantpass.graph.origins import Origin
from quantpass.graph.unit import Decision, Unit
from quantpass.lowering import DEVICES
from quantpass.patterns.experts import Experts
from quantpass.patterns.linear import MIXED, Linear, match_linears
from quantpass.patterns.nodes import aten, constant, value
from quantpass.patterns.weight import WeightView
from quantpass.plan import SKIPPED_BY_RECIPE, Weight, beyond_kernels, layer_of, plan_weight
from quantpass.recipe import Recipe, Scheme


def decide(unit: Unit) -> None:
    buffers = {node for node, origin in unit.origins.items() if origin.kind == "buffer"}
    for linear in match_linears(unit.graph, unit.origins, buffers):
        origin = unit.origins[linear.root]
        if origin.kind != "buffer" or _buffer_is_weight(linear):
            planned = _planned(linear, origin, unit.recipe)
            if linear.is_computed and origin.kind == "parameter" and not can_hoist(unit, linear.base):
                linear = dataclasses.replace(linear, weight=None, obstacle="the weight is computed from sharded ones")
            unit.decisions.append(Decision(linear, _at_this_use(planned, linear, origin, unit.recipe)))


def _buffer_is_weight(linear: Linear) -> bool:
    """Most buffers in a matmul are key-value caches, masks or rotary tables."""
    is_filter = linear.node.target is aten.convolution.default
    return is_filter or (value(linear.root).dim() == 2 and linear.obstacle != MIXED)


def _planned(linear: Linear, origin: Origin, recipe: Recipe) -> Choice:
    name, parameter = origin.layer(linear.node), value(linear.base or linear.root)
    seen = linear.weight or WeightView((0, 0, 0, 0, 0))
    if linear.stored is not None:  # A stored weight carries its own entry.
        choice = Choice(Scheme.decode(str(linear.stored.args[-1])), layer=name)
        return choice.in_float(reason) if (reason := beyond_kernels(*seen.sizes, parameter.dtype)) else choice
    if origin.kind == "skipped":
        return Choice(None, layer=name, reason=SKIPPED_BY_RECIPE)
    layout, layers = linear.layout_in(parameter), tuple(map(layer_of, origin.names)) or (name,)
    weight = Weight.of(layers, [name], seen.shape, parameter.dtype, seen.layout, seen.groups)
    if layout in MATRICES:  # Some rows of a weight are planned as all of it.
        weight = weight._replace(n=constant(layout.ordered(parameter.shape)[0]) or weight.n)
    return plan_weight(recipe, weight._replace(layout=layout or seen.layout))


def _at_this_use(choice: Choice, linear: Linear, origin: Origin, recipe: Recipe) -> Choice:
    """The plan's entry, changed for what only the graph or the device can show."""
    if choice.reason != SKIPPED_BY_RECIPE and (reason := _obstacle(linear, origin)):
        return choice.in_float(reason)
    if choice.scheme is None:
        return choice
    scheme, device = choice.scheme, value(linear.node).device
    if isinstance(linear.weight, Experts):
        scheme = scheme.for_experts()
    if origin.kind == "sharded":
        if value(linear.root).dim() != 2 or linear.is_computed:
            return choice.in_float("it is sharded, and its codes would be whole on every rank")
        raise ShardingError(
            f"{choice.layer} is a float weight under fully_shard, and compiling would keep all its codes on every "
            "rank. Call quantize_ first (before fully_shard and with example_inputs, for a bare parameter), or skip it."
        )
    choice = choice if linear.stored else choice.with_statistics(recipe)
    if choice.statistics is not None and linear.weight is not None:
        choice.statistics.check_shape(choice.layer, value(linear.root if linear.is_computed else linear.base).shape)
        if linear.layout_in(value(linear.base)) is not choice.statistics.layout:
            return choice.in_float("calibration saw the weight used in another way")
    return choice._replace(scheme=DEVICES[device.type].runnable(scheme, device))


def _obstacle(linear: Linear, origin: Origin) -> str | None:
    result = value(linear.node)
    if origin.kind == "buffer":
        return "a buffer, not a parameter"
    if linear.weight is None:
        return linear.obstacle
    if origin.kind == "subclass" and linear.stored is None:
        return "the weight is a tensor subclass"
    if result.dtype not in FLOATS:
        return f"{result.dtype} is not supported"
    if result.device.type not in DEVICES:
        return f"no kernels for the {result.device.type} device"
    if linear.weight.sizes[0] == 0:
        return "the weight is empty"
    if isinstance(linear.weight, Experts) and not DEVICES[result.device.type].has_experts(result.device):
        return "this card has no fast kernel for experts"
    return None
