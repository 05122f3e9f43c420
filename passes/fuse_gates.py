"""Makes one GEMM of activation(gate(x)) * up(x), so that neither factor is written to memory."""

from typing import Any

import torch
from torch import fx

from quantpass.core import formulas
from quantpass.graph.siblings import can_join, is_single, join
from quantpass.graph.unit import Unit
from quantpass.patterns.gated import Gated, match_gated
from quantpass.patterns.nodes import aten, is_call, value
from quantpass.runtime import ops


def fuse_gates(unit: Unit) -> None:
    for product in unit.calls(aten.mul.Tensor):
        pair = match_gated(product, lambda node: is_single(node) or is_call(node, ops.EXPERT_MM))
        if pair is None or not value(product).is_contiguous():
            continue
        matrices, columns = (pair.gate.matrix, pair.up.matrix), (pair.gate.columns, pair.up.columns)
        activation = None if pair.activation == formulas.SILU else pair.activation
        is_experts = _is_both_halves(pair)
        if is_experts or can_join(matrices):
            with unit.graph.inserting_before(product):
                # A model may widen both factors, because their product would overflow fp16.
                dtype, gate = (
                    torch.promote_types(value(product).dtype, value(matrices[0]).dtype),
                    {"gated": True, "activation": activation},
                )
                fused = (
                    _gated_experts(unit, matrices[0], dtype, gate)
                    if is_experts
                    else join(unit, matrices, columns, dtype, **gate)
                )
                product.replace_all_uses_with(
                    unit.cast(unit.reshape(fused, value(product).shape), value(product).dtype)
                )


def _is_both_halves(pair: Gated) -> bool:
    """Whether the gate is the first half of one stack of experts, and its partner the second."""
    node, half = pair.gate.matrix, len(pair.gate.columns)
    is_one = is_call(node, ops.EXPERT_MM) and pair.up.matrix is node and "gated" not in node.kwargs
    return is_one and (pair.gate.columns, pair.up.columns) == (range(half), range(half, value(node).shape[1]))


def _gated_experts(unit: Unit, node: fx.Node, dtype: torch.dtype, gate: dict[str, Any]) -> fx.Node:
    fused = unit.emit(ops.EXPERT_MM, *node.args[:-1], dtype, **node.kwargs, **gate)
    fused.meta["decisions"] = node.meta["decisions"]
    return fused
