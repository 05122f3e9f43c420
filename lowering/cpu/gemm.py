"""Lowers `scaled_mm` to one C++ kernel, with the pointwise work that follows as its epilogue."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.codegen.cpp_gemm_template import gen_2d_view_of_epilogue_buf
from torch._inductor.virtualized import V

from quantpass.lowering.cpu.template import FEW_ROWS, fill, rows_case, template_buffer
from quantpass.lowering.operands import Buffer, Gemm, size_range

# As in kernels/prelude.h. The kernel asserts that they agree.
STRIP_ROWS, BLOCK_N = 16, 96
# Calls on fp32 vectors that kernels/functions.h does several times faster. They are most of a GELU.
_OWN_FUNCTIONS = re.compile(r"\b(tmp\d+)\.(erf|tanh)\(\)")


def lower_scaled_mm(call: Gemm) -> Any:
    return template_buffer(call.layout, list(call.inputs.values()), functools.partial(_write, call))


def _write(call: Gemm, kernel: Any, product: Buffer, others_read_it: bool, epilogue: Sequence[Any]) -> str:
    keep_product = others_read_it or not epilogue
    outputs = {"product": product} if keep_product else {}
    outputs |= {"result": epilogue[-1]} if epilogue else {}
    aliases = {} if keep_product else {product.get_name(): epilogue[-1].get_name()}
    signature = kernel.def_kernel(inputs=call.inputs, outputs=outputs, aliases=aliases)
    fused = _epilogue_loops(kernel, call.dtype, product, epilogue) if epilogue else ""
    if keep_product:
        V.graph.removed_buffers.discard(product.get_name())  # Reading it from the strip marked it as unused.

    return fill(
        "gemm.cpp.jinja",
        ["sums.h", "gemm.h"],
        kernel,
        call.inputs,
        signature=signature,
        call=call,
        rows=rows_case(*size_range(call.m)),
        bias_dtype=next((bias.get_dtype() for bias in call.biases if bias is not None), torch.float32),
        constants=(FEW_ROWS, STRIP_ROWS, BLOCK_N),
        product=product if keep_product else None,
        fused=fused,
        streamed=[*outputs, *_whole_inputs(kernel, product, fused)],
    )


def _whole_inputs(kernel: Any, product: Buffer, loops: str) -> list[str]:
    """The epilogue's inputs that are as large as the product, such as a residual."""
    return [
        argument
        for name, argument in kernel.args.input_buffers.items()
        if re.search(rf"\b{argument}\b", loops)
        and V.graph.sizevars.statically_known_equals(V.graph.get_numel(name), product.get_numel())
    ]


def _epilogue_loops(kernel: Any, dtype: torch.dtype, product: Buffer, epilogue: Sequence[Any]) -> str:
    """Inductor's loops for the fused nodes over rows m0:m1 and columns n0:n1, reading `strip`."""
    result, reindexers = gen_2d_view_of_epilogue_buf(epilogue[-1], product, epilogue, [], [None] * len(epilogue))
    kernel.define_stack_allocated_buffer("strip", [STRIP_ROWS, BLOCK_N], dtype)  # The GEMM allocates it.
    strip = kernel.slice_nd(kernel.local_buffers["strip"], [(0, "m1 - m0"), (0, "n1 - n0")])
    block = kernel.slice_nd(result, [("m0", "m1"), ("n0", "n1")])
    loops = kernel.store_output(block, strip, product, epilogue, offsets=("m0", "n0"), reindexers=reindexers)
    return loops if re.search(r"\bdouble\b", loops) else _OWN_FUNCTIONS.sub(r"qp::on_lanes<qp::\2>(\1)", loops)
