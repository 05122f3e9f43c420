"""Rewrites each chosen matmul and convolution to quantize_weight, quantize and scaled_mm."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.graph.convolutions import convolved
from quantpass.graph.experts import expert_product
from quantpass.graph.unit import Unit
from quantpass.lowering import DEVICES
from quantpass.patterns.convolution import Filters
from quantpass.patterns.experts import Experts
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, equal, is_float_cast, source, value
from quantpass.recipe import Scheme
from quantpass.runtime import layers, ops


def rewrite(unit: Unit) -> None:
    chosen = {number: decision for number, decision in enumerate(unit.decisions) if decision.choice.scheme}
    results = [value(decision.linear.node) for decision in chosen.values()]
    for device, dtype in {(result.device, result.dtype) for result in results}:
        DEVICES[device.type].check(device, dtype)
    shared: dict[Any, Any] = {}
    for number, (linear, choice) in chosen.items():
        assert choice.scheme is not None
        with unit.graph.inserting_before(linear.node):
            weight = _weight(unit, linear, choice, *_input_vectors(unit, linear, choice, shared))
            write = _convolution if isinstance(linear.weight, Filters) else _quantized
            linear.node.replace_all_uses_with(write(unit, linear, choice.scheme, weight, number))
        unit.graph.erase_node(linear.node)


def _convolution(unit: Unit, linear: Linear, scheme: Scheme, weight: Sequence[Any], number: int) -> fx.Node:
    result, node = value(linear.node), linear.node.prev
    bias = linear.addend and _bias(linear.addend, result.shape[1])
    y = convolved(unit, linear, weight, bias, scheme, DEVICES[result.device.type].rows(scheme, result.dtype))
    while (node := node.next) is not y:
        node.meta |= {"decisions": [number], "is_convolution": True} if node.target is ops.SCALED_MM else {}
    return y


def _quantized(unit: Unit, linear: Linear, scheme: Scheme, weight: Sequence[Any], number: int) -> fx.Node:
    assert linear.weight is not None
    n, result, has_experts = linear.weight.sizes[0], value(linear.node), isinstance(linear.weight, Experts)
    x = _transposed(unit, linear.input) if linear.weight_first else linear.input
    format = DEVICES[result.device.type].rows(scheme, result.dtype)
    alpha, beta = (linear.node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    addend = None if _is(beta, 0) else linear.addend  # With beta = 0 even a NaN there is ignored.
    takes_bias = _is(alpha, 1) and _is(beta, 1) and not linear.weight_first and not has_experts
    bias = _bias(addend, n) if takes_bias else None
    dtype = result.dtype if _is(alpha, 1) and (addend is None or bias is not None) else torch.float32
    if has_experts:
        y = expert_product(unit, linear, x, weight, scheme, format, dtype)
    else:
        parts = QuantizedWeight(*weight)._replace(order=linear.stored and linear.stored.args[5])  # type: ignore[arg-type]
        y = layers.linear(unit.rows(x), parts, bias, scheme=scheme, rows=format, dtype=dtype, call=unit.emit)
    y.meta["decisions"] = [number]  # for `explain`, which names each layer's kernel
    if has_experts and addend is None and _is(alpha, 1) and equal(value(x).shape[-2], 1):
        return unit.reshape(y, result.shape)  # With no transpose in the way, a gate can be fused.
    y = unit.reshape(y, [*value(x).shape[:-1], n])
    if linear.weight_first:
        y = _transposed(unit, y)
    if not _is(alpha, 1):
        y = unit.emit(aten.mul.Tensor, y, alpha)
    if addend is not None and bias is None:
        y = unit.emit(aten.add.Tensor, y, addend, alpha=None if _is(beta, 1) else beta)
    y = unit.cast(y, result.dtype)
    # Later views count on the strides that the matmul gave.
    return unit.emit(aten.clone.default, y, memory_format=torch.contiguous_format) if linear.weight_first else y


def _input_vectors(unit: Unit, linear: Linear, choice: Choice, shared: dict[Any, Any]) -> tuple[Any, Any]:
    """The nodes for a layer's pre-scale and static scale.

    Layers whose vectors are equal get the same nodes, so that their input is quantized once.
    """
    own: tuple[Any, Any] = (None, None)
    if linear.stored is not None:
        own = linear.stored.args[2], linear.stored.args[4]
    elif choice.statistics is not None:
        if linear.root not in shared:
            vectors = {role: getattr(choice.statistics.input, role) for role in ("pre_scale", "input_scale")}
            like = value(linear.root)
            blanks = {role: like.new_empty(len(v), dtype=torch.float32) for role, v in vectors.items() if v is not None}
            nodes = dict(zip(blanks, unit.add_step(unit.look_up, [linear.base], blanks), strict=True))
            shared[linear.root] = tuple(map(nodes.get, vectors))
        own = shared[linear.root]
    first = unit.origins[linear.root].scales_input_like
    is_whole = all(node is None or node.op == "placeholder" for node in own) and own != (None, None)
    return shared.setdefault(first, own) if first is not None and is_whole else own


def _weight(unit: Unit, linear: Linear, choice: Choice, pre_scale: Any, input_scale: Any) -> Sequence[Any]:
    """The nodes for the fields of a `numerics.QuantizedWeight`."""
    assert linear.weight is not None
    assert choice.scheme is not None
    input_scale = input_scale if choice.scheme.activations == "static" else None
    if linear.stored is not None:
        return *linear.stored.args[:2], pre_scale, linear.stored.args[3], input_scale
    if choice.rounded is not None and choice.rounded.scales.shape == linear.weight.sizes[:1]:
        parts = numerics.blank_weight(value(linear.base), choice.scheme.format, *linear.weight.sizes)
        step = dataclasses.replace(unit.look_up, gives_codes=True)
        return (
            *unit.add_codes(step, [linear.base], dict(zip(("codes", "scales"), parts, strict=True))),
            pre_scale,
            None,
            input_scale,
        )
    format, rotate, per_row = choice.scheme.weight_settings
    layout = [] if linear.weight.layout is WeightLayout.PLAIN else [linear.weight.layout.value]
    settings = (list(linear.weight.view), format.name, rotate, per_row, choice.centred, *layout)
    weight = unit.emit(ops.QUANTIZE_WEIGHT, linear.base, *settings, pre_scale=pre_scale)
    head = [unit.output(weight, index) for index in (2, 3)] if choice.centred else [pre_scale, None]
    return unit.output(weight, 0), unit.output(weight, 1), *head, input_scale


def _bias(addend: fx.Node | None, n: int) -> fx.Node | None:
    if addend is None or value(addend).dim() != 1 or not equal(value(addend).shape[0], n):
        return None
    # Autocast's copy of the bias would cost a kernel. The GEMM widens any float type itself.
    return source(addend) if is_float_cast(addend) else addend


def _transposed(unit: Unit, node: fx.Node) -> fx.Node:
    return unit.emit(aten.permute.default, node, [0, 2, 1] if value(node).dim() == 3 else [1, 0])


def _is(factor: Any, number: int) -> bool:
    return not isinstance(factor, fx.Node) and factor == number
