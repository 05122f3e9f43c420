"""The part of `rewrite` that is for a stack of experts."""

from typing import Any

import torch
from torch import fx

from quantpass import numerics, ops, steps
from quantpass.passes.unit import Unit
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, value
from quantpass.recipe import Scheme


def expert_product(unit: Unit, linear: Linear, x: fx.Node, scheme: Scheme, rows: torch.dtype) -> fx.Node:
    """The fp32 product of x's rows, each with its own expert. `rows` is the type of their codes."""
    assert linear.window is not None
    assert linear.experts is not None
    (n, k), count, like = linear.window[:2], linear.experts.number, value(linear.root)
    blanks = {
        "codes": like.new_empty((count * n, numerics.padded(k)), dtype=numerics.CODE_TYPES[scheme.dtype]),
        "scales": like.new_empty(count * n, dtype=torch.float32),
    }
    step = steps.QuantizeExperts(tuple(linear.window), count, linear.experts.stride, scheme)
    weight = unit.add_step(step, [linear.root], blanks)
    return unit.emit(
        ops.EXPERT_MM, unit.rows(x), _expert_of_each_row(unit, linear, x), *weight, count, rows, scheme.rotate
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
