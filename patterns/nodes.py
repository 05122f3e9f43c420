"""Questions about single nodes. None of them adds a guard on a symbolic size."""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantpass.core.formats import FLOATS

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for."""
    return node.meta.get("val")


def source(node: fx.Node) -> fx.Node:
    """The first argument of an op that takes a tensor first."""
    return node.args[0]  # type: ignore[return-value]


def is_call(node: object, *targets: Any) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def is_tensor(operand: object) -> TypeGuard[fx.Node]:
    """Even an op's `Tensor` argument may be a Python number, or a node for a symbolic one."""
    return isinstance(operand, fx.Node) and isinstance(value(operand), torch.Tensor)


def width(node: fx.Node) -> Any:
    """The size of a tensor's last axis, and 1 if it has no axes."""
    return value(node).shape[-1] if value(node).dim() else 1


def is_view(node: fx.Node) -> bool:
    if is_call(node, operator.getitem):
        return is_view(source(node))
    if node.target is aten.view.dtype:
        return False
    return is_call(node, *RESHAPES) or getattr(node.target, "is_view", False)


def is_float_cast(node: object) -> TypeGuard[fx.Node]:
    return is_call(node, CAST) and value(node).dtype in FLOATS and value(source(node)).dtype in FLOATS


def keeps_order(node: fx.Node) -> bool:
    """Whether a node holds its argument's elements, in the same order."""
    if is_call(node, aten.expand.default):
        return equal(value(node).numel(), value(source(node)).numel())
    return is_call(node, *RESHAPES, aten.clone.default, aten.alias.default)


def without_casts(node: fx.Node) -> fx.Node:
    while is_float_cast(node):
        node = source(node)
    return node


def equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def constant(size: Any) -> int | None:
    """A size's value when it is the same on every call."""
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size
