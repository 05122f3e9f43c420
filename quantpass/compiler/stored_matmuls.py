"""Registers the rules that send a stored weight's work to our kernels, uncompiled or under plain torch.compile."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.compiler import eager
from quantpass.compiler.eager import convolutions, experts, on_cpu
from quantpass.core import compat
from quantpass.core.formats import FLOATS
from quantpass.core.layouts import WeightLayout
from quantpass.core.scopes import holding
from quantpass.tensor import RULES, QuantizedTensor, rules

aten = torch.ops.aten
_MATMULS = (aten.linear.default, aten.mm.default, aten.addmm.default, aten.bmm.default, *eager.FUSED)
_has_passes = contextvars.ContextVar("quantpass traces", default=False)


def left_to_the_passes() -> contextlib.AbstractContextManager[None]:
    """Within this, a traced matmul stays as dequantize and a float matmul, as it does in export."""
    return holding(_has_passes, True)


def _on_kernels(compute: Callable[..., Any]) -> Callable[..., Any]:
    """A rule from `compute(op, is_traced, *args)`."""

    def rule(op: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = not all(type(arg.scales) is Tensor for arg in args if isinstance(arg, QuantizedTensor))
        if is_traced and (_has_passes.get() or not compat.is_tracing_for_a_backend()):
            return NotImplemented
        return compute(op, is_traced, *args, **kwargs)

    return rule


@_on_kernels
def _matmul(op: Any, is_traced: bool, *args: Any, **kwargs: Any) -> Any:
    if op is aten.bmm.default and (result := experts.batched(is_traced, *args)) is not NotImplemented:
        return result
    return eager.compute(op, args, kwargs, eager.in_graph if is_traced else eager.at_once)


_convolution = _on_kernels(lambda op, *args: convolutions.convolve(*args))
grouped_matmul = _on_kernels(lambda op, *args, **kwargs: experts.grouped(*args, **kwargs))
_picked = _on_kernels(lambda op, is_traced, *args: experts.picked(*args))


def _index(op: Any, source: Any, indices: Any) -> Any:
    ids, *others = indices
    is_look_up = source.dim() == 2 and not others and type(ids) is Tensor and ids.dim() > 1 and ids.dtype == torch.int64
    if is_look_up and ids.device == source.device:  # as for Whisper's positions
        return _embedding(aten.embedding.default, source, torch.where(ids < 0, ids + len(source), ids))
    return (_picked if source.dim() == 3 else rules.index)(op, source, indices)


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


def _embedding(op: Any, table: Any, ids: Tensor, *settings: Any) -> Any:
    parts = table.as_layer(WeightLayout.PLAIN) if type(table) is QuantizedTensor and table.dim() == 2 else None
    fits = table.dtype in FLOATS and ids.dtype in (torch.int64, torch.int32) and not compat.dispatcher_has_work()
    fits = fits and parts is not None and parts.order is None
    if parts is None or not fits or not all(type(each) is Tensor and each.is_cpu for each in (parts.codes, ids)):
        return rules.embedding(op, table, ids, *settings)
    return on_cpu.look_up(parts, table.shape[1], table.dtype, table.scheme, ids)


RULES.update({F.linear: _linear, aten.embedding.default: _embedding})
RULES.update(dict.fromkeys(_MATMULS, _matmul))
RULES.update(
    {aten.convolution.default: _convolution, aten._grouped_mm.default: grouped_matmul, aten.index.Tensor: _index}
)
