"""Lowers `scaled_mm` to one C++ kernel, with the pointwise work that follows as its epilogue."""

import functools
from collections.abc import Sequence
from typing import Any

from torch._inductor.virtualized import V

from quantpass.core.cpp import GEMM
from quantpass.lowering.cpu.epilogue import BLOCK_N, STRIP_ROWS, follows_product, strip_loops, whole_loops
from quantpass.lowering.cpu.template import FEW_ROWS, fill, rows_case, template_buffer
from quantpass.lowering.cpu.values import Values
from quantpass.lowering.operands import Buffer, Gemm, size_range


def lower_scaled_mm(call: Gemm) -> Any:
    return template_buffer(call.layout, list(call.inputs.values()), functools.partial(_write, call))


def _write(call: Gemm, kernel: Any, product: Buffer, others_read_it: bool, epilogue: Sequence[Any]) -> str:
    by_strip = bool(epilogue) and follows_product(product, epilogue)
    keep_product = others_read_it or not by_strip
    outputs = {"product": product} if keep_product else {}
    outputs |= {"result": epilogue[-1]} if epilogue else {}
    aliases = {} if keep_product else {product.get_name(): epilogue[-1].get_name()}
    signature = kernel.def_kernel(inputs=call.inputs, outputs=outputs, aliases=aliases)
    fused = strip_loops(kernel, call.dtype, product, epilogue) if by_strip else ""
    if keep_product:
        V.graph.removed_buffers.discard(product.get_name())  # Reading it from the strip marked it as unused.
    operands = Values(kernel, call.m).of(vars(call))
    return fill(
        "gemm.cpp.jinja",
        GEMM,
        kernel,
        call.inputs,
        signature=signature,
        call=call,
        operands=operands,
        case=rows_case(*size_range(call.m)),
        constants=(FEW_ROWS, STRIP_ROWS, BLOCK_N),
        product=product if keep_product else None,
        fused=fused,
        afterwards="" if by_strip else whole_loops(kernel, epilogue),
        streamed=[*outputs, *_whole_inputs(kernel, product, epilogue if by_strip else ())],
    )


def _whole_inputs(kernel: Any, product: Buffer, epilogue: Sequence[Any]) -> list[str]:
    """The epilogue's inputs that are as large as the product, such as a residual."""
    return [
        argument
        for name, argument in kernel.args.input_buffers.items()
        if any(name in node.get_read_names() for node in epilogue)
        and V.graph.sizevars.statically_known_equals(V.graph.get_numel(name), product.get_numel())
    ]
