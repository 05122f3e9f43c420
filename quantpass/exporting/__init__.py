"""Layer 6: AOTInductor packages that hold quantized weights and our kernels."""

from quantpass.exporting.package import export
from quantpass.exporting.program import quantize_program

__all__ = ["export", "quantize_program"]
