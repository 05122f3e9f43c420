"""Makes one GEMM of activation(gate(x)) * up(x), so that neither factor is written to memory."""

import torch

from quantpass.core import formulas
from quantpass.graph.siblings import can_join, is_single, join
from quantpass.graph.unit import Unit
from quantpass.lowering import DEVICES
from quantpass.patterns.gated import match_gated
from quantpass.patterns.nodes import aten, value


def fuse_gates(unit: Unit) -> None:
    for product in unit.calls(aten.mul.Tensor):
        pair = match_gated(product, is_single)
        if pair is None or not value(product).is_contiguous():
            continue
        matrices, columns = (pair.gate.matrix, pair.up.matrix), (pair.gate.columns, pair.up.columns)
        activation = None if pair.activation == formulas.SILU else pair.activation
        if can_join(matrices) and (activation is None or DEVICES[value(product).device.type].gates_by_formula):
            with unit.graph.inserting_before(product):
                # A model may widen both factors, because their product would overflow fp16.
                dtype = torch.promote_types(value(product).dtype, value(matrices[0]).dtype)
                fused = join(unit, matrices, columns, dtype, gated=True, activation=activation)
                product.replace_all_uses_with(
                    unit.cast(unit.reshape(fused, value(product).shape), value(product).dtype)
                )
