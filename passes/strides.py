"""For passes that give a result other strides than it had."""

import torch
from torch import fx

from quantpass.patterns.nodes import RESHAPES, aten, is_call, is_view, source


def needs_own_memory(node: fx.Node) -> bool:
    """Whether something depends on the result's strides."""
    return any(
        user.op == "output"
        or isinstance(user.target, torch._ops.HigherOrderOperator)
        or is_call(user, aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)
        or (is_view(user) and needs_own_memory(user))
        for user in node.users
    )


def allow_copies(node: fx.Node) -> None:
    """A view that was free on the old strides may need a copy on the new ones."""
    for user in node.users:
        if is_call(user, *RESHAPES):
            user.target = aten.reshape.default
        if is_view(user) and source(user) is node:
            allow_copies(user)
