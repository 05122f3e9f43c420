"""Lowers the ops that move offloaded weights to plain calls in the wrapper."""

from typing import Any

from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from quantpass.offloading.ops import FETCH, OFFLOADED_EXPERTS, PREFETCH, RELEASE, WAIT


def _outside_cuda_graphs(op: Any) -> None:
    """Plain torch.compile reaches these ops too, as transformers' `generate` does with CUDA graphs on."""

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        V.graph.disable_cudagraphs_reason = "an offloaded weight, which the host copies in at each call"
        return fallback_handler(op)(*args)


_outside_cuda_graphs(FETCH)
_outside_cuda_graphs(OFFLOADED_EXPERTS)


@register_lowering(WAIT, type_promotion_kind=None)
def _wait(handles: Any, layouts: Any, work: None, after: Any) -> list[Any]:
    # The pass leaves the work beside the node: an argument would have to be built from more nodes.
    expression = V.graph.current_node.meta["work"]
    expression = V.graph.sizevars.simplify(expression.subs(dict.fromkeys(free_unbacked_symbols(expression), 1)))
    weights = ir.FallbackKernel.create(
        WAIT, handles, layouts, int(expression) if expression.is_number else expression, after
    )
    # Inductor takes an op's results for its own, and would put later activations in them.
    V.graph.never_reuse_buffers.update(weight.get_name() for weight in weights)
    V.graph.unaligned_buffers.difference_update(weight.get_name() for weight in weights)
    return [ir.TensorBox.create(weight) for weight in weights]


def _in_order(op: Any) -> None:
    @register_lowering(op, type_promotion_kind=None)
    def lower(weights: Any, handles: Any) -> None:
        for weight in weights:  # Pointwise readers are lazy, and would otherwise be computed after the op.
            V.graph.mark_buffer_mutated(weight.get_name())
        ir.FallbackKernel.create(op, weights, handles)


_in_order(PREFETCH)
_in_order(RELEASE)
