"""Rewrites each chosen matmul to quantize_weight, quantize and scaled_mm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from quantpass import numerics, ops
from quantpass.lowering import DEVICES
from quantpass.passes.unit import Unit
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, equal, is_float_cast, source, value
from quantpass.recipe import Scheme


def rewrite(unit: Unit) -> None:
    chosen = [(decision.linear, decision.scheme) for decision in unit.decisions if decision.scheme is not None]
    for device in {value(linear.node).device for linear, _ in chosen}:
        DEVICES[device.type].check(device)
    for linear, scheme in chosen:
        with unit.graph.inserting_before(linear.node):
            linear.node.replace_all_uses_with(_quantized(unit, linear, scheme))
        unit.graph.erase_node(linear.node)


def _quantized(unit: Unit, linear: Linear, scheme: Scheme) -> fx.Node:
    assert linear.window is not None
    n = linear.window.n
    result = value(linear.node)
    codes, scales, pre_scale, mean, input_scale = _weight(unit, linear, scheme)
    x = _transposed(unit, linear.input) if linear.weight_first else linear.input
    dtype = DEVICES[result.device.type].rows(scheme, result.dtype)
    rows = _quantize(unit, unit.rows(x), dtype, scheme, input_scale, pre_scale=pre_scale, mean=mean)

    alpha, beta = (linear.node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    addend = None if _is(beta, 0) else linear.addend  # With beta = 0 even a NaN there is ignored.
    bias = _bias(addend, n) if _is(alpha, 1) and _is(beta, 1) and not linear.weight_first else None
    finished = _is(alpha, 1) and (addend is None or bias is not None)
    y = unit.emit(
        ops.SCALED_MM,
        unit.output(rows, ops.CODES),
        unit.output(rows, ops.SCALES) if numerics.has_scales(dtype) else None,
        [codes],
        [scales],
        [bias],
        result.dtype if finished else torch.float32,
        terms=unit.output(rows, ops.TERMS) if mean is not None else None,
    )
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


def _weight(unit: Unit, linear: Linear, scheme: Scheme) -> Sequence[Any]:
    """The nodes for the fields of a `numerics.QuantizedWeight`."""
    assert linear.window is not None
    if linear.stored is not None:
        return linear.stored.args[:5]
    per_row = scheme.weight_scale == "row"
    weight = unit.emit(ops.QUANTIZE_WEIGHT, linear.base, list(linear.window), scheme.rotate, per_row)
    count = 4 if numerics.is_head(*linear.window[:2]) else 2
    return [unit.output(weight, index) if index < count else None for index in range(5)]


def _quantize(unit: Unit, x: fx.Node, dtype: torch.dtype, scheme: Scheme, static: Any, **head: Any) -> fx.Node:
    rows = unit.emit(ops.QUANTIZE, x, dtype, scheme.rotate, scale=static, **head)
    if static is not None or scheme.activation_scale == "row":
        return rows
    # The tensor's scale is the largest row's. The padding gives an input with no rows a maximum.
    scales = unit.emit(aten.constant_pad_nd.default, unit.output(rows, ops.SCALES), [0, 1], numerics.SMALLEST_SCALE)
    largest = unit.emit(aten.amax.default, scales, [0], True)
    return unit.emit(ops.QUANTIZE, x, dtype, scheme.rotate, scale=largest, **head)


def _bias(addend: fx.Node | None, n: int) -> fx.Node | None:
    if addend is None or value(addend).dim() != 1 or not equal(value(addend).shape[0], n):
        return None
    # Autocast's copy of the bias would cost a kernel. The GEMM widens any float type itself.
    return source(addend) if is_float_cast(addend) else addend


def _transposed(unit: Unit, node: fx.Node) -> fx.Node:
    return unit.emit(aten.permute.default, node, [0, 2, 1] if value(node).dim() == 3 else [1, 0])


def _is(factor: Any, number: int) -> bool:
    return not isinstance(factor, fx.Node) and factor == number
