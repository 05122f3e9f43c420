"""LayerNorm and RMSNorm over the last axis, with the scales and shifts that follow them."""

import dataclasses
import operator

import torch
from torch import fx

from quantpass.core.formats import FLOATS
from quantpass.patterns.nodes import (
    aten,
    equal,
    is_call,
    is_float_cast,
    is_tensor,
    keeps_order,
    same_shape,
    source,
    value,
    width,
    without_casts,
)

# A gain and a bias, then adaLN's scale and shift.
MAX_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Norm:
    """The arguments of `numerics.normalize`."""

    input: fx.Node
    steps: tuple[str, ...]
    eps: float
    operands: tuple[fx.Node, ...]
    inner: frozenset[fx.Node]  # every node from the statistics to the output


def match_norm(node: fx.Node, depth: int = 0) -> Norm | None:
    """The norm whose output is `node`."""
    if is_float_cast(node) or (keeps_order(node) and equal(width(node), width(source(node)))):
        norm = match_norm(source(node), depth)
        return norm and dataclasses.replace(norm, inner=norm.inner | {node})
    if not is_call(node, aten.mul.Tensor, aten.add.Tensor) or node.kwargs or value(node).dtype not in FLOATS:
        return None
    first, second = node.args
    if not is_tensor(first) or not is_tensor(second) or not value(node).dim():
        return None
    for rows, other in ((first, second), (second, first)):
        if not same_shape(value(rows).shape, value(node).shape):
            continue
        if node.target is aten.mul.Tensor and (norm := _match_statistics(node, rows, other)):
            return norm
        if depth < MAX_STEPS and is_operand(other, value(node).shape) and (norm := match_norm(rows, depth + 1)):
            step, operand = _step(node, other)
            return Norm(norm.input, (*norm.steps, step), norm.eps, (*norm.operands, operand), norm.inner | {node})
    return None


def _match_statistics(node: fx.Node, rows: fx.Node, inverse: fx.Node) -> Norm | None:
    """rows * rsqrt(spread + eps)"""
    inner = {node}
    while is_float_cast(inverse):
        inner.add(inverse)
        inverse = source(inverse)
    is_root = is_call(inverse, aten.rsqrt.default) or (
        is_call(inverse, aten.pow.Tensor_Scalar) and inverse.args[1] == -0.5
    )
    if not is_root or not is_call(total := source(inverse), aten.add.Tensor, aten.add.Scalar) or total.kwargs:
        return None
    spread, eps, *alpha = total.args
    if alpha or not isinstance(eps, int | float):
        return None
    inner |= {inverse, total}

    if is_call(spread, aten.mean.dim) and _reduces_rows(spread, spread.args[2:] == (True,) and not spread.kwargs):
        square = source(spread)
        squares = is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2
        squares |= is_call(square, aten.mul.Tensor) and square.args[0] is square.args[1]
        if squares and without_casts(source(square)) is without_casts(rows):
            return Norm(_unwidened(rows), ("rms",), float(eps), (), frozenset({*inner, spread, square}))

    if is_call(spread, operator.getitem) and is_call(rows, aten.sub.Tensor) and not rows.kwargs:
        both, (x, mean) = source(spread), rows.args
        if (
            is_call(both, aten.var_mean.correction)
            and _reduces_rows(both, both.kwargs == {"correction": 0, "keepdim": True})
            and is_call(mean, operator.getitem)
            and (spread.args, mean.args) == ((both, 0), (both, 1))
            and isinstance(x, fx.Node)
            and without_casts(source(both)) is without_casts(x)
        ):
            return Norm(_unwidened(x), ("layer",), float(eps), (), frozenset({*inner, spread, both, mean, rows}))
    return None


def _reduces_rows(reduction: fx.Node, keeps_axis: bool) -> bool:
    x = value(source(reduction))
    axes = reduction.args[1] if len(reduction.args) > 1 else None
    return keeps_axis and x.dtype in FLOATS and axes in ([-1], [x.dim() - 1])


def _unwidened(node: fx.Node) -> fx.Node:
    """The kernels widen to fp32 themselves."""
    return source(node) if is_float_cast(node) and value(node).dtype == torch.float32 else node


def is_operand(node: fx.Node, shape: torch.Size) -> bool:
    """Whether a tensor has one row for each run of rows: all of them, or those of a batch item."""
    operand = value(node)
    if operand.dtype not in FLOATS or not operand.dim():
        return False
    sizes = [1] * (len(shape) - operand.dim()) + list(operand.shape)
    outer = sizes[:-1]
    while outer and equal(outer[-1], 1):
        outer.pop()
    return equal(sizes[-1], shape[-1]) and same_shape(outer, shape[: len(outer)])


def _step(node: fx.Node, operand: fx.Node) -> tuple[str, fx.Node]:
    if node.target is aten.add.Tensor:
        return "add", _unwidened(operand)
    # Gemma and adaLN multiply by 1 + w, and adaLN may add an axis afterwards.
    total = operand
    while is_call(total, aten.unsqueeze.default) and equal(width(total), width(source(total))):
        total = source(total)
    if is_call(total, aten.add.Tensor) and not total.kwargs and total.args[1] == 1:
        gain = source(total)
        if is_tensor(gain) and value(gain).dtype in FLOATS:
            return "mul1p", _unwidened(gain)
    return "mul", _unwidened(operand)
