"""Registers the rules that send a stored weight's uncompiled matmuls to our kernels."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.core import compat, forks
from quantpass.tensor import RULES, QuantizedTensor

aten = torch.ops.aten
_MATMULS = ("linear", "mm", "addmm", "bmm", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def _matmul(op: Any, *args: Any, **kwargs: Any) -> Any:
    """In traced code a matmul is left as dequantize and a float matmul, for the passes to rewrite."""
    if any(type(arg.scales) is not Tensor for arg in args if isinstance(arg, QuantizedTensor)):
        return NotImplemented
    return _eager().compute(op, args, kwargs)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`F.linear` without the dispatcher, which takes longer than a small layer does."""
    tracked = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if compat.dispatcher_has_work() or (tracked and weight.requires_grad):
        return NotImplemented
    if tracked:  # While autograd holds the parameter itself, `module.to()` cannot swap it.
        return F.linear(x, weight.detach(), bias)
    return _matmul(aten.linear.default, x, weight, bias)


@functools.cache
def _eager() -> Any:
    with forks.building():
        from quantpass.compiler import eager  # It needs Inductor, which is slow to import.

    return eager


RULES.update({F.linear: _linear} | {getattr(aten, name).default: _matmul for name in _MATMULS})
