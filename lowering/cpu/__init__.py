"""Lowerings to the C++ kernels in kernels/."""

import torch
from torch._inductor import cpp_builder, exc

from quantpass.core import compat, cpp
from quantpass.core.formats import FLOATS
from quantpass.errors import MissingCompilerError
from quantpass.lowering.cpu.experts import lower_expert_mm
from quantpass.lowering.cpu.gemm import lower_scaled_mm
from quantpass.lowering.cpu.quantize import lower_quantize
from quantpass.lowering.cpu.template import FEW_ROWS
from quantpass.lowering.operands import Device

_NATIVE_PRODUCTS = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("amx_fp16",)}


def _check(device: torch.device, dtype: torch.dtype | None = None) -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise MissingCompilerError(cpp.NO_COMPILER) from error


def has_bf16_tiles() -> bool:
    """Whether torch's attention runs on AMX in bf16, which does sixteen times fp32's work in a cycle."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) and "amx_tile" in compat.vector_extensions()


def has_attention(dtype: torch.dtype = torch.float32, most_queries: int | None = None) -> bool:
    """Whether our attention can beat torch's. It needs the processor's widest vectors, and it multiplies in fp32.

    Where the processor multiplies 16-bit floats itself, that pays only for a few queries, which mostly read.
    """
    extensions, has = compat.vector_extensions(), torch.cpu.get_capabilities()
    is_native = any(map(has.get, _NATIVE_PRODUCTS.get(dtype, ())))
    is_few = most_queries is not None and most_queries <= FEW_ROWS
    return ("avx2" in extensions or "avx512_vnni" in extensions) and (is_few or not is_native)


DEVICE = Device(
    lower_quantize, lower_scaled_mm, lower_expert_mm, lambda dtype: FLOATS[torch.float32], _check, settings={}
)
