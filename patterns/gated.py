"""activation(gate) * up, where gate and up are two matrices, or the halves of one, that only this product reads."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from quantpass.core import formulas
from quantpass.patterns.nodes import aten, constant, equal, is_call, is_tensor, keeps_order, same_shape, source, value
from quantpass.patterns.pointwise import read_pointwise

# What F.silu decomposes to.
_SILU_BY_DIVISION = "neg v0; exp v1; add 1.0 v2; truediv v0 v3"


class Factor(NamedTuple):
    matrix: fx.Node
    columns: range


class Gated(NamedTuple):
    gate: Factor
    up: Factor
    activation: str  # a formula


def match_gated(node: fx.Node, is_matrix: Callable[[fx.Node], bool]) -> Gated | None:
    if not is_call(node, aten.mul.Tensor) or len(node.all_input_nodes) != 2 or not all(map(is_tensor, node.args)):
        return None
    sides = sorted(map(read_pointwise, node.all_input_nodes), key=lambda side: not side.formula)
    if sides[1].formula or any(len(side.inputs) != 1 for side in sides):
        return None
    inner = {node} | sides[0].inner | sides[1].inner
    # With the same number of elements everywhere, nothing is broadcast.
    aligned = all(equal(value(part).numel(), value(node).numel()) for part in inner | {sides[0].inputs[0]})
    aligned = aligned and all(same_shape(value(arg).shape, value(node).shape) for arg in node.all_input_nodes)
    gate, up = (_factor(side.inputs[0], is_matrix, inner) for side in sides)
    if gate is None or up is None or gate == up or len(gate.columns) != len(up.columns) or not aligned:
        return None
    if not all(user in inner for part in {gate.matrix, up.matrix} | inner - {node} for user in part.users):
        return None
    return Gated(gate, up, formulas.SILU if sides[0].formula == _SILU_BY_DIVISION else sides[0].formula)


def _factor(node: fx.Node, is_matrix: Callable[[fx.Node], bool], inner: set[fx.Node]) -> Factor | None:
    """Adds the nodes between the matrix and `node` to `inner`."""
    if is_matrix(node):
        return Factor(node, range(value(node).shape[1]))
    cut = source(node) if is_call(node, operator.getitem) else node
    if not is_call(cut, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default):
        return None
    inner |= {node, cut}
    matrix = whole = source(cut)
    while keeps_order(matrix) or is_call(matrix, aten.squeeze.dim):
        inner.add(matrix)
        matrix = source(matrix)
    if not is_matrix(matrix):
        return None
    part, width = value(node), value(matrix).shape[1]
    start, count = constant(part.storage_offset()), constant(part.shape[-1])
    keeps_rows = equal(value(whole).shape[-1], width) and same_shape(part.shape[:-1], value(whole).shape[:-1])
    if not keeps_rows or start is None or count is None or not equal(part.stride(-1), 1):
        return None
    return Factor(matrix, range(start, start + count))
