"""Matmuls and convolutions that have a weight. Every spelling of a linear layer is traced to one of a few ATen ops."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from quantpass.core.layouts import WeightLayout
from quantpass.offloading.ops import FETCH
from quantpass.patterns.constants import is_written, match_constant
from quantpass.patterns.convolution import match_filters
from quantpass.patterns.experts import GROUPED, match_experts
from quantpass.patterns.nodes import RESHAPES, aten, equal, is_call, is_tensor, same_shape, source, value
from quantpass.patterns.weight import WeightView, match_matrix, view_chain
from quantpass.runtime import ops


class Operands(NamedTuple):
    """Argument positions."""

    left: int
    right: int
    addend: int | None = None


MATMULS = {
    aten.mm.default: Operands(0, 1),
    aten.bmm.default: Operands(0, 1),
    aten.addmm.default: Operands(1, 2, addend=0),
    aten.baddbmm.default: Operands(1, 2, addend=0),
}

# Ops that multiply by a weight and have no int8 form: the operands' positions, and the reason.
OTHERS = {
    aten.mm.dtype: (Operands(0, 1), "the matmul sets out_dtype"),
    aten.bmm.dtype: (Operands(0, 1), "the matmul sets out_dtype"),
    aten.addmm.dtype: (Operands(1, 2), "the matmul sets out_dtype"),
    aten._int_mm.default: (Operands(0, 1), "already quantized"),
    aten._scaled_mm.default: (Operands(0, 1), "already quantized"),
}
MIXED = "the weight is scaled or indexed by an input"


@dataclasses.dataclass(frozen=True)
class Linear:
    """`node` multiplies an input by a matrix that comes from the graph input `root`."""

    node: fx.Node
    root: fx.Node
    weight_first: bool  # w @ x, in place of x @ w
    weight: WeightView | None
    obstacle: str | None = None  # why `weight` is None
    # What `weight` is a view of: `root`, a fetch of it, a dequantize, or a weight that is computed from `root`.
    base: fx.Node | None = None

    @property
    def stored(self) -> fx.Node | None:
        return self.base if is_call(self.base, ops.DEQUANTIZE) else None

    @property
    def is_computed(self) -> bool:
        return self.base is not None and self.base is not self.root and not is_call(self.base, ops.DEQUANTIZE, FETCH)

    def layout_in(self, parameter: torch.Tensor) -> WeightLayout | None:
        """The layout of a float parameter, if this takes whole rows of it."""
        return None if self.weight is None or self.stored or self.is_computed else self.weight.layout_in(parameter)

    @property
    def positions(self) -> Operands:
        return operands_of(self.node.target)  # type: ignore[return-value]

    @property
    def input(self) -> Any:
        return self.node.args[self.positions.right if self.weight_first else self.positions.left]

    @property
    def addend(self) -> Any:
        return None if self.positions.addend is None else self.node.args[self.positions.addend]


def operands_of(op: Any) -> Operands | None:
    if str(op) in GROUPED:
        return Operands(0, 1)
    if op is aten.convolution.default:
        return Operands(0, 1, addend=2)
    return MATMULS[op] if op in MATMULS else OTHERS[op][0] if op in OTHERS else None


def match_linears(graph: fx.Graph, weights: Collection[fx.Node], buffers: Collection[fx.Node] = ()) -> Iterator[Linear]:
    """Each matmul with an operand that comes from one of `weights`, which are graph inputs. Some are `buffers`."""
    derived = _derived_from(graph, weights, buffers)
    for node in graph.nodes:
        positions = operands_of(node.target) if node.op == "call_function" else None
        if positions is None:
            continue
        left, right = node.args[positions.left], node.args[positions.right]
        # Of two weights, as in a learned query times a projection, the right one is the layer's.
        weight_first = derived.get(right) is None
        if (root := derived.get(left if weight_first else right)) is not None:
            yield _matched(Linear(node, root, weight_first, None), left if weight_first else right, weights)
        elif root := _mixed_weight(right, derived, node.target is aten.convolution.default):
            yield Linear(node, root, False, None, MIXED)


def _matched(linear: Linear, operand: fx.Node, weights: Collection[fx.Node]) -> Linear:
    """With its weight, or else with an obstacle."""
    node, root, chain = linear.node, linear.root, view_chain(operand)

    def is_base(start: fx.Node) -> bool:
        return start is root or is_call(start, ops.DEQUANTIZE, FETCH) or _is_reparametrized(start, root, weights)

    base, k_axis = chain[0] if is_base(chain[0]) else None, -1 if linear.weight_first else -2
    found: WeightView | str = "the weight is computed in the graph"
    if node.target in OTHERS:
        found = OTHERS[node.target][1]
    elif is_written(root):
        found = "the graph changes the weight" if base else found
    elif node.target is aten.convolution.default:
        found = "the weight is the image" if linear.weight_first else match_filters(node, chain) if base else found
    else:
        found = match_matrix(chain, k_axis) if base else found
        found = "a grouped matmul of another form" if str(node.target) in GROUPED else found
        if isinstance(found, str) and (stack := match_experts(node, operand, is_base, k_axis)):
            found, base = stack
    if is_call(base, ops.DEQUANTIZE) and isinstance(found, WeightView) and not found.is_all_of(value(base)):
        found = "the matmul does not run along the rows that the weight is stored in"
    weight, obstacle = (None, found) if isinstance(found, str) else (found, None)
    return dataclasses.replace(linear, weight=weight, obstacle=obstacle, base=base)


def _is_reparametrized(node: fx.Node, root: fx.Node, weights: Collection[fx.Node]) -> bool:
    """Whether it is `root` under a mask, weight_norm or the like. After a matmul, it would be an activation."""
    if not is_tensor(node) or not equal(value(node).numel(), value(root).numel()):
        return False
    steps = match_constant(node, weights.__contains__)
    return steps is not None and not any(operands_of(step.target) for step in steps if step.op == "call_function")


_SELECTIONS = (aten.index.Tensor, aten.index_select.default)


def _derived_from(
    graph: fx.Graph, weights: Collection[fx.Node], buffers: Collection[fx.Node]
) -> dict[fx.Node, fx.Node | None]:
    """The nodes that depend on no activation, each with the largest weight behind it, if any."""
    derived: dict[fx.Node, fx.Node | None] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            if node in weights:
                derived[node] = node if value(node).dim() >= 2 else None
            continue
        sources = [n for n in node.all_input_nodes if not isinstance(value(n), torch.SymInt | torch.SymFloat)]
        if is_call(node, *_SELECTIONS) and value(node.args[0]).dim() > 2:
            sources = sources[:1]  # Experts chosen by the input are still weights.
        if all(n in derived for n in sources):
            roots = [root for n in sources if (root := derived[n]) is not None]
            derived[node] = max(
                roots, key=lambda root: (value(root).dim(), _size_hint(root), root not in buffers), default=None
            )
            if not roots and is_call(node, *RESHAPES) and sum(not equal(size, 1) for size in value(node).shape) > 1:
                flat = view_chain(node)[0]  # A matrix may be kept as a vector.
                derived[node] = flat if flat in weights else None
    return derived


def _mixed_weight(operand: fx.Node, derived: dict[fx.Node, fx.Node | None], is_filter: bool) -> fx.Node | None:
    """The weight behind `w[ids]` or `w * mask`. A product larger than w is an activation, unless it is a filter."""
    node = view_chain(operand)[0]
    if is_call(node, *_SELECTIONS):
        return derived.get(source(node))
    if not is_call(node, aten.mul.Tensor):
        return None
    factors = [factor for factor in node.all_input_nodes if is_tensor(factor)]
    whole = [factor for factor in factors if is_filter or same_shape(value(factor).shape, value(node).shape)]
    return next(filter(None, (derived.get(each) or _mixed_weight(each, derived, is_filter) for each in whole)), None)


def _size_hint(root: fx.Node) -> int:
    size = value(root).numel()
    return size if isinstance(size, int) else 0
