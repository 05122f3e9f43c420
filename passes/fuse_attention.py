"""Gives attention on the CPU to our own kernel, which reads shared heads and boolean masks as they are."""

from quantpass.core import compat
from quantpass.graph.strides import allow_copies, needs_own_memory
from quantpass.graph.unit import Unit
from quantpass.lowering.cpu import has_attention
from quantpass.patterns.attention import ATTENTIONS, match_attention
from quantpass.patterns.nodes import aten, value
from quantpass.runtime import ops


def fuse_attention(unit: Unit) -> None:
    for node in (node for op in ATTENTIONS for node in unit.calls(op)):
        if (match := match_attention(node)) is None or any(map(needs_own_memory, match[1])):
            continue
        found, results = match
        if not has_attention((query := value(found.query)).dtype, compat.traced_range(query.shape[2])[1]):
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
