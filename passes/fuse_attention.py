"""Gives attention on the CPU to our own kernel, which reads shared heads and boolean masks as they are.

On AMX, long fp32 attention in a quantized model goes to torch's bf16 kernel instead.
"""

import torch
from torch import fx

from quantpass.core import compat
from quantpass.graph.strides import allow_copies, needs_own_memory
from quantpass.graph.unit import Unit
from quantpass.lowering.cpu import has_attention, has_bf16_tiles
from quantpass.patterns.attention import ATTENTIONS, match_attention
from quantpass.patterns.nodes import aten, value
from quantpass.plan import TOO_SMALL
from quantpass.runtime import ops

# With fewer queries, torch does not lay the keys out for AMX.
_TILED_QUERIES = 64


def fuse_attention(unit: Unit) -> None:
    for node in (node for op in ATTENTIONS for node in unit.calls(op)):
        if (match := match_attention(node)) is None or any(map(needs_own_memory, match[1])):
            continue
        found, results = match
        fewest, most = compat.traced_range((query := value(found.query)).shape[2])
        if query.dtype == torch.float32 and fewest >= _TILED_QUERIES and has_bf16_tiles() and _rounds_activations(unit):
            _narrow(unit, node, results)
            continue
        if not has_attention(query.dtype, most):
            continue
        with unit.graph.inserting_before(node):
            while found.mask is not None and value(found.mask).dim() < 4:
                found = found._replace(mask=unit.emit(aten.unsqueeze.default, found.mask, 0))
            mixed = unit.emit(aten.permute.default, unit.emit(ops.ATTENTION, *found), [0, 2, 1, 3])
        for result in results:
            result.replace_all_uses_with(mixed)
        allow_copies(mixed)
        for dead in (*node.users, node):  # torch counts the op as random, and would keep it.
            unit.graph.erase_node(dead)


def _rounds_activations(unit: Unit) -> bool:
    """bf16's error is far below int8's, but a weight-only or float model was promised float activations."""
    schemes = [decision.choice.scheme for decision in unit.decisions if decision.choice.reason != TOO_SMALL]
    return bool(schemes) and all(scheme and scheme.activations != "float" for scheme in schemes)


def _narrow(unit: Unit, node: fx.Node, results: list[fx.Node]) -> None:
    """The casts fuse into the kernels on either side. The mask stays fp32."""
    with unit.graph.inserting_before(node):
        operands = [unit.cast(operand, torch.bfloat16) for operand in node.args[:3]]  # type: ignore[arg-type]
        narrow = unit.emit(node.target, *operands, *node.args[3:], **node.kwargs)
        mixed = unit.cast(narrow if results == [node] else unit.output(narrow, 0), torch.float32)
    for result in results:
        result.replace_all_uses_with(mixed)
    for dead in (*node.users, node):
        unit.graph.erase_node(dead)
