"""Writes the product of rows with a stack of experts as `expert_mm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from quantpass.core.formats import Format
from quantpass.graph.unit import Unit
from quantpass.offloading.ops import FETCH, OFFLOADED_EXPERTS
from quantpass.patterns.experts import Experts
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, is_call, source, value
from quantpass.recipe import Scheme
from quantpass.runtime import ops


def expert_product(
    unit: Unit, linear: Linear, x: fx.Node, weight: Sequence[Any], scheme: Scheme, rows: Format, dtype: torch.dtype
) -> fx.Node:
    """The product of x's rows, each with its own expert. `rows` is the format of their codes."""
    assert isinstance(linear.weight, Experts)
    codes, scales, pre_scale, _, static = weight
    operands, count = (unit.rows(x), _expert_of_each_row(unit, linear.weight, x)), linear.weight.shape[0]
    if linear.stored and is_call(codes, FETCH):
        return unit.emit(OFFLOADED_EXPERTS, *operands, source(codes), scales, pre_scale, static, count, scheme.encode())
    settings = count, scheme.dtype, rows.name, scheme.rotate, dtype
    return unit.emit(ops.EXPERT_MM, *operands, codes, scales, *settings, pre_scale=pre_scale, scale=static)


def _expert_of_each_row(unit: Unit, experts: Experts, x: fx.Node) -> fx.Node:
    count, ends, ids = experts.shape[0], experts.ends, experts.ids

    def numbers(size: Any) -> fx.Node:
        settings = {"start": 0, "step": 1, "dtype": torch.int64, "device": value(x).device, "requires_grad": False}
        with value(x).fake_mode:
            return unit.emit(torch.ops.prims.iota.default, unit.size(size), **settings)

    if ends is not None:
        row = unit.emit(aten.unsqueeze.default, numbers(value(x).shape[0]), 1)
        return unit.emit(aten.sum.dim_IntList, unit.emit(aten.le.Tensor, ends, row), [1])
    # Indexing wraps negative ids and checks the bounds, as it did on the weight.
    ids = numbers(count) if ids is None else unit.emit(aten.index.Tensor, numbers(count), [ids])
    column = unit.emit(aten.unsqueeze.default, ids, 1)
    return unit.emit(
        aten.reshape.default, unit.emit(aten.expand.default, column, [-1, unit.size(value(x).shape[1])]), [-1]
    )
