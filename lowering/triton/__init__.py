"""Lowerings to the Triton templates in kernels/."""

import importlib.util

import torch

from quantpass import compat
from quantpass.errors import MissingCompilerError, UnsupportedDeviceError
from quantpass.lowering.operands import Device
from quantpass.lowering.triton.experts import lower_expert_mm
from quantpass.lowering.triton.gemm import lower_scaled_mm
from quantpass.lowering.triton.quantize import lower_quantize
from quantpass.lowering.triton.template import card, has_fp8

_OLDEST = 80


def _check(device: torch.device) -> None:
    remedy = "Compile this model with plain torch.compile, or move it to the CPU."
    if torch.version.hip is not None:
        raise UnsupportedDeviceError(f"quantpass has no kernels for AMD GPUs. {remedy}")
    if importlib.util.find_spec("triton") is None:
        raise MissingCompilerError(
            "The GPU kernels need Triton, which is not installed. Install a CUDA build of torch."
        )
    if (capability := card(device).cc) < _OLDEST:
        raise UnsupportedDeviceError(
            f"{device} is sm_{capability}, and the kernels need sm_{_OLDEST} (Ampere) or newer. {remedy}"
        )


# Without epilogue_fusion_first, the work after a GEMM can join the next kernel in place of the GEMM.
_SETTINGS = {"epilogue_fusion_first": True, **compat.EPILOGUES_ACROSS_VIEWS}

DEVICE = Device(lower_quantize, lower_scaled_mm, lower_expert_mm, lambda dtype: dtype, _check, _SETTINGS, has_fp8)
