"""The ways to run a bf16 model that the GPU benchmark compares."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantpass import Backend, Recipe
from quantpass.core import numerics
from quantpass.core.formats import FP8, INT8
from quantpass.runtime import ops

BASELINE = "bf16"
_compile = functools.partial(torch.compile, dynamic=False)


class IntMmLinear(nn.Module):
    """Per-row W8A8 on torch._int_mm, with Inductor left to fuse what it can."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.scales = numerics.row_scales(layer.weight.float(), INT8)
        self.codes = INT8.encode(layer.weight.float(), self.scales)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
        codes = F.pad((rows / scales).round().to(torch.int8), (0, 0, 0, max(17 - len(rows), 0)))  # It needs M > 16.
        y = torch._int_mm(codes, self.codes.t())[: len(rows)] * scales * self.scales
        return (y if self.bias is None else y + self.bias).to(x.dtype).view(*x.shape[:-1], -1)


def _int_mm(model: nn.Module) -> Any:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, IntMmLinear(child))
    return _compile(model)


def _torchao(model: nn.Module) -> Any:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = copy.deepcopy(model)
    # Its recommended settings are global, and would change the other rivals too.
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return _compile(model)


RIVALS: dict[str, Callable[[nn.Module], Any]] = {
    BASELINE: _compile,  # Inductor calls cuBLAS for its matmuls.
    "quantpass": lambda model: _compile(model, backend=Backend()),
    "quantpass weight-only": lambda model: _compile(model, backend=Backend(Recipe(activations="float"))),
    "quantpass FP8": lambda model: _compile(model, backend=Backend(Recipe("fp8"))),
    "_int_mm": _int_mm,
    "torchao": _torchao,
}


def bare_gemm(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    return ops.scaled_mm(codes, scales, [weight], [weight_scales], [None], torch.bfloat16, INT8.name)


def gemm_rivals(size: int) -> dict[str, Callable[[], Tensor]]:
    """The GEMM alone, on inputs that are already quantized."""
    x, weight = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    left, right = (numerics.quantize_weight(matrix, INT8, rotated=False, per_row=True)[:2] for matrix in (x, weight))

    def int_mm(codes: Tensor, scales: Tensor, other: Tensor, other_scales: Tensor) -> Tensor:
        return (torch._int_mm(codes, other.t()) * scales[:, None] * other_scales).bfloat16()

    return {
        BASELINE: lambda: x @ weight.t(),
        "quantpass": functools.partial(_compile(bare_gemm, backend=Backend()), *left, *right),
        "_int_mm": functools.partial(_compile(int_mm), *left, *right),
    }


def fp8_rivals(size: int) -> dict[str, Callable[[], Tensor]]:
    """An FP8 GEMM with row scales, a bias and a GELU, which ours has as its epilogue."""
    x, weight = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    weight, bias = weight * size**-0.5, x[0].clone()
    (codes, scales), (other, other_scales) = (
        numerics.quantize_weight(matrix, FP8, False, True)[:2] for matrix in (x, weight)
    )

    def ours() -> Tensor:
        return F.gelu(ops.scaled_mm(codes, scales, [other], [other_scales], [bias], torch.bfloat16, FP8.name))

    def theirs() -> Tensor:
        left, right = codes.view(torch.float8_e4m3fn), other.view(torch.float8_e4m3fn).t()
        factors = scales[:, None], other_scales[None, :]
        return F.gelu(torch._scaled_mm(left, right, *factors, bias, out_dtype=torch.bfloat16, use_fast_accum=True))

    return {
        BASELINE: _compile(lambda: F.gelu(F.linear(x, weight, bias))),
        "quantpass FP8": _compile(ours, backend=Backend()),
        "_scaled_mm": _compile(theirs),
    }
