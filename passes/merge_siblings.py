"""Makes one GEMM of layers that read the same codes one after another, such as q, k and v.

Layers with another GEMM between them stay apart: merging the cross-attention projections of a
whole decoder would keep all their outputs alive at once.
"""

import torch
from torch import fx

from quantpass.graph.siblings import Gemm, can_join, join, staged_bytes
from quantpass.graph.strides import allow_copies, needs_own_memory
from quantpass.graph.unit import Unit
from quantpass.offloading.ops import FETCH
from quantpass.patterns.nodes import CAST, RESHAPES, aten, equal, is_call, is_view, value, width
from quantpass.runtime import ops

MAX_SIBLINGS = 4


def merge_siblings(unit: Unit) -> None:
    groups: list[list[fx.Node]] = []
    for node in unit.calls(ops.SCALED_MM):
        if _has_epilogue(node) or needs_own_memory(node):
            groups.append([])
        elif groups and 0 < len(groups[-1]) < MAX_SIBLINGS and _can_merge(unit, [*groups[-1], node]):
            if all(_move_before(argument, groups[-1][0]) for argument in node.all_input_nodes):
                groups[-1].append(node)
            else:
                groups.append([node])
        else:
            groups.append([node])
    for group in groups:
        if len(group) > 1:
            _merge(unit, group)


def _can_merge(unit: Unit, group: list[fx.Node]) -> bool:
    """One launch needs all its weights on the device at once, which an offload budget may not allow."""
    return can_join(group) and sum(staged_bytes(Gemm(*node.args).weights[0]) for node in group) <= unit.launch_capacity


def _merge(unit: Unit, group: list[fx.Node]) -> None:
    with unit.graph.inserting_before(group[0]):
        merged, start = join(unit, group), 0
        for node in group:
            end = start + value(node).shape[1]
            node.replace_all_uses_with(part := unit.emit(aten.slice.Tensor, merged, 1, start, end))
            allow_copies(part)
            start = end


def _has_epilogue(node: fx.Node) -> bool:
    """Whether pointwise work reads the whole result. It fuses into a GEMM, but not into a part of one."""
    for user in node.users:
        if is_call(user, *RESHAPES) and equal(width(user), width(node)):
            if _has_epilogue(user):
                return True
        elif _is_pointwise(user) and not _is_rescaling(user):
            return True
    return False


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is CAST


def _is_rescaling(node: fx.Node) -> bool:
    """A query times a constant, or a cast on the way to a norm, is no reason to give up a merge."""
    if node.target is CAST or (is_call(node, aten.mul.Tensor) and len(node.all_input_nodes) == 1):
        return not _has_epilogue(node)
    return False


def _move_before(node: fx.Node, anchor: fx.Node) -> bool:
    """Makes a weight's codes, or a slice of a bias, available at `anchor`."""
    if node < anchor:
        return True
    cheap = is_view(node) or is_call(node, FETCH)
    if cheap and all(_move_before(argument, anchor) for argument in node.all_input_nodes):
        anchor.prepend(node)
        return True
    return False
