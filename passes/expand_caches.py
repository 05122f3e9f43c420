"""On a GPU, writes the ops of an int8 key-value cache as plain ones, from which Inductor makes Triton kernels.

A decode step then reads the codes where they lie. A prompt gets floats, and the card's own attention.
"""

import functools

from torch import fx

from quantpass.graph.unit import Unit
from quantpass.patterns.attention import GPU_ATTENTIONS, match_attention
from quantpass.patterns.nodes import constant, value
from quantpass.runtime import cache_ops


def expand_caches(unit: Unit) -> None:
    for node in (node for op in GPU_ATTENTIONS for node in unit.calls(op)):
        _attend_on_codes(unit, node)
    unit.graph.eliminate_dead_code()
    for op, definition in ((cache_ops.TO_CACHE, cache_ops.encode), (cache_ops.FROM_CACHE, cache_ops.decode)):
        for node in (node for node in unit.calls(op) if not value(node).is_cpu):
            with unit.graph.inserting_before(node):
                node.replace_all_uses_with(unit.inline(definition, *node.args))


def _attend_on_codes(unit: Unit, node: fx.Node) -> None:
    if (match := match_attention(node)) is None:
        return
    found, results = match
    query, key, values = map(value, found[:3])
    if key.is_floating_point() or constant(query.shape[2]) != 1 or found.causal or key.shape[1] != values.shape[1]:
        return
    with unit.graph.inserting_before(node):
        mixed = unit.inline(functools.partial(cache_ops.attend, scale=found.scale), *found[:4])
    for result in results:
        result.replace_all_uses_with(mixed)
    for dead in (*node.users, node):  # torch counts the op as random, and would keep it.
        unit.graph.erase_node(dead)
