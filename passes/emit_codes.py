"""On the CPU, lets a GEMM or attention give the next layer's codes, so that its result is never written as floats.

Where something else reads the floats too, or a norm comes first, the ops stay apart, and `chain_rows` joins them.
"""

import math
from typing import Any

import torch
from torch import fx

from quantpass.core import compat, numerics
from quantpass.core.formats import INT8
from quantpass.graph.unit import Unit
from quantpass.patterns.chain import is_row_step
from quantpass.patterns.nodes import constant, equal, is_call, same_shape, source, value
from quantpass.patterns.pointwise import Pointwise, read_pointwise
from quantpass.runtime import fused_ops, ops


def emit_codes(unit: Unit) -> None:
    if any(map(is_row_step, unit.calls(ops.QUANTIZE))):
        unit.read_sizes_early()
    for node in filter(is_row_step, unit.calls(ops.QUANTIZE)):
        given, between = compat.arguments_by_name(ops.QUANTIZE, node.args, node.kwargs), read_pointwise(source(node))
        is_plain = given["format"] == INT8.name and not given.get("norm") and given.get("mean") is None
        if not is_plain or value(source(node)).shape[1] % numerics.BLOCK or not _only_leads_to(node, between):
            continue
        rounding = given["rotate"], given.get("pre_scale"), given.get("scale")
        with unit.graph.inserting_before(node):
            if fused := _from_gemm(unit, node, between, rounding) or _from_attention(unit, node, between, rounding):
                node.replace_all_uses_with(fused)


def _only_leads_to(node: fx.Node, between: Pointwise) -> bool:
    parts, size = between.inner.union(between.inputs), value(source(node)).numel()
    return len(between.inputs) == 1 and all(
        equal(value(part).numel(), size) and all(user is node or user in between.inner for user in part.users)
        for part in parts
    )


def _from_gemm(unit: Unit, node: fx.Node, between: Pointwise, rounding: tuple[Any, ...]) -> fx.Node | None:
    (gemm,) = between.inputs
    if not is_call(gemm, ops.SCALED_MM) or not is_row_step(gemm) or value(source(gemm)).dtype != torch.int8:
        return None
    given = compat.arguments_by_name(ops.SCALED_MM, gemm.args, gemm.kwargs)
    gated, is_whole = bool(given.get("gated")), same_shape(value(gemm).shape, value(source(node)).shape)
    if not is_whole or len(given["weights"]) != 1 + gated or given.get("row_offsets") is not None:
        return None
    layer = *gemm.args[:5], given["format"], gated, given.get("activation")
    return unit.emit(fused_ops.MM_TO_CODES, *layer, between.formula, *rounding)


def _from_attention(unit: Unit, node: fx.Node, between: Pointwise, rounding: tuple[Any, ...]) -> fx.Node | None:
    (mixed,) = between.inputs
    if not is_call(mixed, ops.ATTENTION) or between.formula:
        return None
    if constant(math.prod(value(mixed).shape[2:])) != value(source(node)).shape[1]:
        return None
    may_round = compat.arguments_by_name(ops.ATTENTION, mixed.args, mixed.kwargs).get("may_round", False)
    return unit.emit(fused_ops.ATTENTION_TO_CODES, *mixed.args[:6], may_round, *rounding)
