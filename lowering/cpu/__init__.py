"""Lowerings to the C++ kernels in kernels/."""

import torch
from torch._inductor import cpp_builder, exc

from quantpass.core import compat, cpp
from quantpass.core.formats import FLOATS
from quantpass.errors import MissingCompilerError
from quantpass.lowering.cpu.experts import lower_expert_mm
from quantpass.lowering.cpu.gemm import lower_scaled_mm
from quantpass.lowering.cpu.quantize import lower_quantize
from quantpass.lowering.operands import Device


def _check(device: torch.device, dtype: torch.dtype | None = None) -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise MissingCompilerError(cpp.NO_COMPILER) from error


def has_attention() -> bool:
    """Whether the kernels have the processor's widest vectors, as they must to beat torch's own attention."""
    extensions = compat.vector_extensions()
    return "avx2" in extensions or "avx512_vnni" in extensions


DEVICE = Device(
    lower_quantize, lower_scaled_mm, lower_expert_mm, lambda dtype: FLOATS[torch.float32], _check, settings={}
)
