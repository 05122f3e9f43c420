"""Writes the product of rows with a stack of experts as `expert_mm`."""

from typing import Any

import torch
from torch import fx

from quantpass.core import numerics
from quantpass.core.formats import Format
from quantpass.graph import steps
from quantpass.graph.unit import Unit
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, value
from quantpass.recipe import Scheme
from quantpass.runtime import ops


def expert_product(unit: Unit, linear: Linear, x: fx.Node, scheme: Scheme, rows: Format) -> fx.Node:
    """The fp32 product of x's rows, each with its own expert. `rows` is the format of their codes."""
    assert linear.window is not None
    assert linear.experts is not None
    (n, k), count, like = linear.window[:2], linear.experts.number, value(linear.root)
    blanks = dict(zip(("codes", "scales"), numerics.blank_weight(like, scheme.format, count * n, k), strict=True))
    step = steps.QuantizeExperts(tuple(linear.window), count, linear.experts.stride, scheme)
    weight = unit.add_step(step, [linear.root], blanks)
    return unit.emit(
        ops.EXPERT_MM,
        unit.rows(x),
        _expert_of_each_row(unit, linear, x),
        *weight,
        count,
        scheme.dtype,
        rows.name,
        scheme.rotate,
    )


def _expert_of_each_row(unit: Unit, linear: Linear, x: fx.Node) -> fx.Node:
    assert linear.experts is not None
    count, _, ends, ids = linear.experts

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
