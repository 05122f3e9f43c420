"""The parameters that make a layer's input, where scaling their rows scales its columns and nothing else."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from quantpass.patterns.nodes import aten, equal, is_call, is_float_cast, keeps_order, source, value
from quantpass.runtime import ops


class Leaf(NamedTuple):
    """A graph input with one row for each column of the layer's input, and its only reader."""

    input: fx.Node
    reader: fx.Node


def match_producer(
    x: fx.Node, readers: Collection[fx.Node], is_constant: Callable[[fx.Node], bool]
) -> list[Leaf] | None:
    """The leaves to scale, if `readers` are all that read x. Any other reader on the way would be changed too.

    Such leaves are a norm's gain and bias, or a linear layer's weight and bias, through products and
    ReLU. Gemma's `1 + w` has none, since the 1 cannot be scaled.
    """
    k = value(x).shape[-1]

    def leaves(node: Any, reader: fx.Node | None) -> list[Leaf] | None:
        if not isinstance(node, fx.Node) or not _has_columns(node, k):
            return None
        if reader is not None and _readers(node) != [reader]:
            return None
        if node.op == "placeholder":
            return [Leaf(node, reader)] if reader and is_constant(node) and value(node).dim() == 1 else None
        if _is_transparent(node) or is_call(node, aten.relu.default):
            return leaves(source(node), node)
        if is_call(node, aten.mul.Tensor):
            return leaves(node.args[1], node) or leaves(node.args[0], node)
        if is_call(node, aten.add.Tensor):
            return every(node.args, node)
        if is_call(node, ops.SCALED_MM) and len(node.args[2]) == 1 and not node.kwargs:  # type: ignore[arg-type]
            return every([vector for (vector,) in node.args[3:5] if vector is not None], node)  # type: ignore[misc, str-unpack]
        if is_call(node, aten.mm.default, aten.addmm.default) and (rows := weight_rows(node.args[-1], node)):
            bias = every(node.args[:-2], node)
            return None if bias is None else [rows, *bias]
        return None

    def every(nodes: Any, reader: fx.Node) -> list[Leaf] | None:
        found = [leaves(node, reader) for node in nodes]
        return None if None in found else [leaf for some in found for leaf in some or ()]

    def weight_rows(operand: Any, matmul: fx.Node) -> Leaf | None:
        if is_call(operand, aten.permute.default) and operand.args[1] == [1, 0] and _readers(operand) == [matmul]:
            weight = source(operand)
            if weight.op == "placeholder" and is_constant(weight) and _readers(weight) == [operand]:
                return Leaf(weight, operand)
        return None

    top = shared_source(x)
    return leaves(top, None) if set(_final_readers(top)) <= set(readers) else None


def shared_source(x: fx.Node) -> fx.Node:
    """x before the reshapes and casts that tracing gives each of its readers."""
    while _is_transparent(x) and _has_columns(source(x), value(x).shape[-1]):
        x = source(x)
    return x


def _has_columns(node: fx.Node, k: Any) -> bool:
    """fp16 is left out: a folded value could overflow it."""
    tensor = value(node)
    is_wide = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float32, torch.bfloat16)
    return is_wide and tensor.dim() > 0 and equal(tensor.shape[-1], k)


def _is_transparent(node: fx.Node) -> bool:
    return keeps_order(node) or is_float_cast(node)


def _readers(node: fx.Node) -> list[fx.Node]:
    """An op that reads a node twice, as in x * x, is listed twice."""
    users = [user for user in node.users if not is_call(user, aten.sym_size.int)]
    return [
        user for user in users for leaf in torch.utils._pytree.tree_leaves((user.args, user.kwargs)) if leaf is node
    ]


def _final_readers(node: fx.Node) -> list[fx.Node]:
    return [final for user in _readers(node) for final in (_final_readers(user) if _is_transparent(user) else [user])]
