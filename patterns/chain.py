"""A run of our ops on the CPU in which each row depends only on the same row before it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from quantpass.core import compat
from quantpass.core.formats import FLOATS
from quantpass.patterns.nodes import (
    CAST,
    constant,
    equal,
    is_call,
    is_float_cast,
    is_view,
    keeps_order,
    source,
    value,
    width,
)
from quantpass.patterns.norm import is_operand, match_norm
from quantpass.patterns.pointwise import is_readable, number_in, read_pointwise
from quantpass.runtime import ops
from quantpass.runtime.fused_ops import MM_TO_CODES, MM_TO_FLOATS

# A transformer has four between one attention and the next. Longer chains would only take longer to build.
_MOST_GEMMS = 4
# The arguments that may come from an earlier step.
_BY_ROW = ("x", "codes", "scales", "row_offsets", "operands")
# The nodes from a norm's statistics to its output, with a cast at each end and room to spare.
_NORM_NODES = 32


class Step(NamedTuple):
    op: Any
    arguments: dict[str, Any]  # by name. Those in _BY_ROW may have more axes than the op takes.
    results: list[fx.Node | None]  # the node that has each of the op's results
    nodes: set[fx.Node]  # those that it replaces

    @property
    def is_gemm(self) -> bool:
        return self.op is not ops.QUANTIZE


def is_row_step(node: fx.Node) -> bool:
    """Whether it is one of our ops on the CPU, with rows that are not an image's patches."""
    if not is_call(node, ops.QUANTIZE, ops.SCALED_MM, MM_TO_CODES):
        return False
    rows = value(source(node))
    is_matrix = rows.is_cpu and not equal(rows.shape[0], 0) and isinstance(rows.shape[1], int)
    return is_matrix and not node.meta.get("is_convolution")


def match_chain(first: fx.Node, is_weight: Callable[[fx.Node], bool]) -> list[Step]:
    """The longest chain that starts at `first`. Nothing but views reads its results before its last node.

    `is_weight` tells the tensors that are too large to be a step's operand, since they may be offloaded.
    """
    chain, node = _Chain(first, is_weight), first
    while node.op != "output":
        is_next = node not in chain.nodes and chain.depends(node) and not is_view(node)
        if is_next and not chain.add(node):
            break
        node = node.next
    steps = chain.steps
    while late := [index for index, step in enumerate(steps) if max(step.nodes) > node]:
        node, steps = min(node, *(min(step.nodes) for step in steps[late[0] :])), steps[: late[0]]
    return steps


def rows_source(node: fx.Node, known: Any) -> fx.Node:
    """The node before any reshapes that keep the rows, as far as one that is `known`."""
    while node not in known and keeps_order(node) and equal(width(node), width(source(node))):
        node = source(node)
    return node


