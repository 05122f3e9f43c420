"""Sends a matmul by a stored weight to the kernels, from code that our passes never see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from quantpass.compiler.eager import kernels, on_cpu
from quantpass.compiler.eager.layers import Layer
from quantpass.core import forks
from quantpass.core.formats import FLOATS
from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.offloading.ops import staged
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.plan import beyond_kernels
from quantpass.runtime import layers
from quantpass.tensor import QuantizedTensor

aten = torch.ops.aten
FUSED = (aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default)
PLAIN = (Tensor, torch.nn.Parameter)


def compute(op: Any, args: Sequence[Any], kwargs: dict[str, Any], layer: Callable[..., Any]) -> Any:
    """The op's result, or NotImplemented when it is not a layer that the kernels can run.

    `layer` is `at_once` or `in_graph`.
    """
    if op in FUSED:
        with forks.building():
            from quantpass.compiler.decompositions import FUSED_OPS  # It needs Inductor, which is slow to import.

        return NotImplemented if args[0].is_nested else FUSED_OPS[op](*args, **kwargs)
    if op is aten.linear.default:
        return layer(args[0], args[1], WeightLayout.PLAIN, args[2] if len(args) > 2 else None)
    *addend, left, right = args
    if not isinstance(right, QuantizedTensor):
        product = layer(right.mT, left, WeightLayout.PLAIN, None)
        product = product if product is NotImplemented else product.mT.contiguous()
    elif addend and not kwargs:
        return layer(left, right, WeightLayout.TRANSPOSED, addend[0])
    else:
        product = layer(left, right, WeightLayout.TRANSPOSED, None)
    if not addend or product is NotImplemented:
        return product
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
    return product * alpha if beta == 0 else torch.add(product * alpha, addend[0], alpha=beta)


def at_once(x: Tensor, weight: Tensor, layout: WeightLayout, addend: Tensor | None) -> Any:
    if type(weight) is not QuantizedTensor or type(x) not in PLAIN or x.is_nested:
        return NotImplemented
    # Decoding repeats one call, and checking it again would take longer than a small layer does.
    call = (
        x.shape,
        x.dtype,
        x.device,
        layout,
        weight.shape,
        weight.stride(),
        weight.storage_offset(),
        weight.dtype,
    )
    call += () if addend is None else (type(addend), addend.shape, addend.dtype, addend.device)  # type: ignore[assignment]
    contents = weight._contents
    last, run = contents.last_call
    if last != call:
        _, run = contents.last_call = call, _prepared(x, weight, layout, addend)
    return NotImplemented if run is None else run(x, addend)


def _prepared(
    x: Tensor, weight: QuantizedTensor, layout: WeightLayout, addend: Tensor | None
) -> Callable[..., Tensor] | None:
    """A function that runs calls with these shapes and types, or None if the kernels cannot."""
    if (parts := _parts(x, weight, layout, addend)) is None:
        return _prepared_backward(x, weight, layout) if addend is None else None
    n, k = parts.codes.shape[0], x.shape[-1]
    m, shape = x.numel() // k, (*x.shape[:-1], n)
    if m == 0:
        return lambda x, addend: x.new_empty(shape)
    is_bias = addend is not None and addend.shape == (n,) and type(addend) in PLAIN
    kernel = kernels.kernel_for(Layer.of(x, parts, kernels.runnable(weight.scheme, x), is_bias), m)
    vectors = [part.contiguous() for part in parts[1:5] if part is not None]

    def run(codes: Tensor, x: Tensor, addend: Any) -> Tensor:
        # The kernel reads only x's address, so x needs no reshape. Nothing else holds y, so it is resized in place.
        x = x if parts.order is None else x[..., parts.order]
        (y,) = kernel([m, x.contiguous(), codes, *vectors, *([addend.contiguous()] if is_bias else [])])
        y = y if len(shape) == 2 else y.resize_(shape)
        return y if is_bias or addend is None else y.add_(addend)

    def run_offloaded(codes: OffloadedTensor, x: Tensor, addend: Any) -> Tensor:
        with staged([codes.handle], m * n * k) as (whole,):
            return run(codes.cut_from(whole).contiguous(), x, addend)

    if isinstance(parts.codes, OffloadedTensor):
        return functools.partial(run_offloaded, parts.codes)
    return functools.partial(run, parts.codes.contiguous())


def _prepared_backward(x: Tensor, weight: QuantizedTensor, layout: WeightLayout) -> Callable[..., Tensor] | None:
    """For a product that sums over a weight's outputs, as the gradient of a layer's input does."""
    parts = weight.as_layer(MATRICES[not layout.is_transposed]) if weight.dim() == 2 else None
    k, n = layout.ordered(weight.shape[-2:])
    fits = x.is_cpu and weight.is_cpu and x.dtype == weight.dtype and x.dtype in FLOATS and x.shape[-1:] == (n,)
    if parts is None or type(parts.codes) is not Tensor or not fits or not x.numel():
        return None
    scheme = weight.scheme
    return lambda x, addend: on_cpu.backward(x, parts, k, scheme)


def in_graph(x: Tensor, weight: Tensor, layout: WeightLayout, addend: Tensor | None) -> Any:
    """A layer as our ops, for a graph of plain torch.compile. Inductor lowers them to our kernels."""
    parts = _parts(x, weight, layout, addend) if type(weight) is QuantizedTensor else None
    if parts is None or any(is_traceable_wrapper_subclass(each) for each in (x, addend, parts.codes)):
        return NotImplemented
    n, scheme = parts.codes.shape[0], kernels.runnable(weight.scheme, x)  # type: ignore[attr-defined]
    bias = addend if addend is not None and addend.shape == (n,) else None
    y = layers.linear(x.reshape(-1, x.shape[-1]), parts, bias, **kernels.traced_settings(scheme, x))
    y = y.view(*x.shape[:-1], n)
    return y if addend is None or bias is not None else y + addend


def _parts(x: Tensor, weight: Any, layout: WeightLayout, addend: Tensor | None) -> QuantizedWeight | None:
    """The weight's parts, if the kernels can run this call. The float op raises for operands that do not fit."""
    parts = weight.as_layer(layout)
    if parts is None or x.device.type not in ("cpu", "cuda"):
        return None
    n, k = parts.codes.shape[0], layout.ordered(weight.shape[-2:])[1]
    fits = x.shape[-1:] == (k,) and (weight.dim() == 2 or x.shape[:-2] == weight.shape[:-2])
    others = [other for other in (weight, addend) if other is not None]
    fits = fits and all((other.dtype, other.device) == (x.dtype, x.device) for other in others)
    return parts if fits and not beyond_kernels(n, k, x.dtype) else None
