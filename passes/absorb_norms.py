"""Moves a norm into the quantize op that reads it, which saves a kernel and a trip through memory."""

from torch import fx

from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import aten, equal, is_call, keeps_order, source, value, width
from quantpass.patterns.norm import Norm, match_norm
from quantpass.runtime import ops


def absorb_norms(unit: Unit) -> None:
    for node in unit.calls(ops.QUANTIZE):
        output = source(node)
        while keeps_order(output):
            output = source(output)
        norm = match_norm(output)
        if norm is None or not equal(width(output), width(source(node))):
            continue
        if any(_other_readers(part, norm.inner) for part in norm.inner - {output}):
            continue  # Inductor would compute the statistics anyway.
        # A norm that feeds a residual too, as BERT's do, is written out by the same kernel.
        keep = bool(_other_readers(output, {node}))
        if keep and not (value(output).is_contiguous() and _can_run_at(node, output)):
            continue
        _absorb(unit, node, norm, output, keep)


def _absorb(unit: Unit, node: fx.Node, norm: Norm, output: fx.Node, keep: bool) -> None:
    with unit.graph.inserting_before(output if keep else node):
        fused = unit.emit(
            ops.QUANTIZE,
            unit.rows(norm.input),
            *node.args[1:],
            **node.kwargs,
            norm=" ".join(norm.steps),
            eps=norm.eps,
            operands=[unit.rows(operand) for operand in norm.operands] or None,
            norm_dtype=value(output).dtype,
            keep_norm=keep or None,
        )
        if keep:
            output.replace_all_uses_with(unit.reshape(unit.output(fused, ops.NORMED), value(output).shape))
    node.replace_all_uses_with(fused)
    unit.graph.erase_node(node)


def _other_readers(node: fx.Node, expected: set[fx.Node] | frozenset[fx.Node]) -> list[fx.Node]:
    """What reads a node's values, through reshapes, besides `expected`."""
    readers = []
    for user in node.users:
        if user not in expected and not is_call(user, aten.sym_size.int):
            readers += _other_readers(user, expected) if keeps_order(user) else [user]
    return readers


def _can_run_at(node: fx.Node, place: fx.Node) -> bool:
    return all(argument < place for argument in node.all_input_nodes if argument is not source(node))