class _Chain:
    def __init__(self, first: fx.Node, is_weight: Callable[[fx.Node], bool]) -> None:
        self.first, self.is_weight = first, is_weight
        self.steps: list[Step] = []
        self.nodes: set[fx.Node] = set()
        self.results: set[fx.Node | None] = set()
        self._depends = {first: True}

    def depends(self, node: fx.Node) -> bool:
        """Whether the node is computed from the first."""
        waiting = [node]
        while waiting:
            given = [each for each in waiting[-1].all_input_nodes if not each < self.first]
            if unknown := [each for each in given if each not in self._depends]:
                waiting += unknown
            else:
                self._depends.setdefault(waiting.pop(), any(map(self._depends.get, given)))
        return self._depends[node]

    def add(self, node: fx.Node) -> bool:
        step = self._own_op(node) if is_row_step(node) else self._norm(node, self.results)
        if step is None or sum(each.is_gemm for each in (*self.steps, step)) > _MOST_GEMMS:
            return False
        for name, given in step.arguments.items():
            if not all(self._can_read(each, name in _BY_ROW) for each in pytree.tree_leaves(given)):
                return False
        if self.steps and not self.depends(next(iter(step.arguments.values()))):
            return False
        self.steps.append(step)
        self.nodes |= step.nodes
        self.results.update(step.results)
        return True

    def _can_read(self, given: Any, is_by_row: bool) -> bool:
        is_outside = not isinstance(given, fx.Node) or not self.depends(given)
        return is_outside or (is_by_row and rows_source(given, self.results) in self.results)

    def _own_op(self, node: fx.Node) -> Step | None:
        given = compat.arguments_by_name(node.target, node.args, node.kwargs)
        if node.target is not ops.SCALED_MM:
            parts = {user.args[1]: user for user in node.users if is_call(user, operator.getitem)}
            results = [parts.get(index) for index in range(len(value(node)))]
            return Step(node.target, given, results, {node, *node.users}) if len(parts) == len(node.users) else None
        result, inner = self._formula_after(node)
        readers = list(_readers(result))
        if all(map(_is_pointwise, readers)) and not self._norm(min(readers), {result}):
            return None  # Inductor would fuse those into a GEMM of its own.
        formula, (_, *operands), _ = read_pointwise(result, inner, node)
        layer = {name: given[name] for name in ("codes", "scales", "weights", "weight_scales", "biases", "format")}
        layer |= {
            "row_offsets": given.get("row_offsets"),
            "gated": bool(given.get("gated")),
            "activation": given.get("activation"),
        }
        after = {"formula": formula, "operands": operands, "dtype": value(result).dtype}
        return Step(MM_TO_FLOATS, layer | after, [result], {node, *inner})

    def _formula_after(self, product: fx.Node) -> tuple[fx.Node, set[fx.Node]]:
        """The end of the longest pointwise work that is the product's only reader, and the nodes of that work."""
        best, inner, waiting = (product, set[fx.Node]()), {product}, set(product.users)
        while waiting and is_readable(node := min(waiting)):
            tensor, others = value(node), [] if keeps_order(node) else set(node.all_input_nodes) - inner
            is_alike = equal(tensor.numel(), value(product).numel()) and equal(width(node), width(product))
            if not is_alike or not all(self._is_operand(other, tensor.shape) for other in others):
                break
            inner.add(node)
            waiting.remove(node)
            starts_a_norm = is_float_cast(node) and self._norm(node, {source(node)})
            if not waiting and tensor.dtype in FLOATS and tensor.is_contiguous() and not starts_a_norm:
                best = node, inner - {product}
            waiting |= set(node.users)
        return best

    def _is_operand(self, node: fx.Node, shape: torch.Size) -> bool:
        if number_in(node) is not None:
            return True
        return is_operand(node, shape) and self._can_read(node, True) and not self.is_weight(node)

    def _norm(self, start: fx.Node, inputs: Any) -> Step | None:
        """A norm that no quantize follows, as at the end of a block. `start` is its first node."""
        found, seen, waiting = None, set[fx.Node](), {start}
        for rows in filter(self.depends, start.all_input_nodes):
            waiting |= {user for user in rows.users if user > start}
        while waiting and len(seen) < _NORM_NODES:
            seen.add(node := min(waiting))
            waiting = (waiting | set(node.users)) - seen
            if (norm := match_norm(node)) and rows_source(norm.input, inputs) in inputs and value(node).is_contiguous():
                nodes = {*norm.inner, *(each for each in seen if each.target is CAST and source(each) is norm.input)}
                if start in nodes and all(user in nodes for each in nodes - {node} for user in each.users):
                    found = node, norm, nodes
        if found is None or any(map(self.is_weight, found[1].operands)) or constant(width(found[0])) is None:
            return None
        node, norm, nodes = found
        given = {"x": norm.input, "format": "float32", "rotate": False, "norm": " ".join(norm.steps), "eps": norm.eps}
        given |= {"operands": list(norm.operands), "norm_dtype": value(node).dtype, "keep_norm": True}
        return Step(ops.QUANTIZE, given, [None] * ops.NORMED + [node], nodes)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if keeps_order(user) else [user]


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is CAST
