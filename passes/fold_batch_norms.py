"""Folds a batch norm in eval mode into the scales and the bias of the convolution before it.

Any other fixed factor or term for each channel goes the same way. The weight program computes the products, and
again when a statistic changes. The codes stay as they are, since each output has a scale of its own.
"""

from typing import Any

import torch
from torch import fx

from quantpass.graph.hoisting import can_hoist, hoist
from quantpass.graph.siblings import Gemm
from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import aten, equal, is_call, is_float_cast, is_tensor, keeps_order, source, value, width
from quantpass.runtime import ops


def fold_batch_norms(unit: Unit) -> None:
    for node in (node for node in unit.calls(ops.SCALED_MM) if node.meta.get("is_convolution")):
        steps, gemm = _steps_after(unit, node), Gemm(*node.args[:7])
        vectors = [vector for vector in (*gemm.weight_scales, *gemm.biases) if vector is not None]
        is_plain = all(can_hoist(unit, vector) for vector in vectors)
        if is_plain and any(is_call(step, aten.mul.Tensor) for step in steps):
            _fold(unit, node, gemm, steps)


def _steps_after(unit: Unit, product: fx.Node) -> list[fx.Node]:
    steps, node, n = [], product, value(product).shape[1]
    while len(users := [user for user in node.users if not is_call(user, aten.sym_size.int)]) == 1:
        (user,) = users
        if is_call(user, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor) and source(user) is node:
            other: Any = user.args[1]
            if user.kwargs or not is_tensor(other) or not can_hoist(unit, other):
                break
            is_vector = equal(width(other), n) and equal(value(other).numel(), n)
            if not is_vector or value(user).dim() != value(node).dim():
                break
            steps.append(user)
        elif not is_float_cast(user) and not (keeps_order(user) and equal(width(user), n)):
            break
        node = user
    return steps


def _fold(unit: Unit, node: fx.Node, gemm: Gemm, steps: list[fx.Node]) -> None:
    (scales,), (bias,) = gemm.weight_scales, gemm.biases
    with unit.graph.inserting_before(steps[-1]):
        bias = unit.emit(aten.mul.Tensor, scales, 0) if bias is None else unit.cast(bias, torch.float32)
        for step in steps:
            vector = unit.cast(unit.emit(aten.reshape.default, step.args[1], [-1]), torch.float32)
            scales = unit.emit(step.target, scales, vector) if is_call(step, aten.mul.Tensor) else scales
            bias = unit.emit(step.target, bias, vector)
    node.update_arg(3, [scales])
    node.update_arg(4, [bias])
    hoist(unit, [scales, bias])
    for step in steps:
        with unit.graph.inserting_before(step):
            step.replace_all_uses_with(unit.cast(source(step), value(step).dtype))
