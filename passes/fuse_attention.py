"""Gives attention on the CPU to our own kernel, which reads shared heads and boolean masks as they are."""

import torch
from torch import fx

from quantpass.core import compat
from quantpass.graph.strides import allow_copies, needs_own_memory
from quantpass.graph.unit import Unit
from quantpass.lowering.cpu import has_attention
from quantpass.patterns.attention import ATTENTIONS, HEAD_UNIT, Attention, match_attention
from quantpass.patterns.nodes import RESHAPES, aten, is_call, same_shape, value, width
from quantpass.plan import TOO_SMALL
from quantpass.runtime import ops

_SWAP = [0, 2, 1, 3]  # of heads and queries


def fuse_attention(unit: Unit) -> None:
    for node in (node for op in ATTENTIONS for node in unit.calls(op)):
        if (match := match_attention(node)) is None or any(map(needs_own_memory, match[1])):
            continue
        found, results = match
        query = value(found.query)
        if not query.is_cpu or not has_attention(query.dtype, compat.traced_range(query.shape[2])[1]):
            continue
        with unit.graph.inserting_before(node):
            while found.mask is not None and value(found.mask).dim() < 4:
                found = found._replace(mask=unit.emit(aten.unsqueeze.default, found.mask, 0))
            mixed = _attention(unit, found, query.dtype == torch.bfloat16 or _rounds_activations(unit))
            swapped = unit.emit(aten.permute.default, mixed, _SWAP)
        for result in results:
            result.replace_all_uses_with(swapped)
        for same in [user for user in swapped.users if is_call(user, *RESHAPES)]:
            if same_shape(value(same).shape, value(swapped).shape):
                same.replace_all_uses_with(swapped)
        for back in [user for user in swapped.users if is_call(user, aten.permute.default) and user.args[1] == _SWAP]:
            back.replace_all_uses_with(mixed)
        allow_copies(mixed)
        for dead in (*node.users, node):  # torch counts the op as random, and would keep it.
            unit.graph.erase_node(dead)


def _attention(unit: Unit, found: Attention, may_round: bool) -> fx.Node:
    """The kernels take whole vectors. Other heads, such as Stable Diffusion's 40, are padded with zeros."""
    if not any(spare := [-width(each) % HEAD_UNIT for each in found[:3] if value(each).is_floating_point()]):
        return unit.emit(ops.ATTENTION, *found, may_round)
    padded = [unit.emit(aten.constant_pad_nd.default, each, [0, int(n)]) for each, n in zip(found, spare, strict=False)]
    mixed = unit.emit(ops.ATTENTION, *padded, *found[3:], may_round)
    mixed = unit.emit(aten.slice.Tensor, mixed, 3, 0, int(width(found.value)))
    return unit.emit(aten.clone.default, mixed, memory_format=torch.contiguous_format)


def _rounds_activations(unit: Unit) -> bool:
    """bf16's error is far below int8's, but a weight-only or float model was promised float activations."""
    schemes = [decision.choice.scheme for decision in unit.decisions if decision.choice.reason != TOO_SMALL]
    return bool(schemes) and all(scheme and scheme.activations != "float" for scheme in schemes)
