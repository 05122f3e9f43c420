"""silu(gate) * up, where gate and up are two matrices that only this product reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from quantpass.patterns.nodes import aten, is_call, is_float_cast, keeps_order, same_shape, source, value


class Gated(NamedTuple):
    gate: fx.Node
    up: fx.Node


def match_gated(node: fx.Node, is_matrix: Callable[[fx.Node], bool]) -> Gated | None:
    if not is_call(node, aten.mul.Tensor) or not all(isinstance(arg, fx.Node) for arg in node.args):
        return None
    for activated, other in (node.args, node.args[::-1]):
        inner = {node}
        gate = _silu_input(_origin(activated, inner), inner)
        up = _origin(other, inner)
        if gate is None or gate is up or not (is_matrix(gate) and is_matrix(up)):
            continue
        aligned = all(same_shape(value(arg).shape, value(node).shape) for arg in node.args)
        private = all(user in inner for part in {gate, up} | inner - {node} for user in part.users)
        if aligned and private and same_shape(value(gate).shape, value(up).shape):
            return Gated(gate, up)
    return None


def _origin(node: Any, inner: set[fx.Node]) -> fx.Node:
    """Looks through reshapes and casts, and adds those to `inner`."""
    while keeps_order(node) or is_float_cast(node):
        inner.add(node)
        node = source(node)
    return node


def _silu_input(node: fx.Node, inner: set[fx.Node]) -> fx.Node | None:
    """x, if the node is x * sigmoid(x) or x / (exp(-x) + 1)."""
    if is_call(node, aten.mul.Tensor):
        for x, sigmoid in (node.args, node.args[::-1]):
            if is_call(sigmoid, aten.sigmoid.default) and source(sigmoid) is x:
                inner |= {node, sigmoid}
                return _origin(x, inner)
    if is_call(node, aten.div.Tensor):
        x, total = node.args
        if (
            is_call(total, aten.add.Tensor)
            and total.args[1] == 1
            and not total.kwargs
            and is_call(power := source(total), aten.exp.default)
            and is_call(negated := source(power), aten.neg.default)
            and source(negated) is x
        ):
            inner |= {node, total, power, negated}
            return _origin(x, inner)
    return None
