"""Gives each matmul that has a weight its scheme, or the reason that it stays in float."""

import dataclasses

from quantpass import numerics
from quantpass.errors import ShardingError
from quantpass.lowering import DEVICES
from quantpass.names import Origin, is_adapter, layer_name
from quantpass.passes.unit import Decision, Unit
from quantpass.patterns.linear import MIXED, Linear, match_linears
from quantpass.patterns.nodes import FLOATS, aten, value
from quantpass.recipe import Recipe, Scheme, is_calibrated, scheme_for, statistics_for

TOO_SMALL = "too small to gain"


def decide(unit: Unit) -> None:
    for linear in match_linears(unit.graph, unit.origins):
        origin = unit.origins[linear.root]
        if origin.kind == "buffer" and not _buffer_is_weight(linear):
            continue
        name = layer_name(origin, linear.node)
        if linear.stored is not None:
            scheme: Scheme | None = Scheme.decode(str(linear.stored.args[-1]))  # Its codes are already made.
        else:
            is_head = linear.window is not None and numerics.is_head(*linear.window[:2])
            scheme = None if origin.kind == "skipped" else scheme_for(unit.recipe, name, is_head)
        decision = Decision(linear, name, scheme, None)
        if reason := "skipped by the recipe" if scheme is None else _obstacle(linear, origin, name, unit.recipe):
            decision = dataclasses.replace(decision, scheme=None, reason=reason)
        elif linear.stored is None:
            _refuse_sharded(linear, origin, name)
            decision = _calibrated(unit, decision)
        if decision.scheme is not None:
            device = value(linear.node).device
            scheme = decision.scheme._replace(activation_scale="row") if linear.experts else decision.scheme
            decision = dataclasses.replace(decision, scheme=DEVICES[device.type].runnable(scheme, device))
        unit.decisions.append(decision)


def _buffer_is_weight(linear: Linear) -> bool:
    """Most are key-value caches, masks or rotary tables."""
    is_filter = linear.node.target is aten.convolution.default
    return is_filter or (value(linear.root).dim() == 2 and linear.obstacle != MIXED)


def _refuse_sharded(linear: Linear, origin: Origin, name: str) -> None:
    """A weight that is too narrow for `quantize_` to store is also too small to matter."""
    weight = value(linear.root)
    if (
        origin.kind == "sharded"
        and weight.dim() == 2
        and linear.window
        and numerics.shrinks(linear.window.k, weight.dtype)
    ):
        raise ShardingError(
            f"{name} is a float weight under fully_shard, and compiling would keep all its codes on every rank. "
            "Call quantize_ first (before fully_shard and with example_inputs, for a bare parameter), or skip it."
        )


def _calibrated(unit: Unit, decision: Decision) -> Decision:
    statistics, linear = statistics_for(unit.recipe, decision.name), decision.linear
    if statistics is not None and linear.window is not None:
        statistics.check_shape(decision.name, value(linear.base).shape)
        if linear.window.orientation(value(linear.base)) != statistics.transposed:
            return dataclasses.replace(decision, scheme=None, reason="calibration saw the weight used in another way")
    return dataclasses.replace(decision, statistics=statistics)


def _obstacle(linear: Linear, origin: Origin, name: str, recipe: Recipe) -> str | None:
    weight = value(linear.base or linear.root)
    if origin.kind == "subclass" and linear.stored is None and linear.window is not None:
        return "the weight is a tensor subclass"
    if origin.kind == "buffer":
        return "a buffer, not a parameter"
    if is_adapter(name):
        return "a LoRA adapter"
    if linear.window is None:
        return linear.obstacle
    for dtype in (weight.dtype, value(linear.node).dtype):
        if dtype not in FLOATS:
            return f"{dtype} is not supported"
    if weight.device.type not in DEVICES:
        return f"no kernels for the {weight.device.type} device"
    if 0 in linear.window[:2]:
        return "the weight is empty"
    if linear.window.k > numerics.MAX_DEPTH:
        return f"K is above {numerics.MAX_DEPTH}, where an int32 sum could overflow"
    if linear.stored is None and not DEVICES[weight.device.type].gains(*linear.window[:2]):
        return TOO_SMALL
    if linear.experts and not DEVICES[weight.device.type].has_experts(weight.device):
        return "this card has no fast kernel for experts"
    if not linear.can_be_calibrated and is_calibrated(recipe, name):  # A tuned recipe's budget does not count them.
        return "calibration does not cover convolutions and experts"
    if not linear.can_be_calibrated and origin.kind == "sharded":
        return "it is sharded, and its codes would be whole on every rank"
    return None
