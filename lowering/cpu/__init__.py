"""Lowerings to the C++ kernels in kernels/."""

import torch
from torch._inductor import cpp_builder, exc

from quantpass.core import compat, cpp
from quantpass.errors import MissingCompilerError
from quantpass.lowering.cpu.experts import lower_expert_mm
from quantpass.lowering.cpu.gemm import lower_scaled_mm
from quantpass.lowering.cpu.quantize import lower_quantize
from quantpass.lowering.cpu.template import FEW_QUERIES
from quantpass.lowering.operands import Device


def _check(device: torch.device, dtype: torch.dtype | None = None) -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise MissingCompilerError(cpp.NO_COMPILER) from error


def has_attention(dtype: torch.dtype = torch.float32, most_queries: int | None = None) -> bool:
    """Whether our attention can beat torch's. It needs the processor's widest vectors, and has no products in fp16.

    Where the processor has those, ours pays only for a few queries, which mostly read.
    """
    extensions = compat.vector_extensions()
    is_native = dtype == torch.float16 and torch.cpu.get_capabilities().get("amx_fp16")
    is_few = most_queries is not None and most_queries <= FEW_QUERIES
    return ("avx2" in extensions or "avx512_vnni" in extensions) and (is_few or not is_native)


def multiplies_bf16() -> bool:
    return "avx512_vnni" in compat.vector_extensions() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


DEVICE = Device(
    lower_quantize,
    lower_scaled_mm,
    lower_expert_mm,
    cpp.float_rows,
    _check,
    settings={},
    sums_groups=True,
    convolves=True,
)
