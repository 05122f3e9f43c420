"""Folds a batch norm in eval mode into the scales and the bias of the convolution before it.

Any other fixed factor or term for each channel goes the same way. The weight program computes the products, and
again when a statistic changes. The codes stay as they are, since each output has a scale of its own.
"""

from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from quantpass.graph.hoisting import can_hoist, hoist
from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import aten, equal, is_call, is_float_cast, is_tensor, keeps_order, source, value, width
from quantpass.runtime import ops
from quantpass.runtime.image_ops import CONVOLVE


def fold_batch_norms(unit: Unit) -> None:
    # A GEMM has the channels last, and takes lists of scales and biases.
    gemms = [(node, -1, (3, 4)) for node in unit.calls(ops.SCALED_MM) if node.meta.get("is_convolution")]
    for node, axis, places in gemms + [(node, 1 - value(node).dim(), (2, 3)) for node in unit.calls(CONVOLVE)]:
        steps, (vectors, form) = _steps_after(unit, node, axis), pytree.tree_flatten([node.args[i] for i in places])
        is_plain = all(can_hoist(unit, vector) for vector in vectors if vector is not None)
        if is_plain and any(is_call(step, aten.mul.Tensor) for step in steps):
            vectors = _folded(unit, steps, *vectors)
            for place, vector in zip(places, pytree.tree_unflatten(vectors, form), strict=True):
                node.update_arg(place, vector)
            hoist(unit, vectors)
            for step in steps:
                with unit.graph.inserting_before(step):
                    step.replace_all_uses_with(unit.cast(source(step), value(step).dtype))


def _steps_after(unit: Unit, product: fx.Node, axis: int) -> list[fx.Node]:
    """`axis` is the channels', counted from the end."""
    steps, node, n = [], product, value(product).shape[axis]
    while len(users := [user for user in node.users if not is_call(user, aten.sym_size.int)]) == 1:
        (user,) = users
        if is_call(user, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor) and source(user) is node:
            other: Any = user.args[1]
            if user.kwargs or not is_tensor(other) or not can_hoist(unit, other):
                break
            is_vector = equal(value(other).numel(), n) and equal(((1,) * -axis + value(other).shape)[axis], n)
            if not is_vector or value(user).dim() != value(node).dim():
                break
            steps.append(user)
        elif not is_float_cast(user) and not (axis == -1 and keeps_order(user) and equal(width(user), n)):
            break
        node = user
    return steps


def _folded(unit: Unit, steps: list[fx.Node], scales: fx.Node, bias: fx.Node | None) -> list[fx.Node]:
    with unit.graph.inserting_before(steps[-1]):
        bias = unit.emit(aten.mul.Tensor, scales, 0) if bias is None else unit.cast(bias, torch.float32)
        for step in steps:
            vector = unit.cast(unit.emit(aten.reshape.default, step.args[1], [-1]), torch.float32)  # type: ignore[arg-type]
            scales = unit.emit(step.target, scales, vector) if is_call(step, aten.mul.Tensor) else scales
            bias = unit.emit(step.target, bias, vector)
    return [scales, bias]
