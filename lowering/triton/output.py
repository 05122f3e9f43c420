"""The last steps of `scaled_mm`, as Inductor's scalar ops. Every GPU kernel ends with these, and so rounds alike."""

from typing import Any

import torch
from torch._inductor.virtualized import ops

from quantpass.core import formulas
from quantpass.lowering.operands import ExpertGemm, Gemm


def finished(call: Gemm | ExpertGemm, product: Any, up: Any = None) -> Any:
    """An output element, from its rescaled fp32 sum, or from both of a gated pair."""
    if call.gated:
        activation = formulas.SILU if call.activation is None else call.activation
        gate = formulas.evaluate(
            activation,
            [product],
            lambda name, *args: getattr(ops, name)(*args),
            lambda x: ops.constant(x, torch.float32),
        )
        product = ops.mul(gate, up)
    return rounded(product, call.dtype)


def rounded(x: Any, dtype: torch.dtype) -> Any:
    """An fp32 value as memory of this type would hold it. Inductor leaves out a plain cast that it can fuse."""
    if dtype == torch.float32:
        return x
    narrow = ops.to_dtype(x, dtype, src_dtype=torch.float32, use_compute_types=False)
    return ops.to_dtype(narrow, torch.float32, src_dtype=dtype)
