"""Tells whether a pass may change the strides of a result, and adapts the views that read it."""

import torch
from torch import fx

from quantpass.patterns.linear import MATMULS
from quantpass.patterns.nodes import RESHAPES, aten, is_call, is_view, source
from quantpass.runtime import ops


def needs_own_memory(node: fx.Node) -> bool:
    """Whether something depends on the result's strides."""
    return _needs_dense_rows(node) or node in _before_explicit_strides(node.graph)


def _needs_dense_rows(node: fx.Node) -> bool:
    return any(
        user.op == "output"
        or isinstance(user.target, torch._ops.HigherOrderOperator)
        or is_call(user, aten.view.dtype, aten.view_as_complex.default)
        or (is_view(user) and _needs_dense_rows(user))
        for user in node.users
    )


def _before_explicit_strides(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose strides may reach an `as_strided`. Most ops pass theirs on, and a matmul does not."""
    ops_that_name_strides = (aten.as_strided.default, aten.as_strided_scatter.default)
    waiting = [node for op in ops_that_name_strides for node in graph.find_nodes(op="call_function", target=op)]
    found: set[fx.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if is_call(node, ops.SCALED_MM, *MATMULS) else node.all_input_nodes
    return found


def allow_copies(node: fx.Node) -> None:
    """A view that was free on the old strides may need a copy on the new ones."""
    for user in node.users:
        if is_call(user, *RESHAPES):
            user.target = aten.reshape.default
        if is_view(user) and source(user) is node:
            allow_copies(user)
