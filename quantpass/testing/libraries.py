"""The vendor's 8-bit and 16-bit products, on CPU tensors. They refuse what torch refuses on a card."""

from typing import Any

import torch
from torch import Tensor


class Libraries:
    """Takes the place of `extern_kernels` in an interpreted wrapper."""

    def __init__(self, others: Any) -> None:
        self.others = others

    def __getattr__(self, name: str) -> Any:
        return getattr(self.others, name)

    def _int_mm(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        _require(len(left) > 16, "more than 16 rows")
        _multiply(left, right, out, (torch.int8, torch.int32), multiple=8)

    def _scaled_mm(self, left: Tensor, right: Tensor, *scales: Tensor, out: Tensor, **settings: Any) -> None:
        _require(all(scale.shape == () and scale.dtype == torch.float32 for scale in scales), "one fp32 scale a side")
        _multiply(left, right, out, (torch.float8_e4m3fn, settings["out_dtype"]), multiple=16)
        out *= scales[0] * scales[1]

    def mm_dtype(self, left: Tensor, right: Tensor, out_dtype: torch.dtype, out: Tensor) -> None:
        _multiply(left, right, out, (left.dtype, out_dtype), multiple=1)


def _multiply(left: Tensor, right: Tensor, out: Tensor, types: tuple[torch.dtype, torch.dtype], multiple: int) -> None:
    _require((left.dtype, right.dtype, out.dtype) == (types[0], *types), f"{types[0]} in and {types[1]} out")
    _require(all(size % multiple == 0 for size in right.shape), f"K and N in multiples of {multiple}")
    _require(left.is_contiguous() and right.t().is_contiguous() and out.is_contiguous(), "rows by columns")
    _require(out.shape == (len(left), right.shape[1]), "an output of the product's shape")
    out.copy_(left.double() @ right.double())


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"On a GPU, this library call needs {what}")
