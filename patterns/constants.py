"""Values that a graph computes from the model's own tensors alone, and so need computing only once."""

import operator
from collections.abc import Callable

import torch
from torch import fx

from quantpass.patterns.nodes import aten, constant, is_call, value


def match_constant(result: fx.Node, is_constant: Callable[[fx.Node], bool]) -> list[fx.Node] | None:
    """All the nodes that `result` depends on, in order. Its graph inputs are among them."""
    found, waiting = set(), [result]
    while waiting:
        if (node := waiting.pop()) in found:
            continue
        if not (is_constant(node) and _stays(node) if node.op == "placeholder" else _is_repeatable(node)):
            return None
        found.add(node)
        waiting += node.all_input_nodes
    return sorted(found)


def is_written(node: fx.Node) -> bool:
    """Whether the graph changes one of its inputs."""
    return any(is_call(user, aten.copy_.default) and user.args[0] is node for user in node.users)


def _stays(node: fx.Node) -> bool:
    tensor = value(node)
    return all(map(constant, tensor.shape)) and not tensor.is_complex() and not is_written(node)


def _is_repeatable(node: fx.Node) -> bool:
    if is_call(node, operator.getitem):
        return True
    op = node.target
    if (
        not isinstance(op, torch._ops.OpOverload)
        or op._schema.is_mutable
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return False
    is_known = op.namespace in ("aten", "prims") and "inductor" not in op.name()
    is_number = isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    return (is_known or op.name() == "quantpass::quantize_weight") and not is_number
