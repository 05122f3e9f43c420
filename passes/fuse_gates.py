"""Makes one GEMM of silu(gate(x)) * up(x), so that neither factor is written to memory."""

from quantpass.passes.siblings import can_join, is_single, join
from quantpass.passes.unit import Unit
from quantpass.patterns.gated import match_gated
from quantpass.patterns.nodes import aten, value


def fuse_gates(unit: Unit) -> None:
    for product in unit.calls(aten.mul.Tensor):
        pair = match_gated(product, is_single)
        if pair is not None and can_join(pair) and value(product).is_contiguous():
            with unit.graph.inserting_before(product):
                fused = unit.reshape(join(unit, pair, gated=True), value(product).shape)
                product.replace_all_uses_with(unit.cast(fused, value(product).dtype))
