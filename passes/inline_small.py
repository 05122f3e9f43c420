"""Applies Inductor's own decompositions, which tracing skipped, to the layers that are too small to quantize.

Inductor turns the smallest matmuls into a multiply and a sum. Those fuse, where a library call costs microseconds.
"""

import functools

from torch import fx
from torch._inductor.decomposition import select_decomp_table

from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import constant, value
from quantpass.plan import TOO_SMALL


def inline_small(unit: Unit) -> None:
    for node in (decision.linear.node for decision in unit.decisions if decision.choice.reason == TOO_SMALL):
        rule = select_decomp_table().get(node.target)
        if rule is None or not node.users or not _is_static(node):
            continue
        operands = list(map(value, node.args))
        with value(node).fake_mode:
            if rule(*operands, **node.kwargs) is NotImplemented:
                continue
        with unit.graph.inserting_before(node):
            node.replace_all_uses_with(unit.inline(functools.partial(rule, **node.kwargs), *node.args))


def _is_static(node: fx.Node) -> bool:
    """The rules apply to known sizes, and asking about others could add guards."""
    sizes = [size for operand in node.args for size in value(operand).shape]
    return None not in map(constant, sizes) and not any(isinstance(factor, fx.Node) for factor in node.kwargs.values())
