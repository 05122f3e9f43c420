"""Runs an uncompiled matmul by a stored weight on the kernels, which it builds once for each shape."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx_inner

from quantpass import lowering
from quantpass.compiler.decompositions import FUSED_OPS
from quantpass.core import forks, numerics
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.lowering.tracing import Spec, traced_by_rows
from quantpass.offloading.ops import staged
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.patterns.nodes import aten
from quantpass.plan import beyond_kernels
from quantpass.recipe import Scheme
from quantpass.runtime import ops
from quantpass.tensor import QuantizedTensor

_PLAIN = (Tensor, torch.nn.Parameter)
Compiled = Callable[[list[Any]], Sequence[Tensor]]


class _Layer(NamedTuple):
    """All that a kernel is built for, but the number of rows."""

    n: int
    k: int
    dtype: torch.dtype
    device: torch.device
    scheme: Scheme
    optional: tuple[bool, ...]  # which of pre_scale, mean, input_scale and the bias it has

    def compute(self, m: int, x: Tensor, codes: Tensor, scales: Tensor, *given: Tensor) -> tuple[Tensor]:
        remaining = iter(given)
        *extras, bias = (next(remaining) if present else None for present in self.optional)
        rows = lowering.DEVICES[self.device.type].rows(self.scheme, x.dtype)
        return (ops.linear(x, QuantizedWeight(codes, scales, *extras), self.scheme, bias, rows),)


def compute(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op's result, or NotImplemented when it is not a layer that the kernels can run."""
    if op in FUSED_OPS:
        return NotImplemented if args[0].is_nested else FUSED_OPS[op](*args, **kwargs)
    if op is aten.linear.default:
        return _layer(args[0], args[1], WeightLayout.PLAIN, args[2] if len(args) > 2 else None)
    *addend, left, right = args
    if not isinstance(right, QuantizedTensor):
        product = _layer(right.mT, left, WeightLayout.PLAIN, None)
        product = product if product is NotImplemented else product.mT.contiguous()
    elif addend and not kwargs:
        return _layer(left, right, WeightLayout.TRANSPOSED, addend[0])
    else:
        product = _layer(left, right, WeightLayout.TRANSPOSED, None)
    if not addend or product is NotImplemented:
        return product
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
    return product * alpha if beta == 0 else torch.add(product * alpha, addend[0], alpha=beta)


def _layer(x: Tensor, weight: Tensor, layout: WeightLayout, addend: Tensor | None) -> Any:
    if type(weight) is not QuantizedTensor or type(x) not in _PLAIN or x.is_nested:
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
    parts = weight.as_layer(layout)
    if parts is None:
        return None
    n, k, dtype, device = parts.codes.shape[0], layout.ordered(weight.shape[-2:])[1], x.dtype, x.device
    # The float op raises torch's own error for operands that do not fit.
    fits = x.shape[-1:] == (k,) and (weight.dim() == 2 or x.shape[:-2] == weight.shape[:-2])
    fits = fits and all(
        (other.dtype, other.device) == (dtype, device) for other in (weight, addend) if other is not None
    )
    if not fits or device.type not in lowering.DEVICES or beyond_kernels(n, k, dtype):
        return None
    m, shape = x.numel() // k, (*x.shape[:-1], n)
    if m == 0:
        return lambda x, addend: x.new_empty(shape)
    is_bias = addend is not None and addend.shape == (n,) and type(addend) in _PLAIN
    scheme = lowering.DEVICES[device.type].runnable(weight.scheme, device)
    kernel = _kernel(_Layer(n, k, dtype, device, scheme, (*(part is not None for part in parts[2:]), is_bias)), m)
    vectors = [part.contiguous() for part in parts[1:] if part is not None]

    def run(codes: Tensor, x: Tensor, addend: Any) -> Tensor:
        # The kernel reads only x's address, so x needs no reshape. Nothing else holds y, so it is resized in place.
        (y,) = kernel([m, x.contiguous(), codes, *vectors, *([addend.contiguous()] if is_bias else [])])
        y = y if len(shape) == 2 else y.resize_(shape)
        return y if is_bias or addend is None else y.add_(addend)

    def run_offloaded(codes: OffloadedTensor, x: Tensor, addend: Any) -> Tensor:
        with staged([codes.handle], m * n * k) as (whole,):
            return run(codes.cut_from(whole).contiguous(), x, addend)

    if isinstance(parts.codes, OffloadedTensor):
        return functools.partial(run_offloaded, parts.codes)
    return functools.partial(run, parts.codes.contiguous())


# For each layer: its kernels, each with a test of whether it is right for a number of rows.
_built: dict[_Layer, list[tuple[Callable[[int], bool], Compiled]]] = collections.defaultdict(list)
_lock = threading.Lock()


@functools.lru_cache(maxsize=4096)
def _kernel(key: _Layer, m: int) -> Compiled:
    with forks.building(), _lock:
        for serves, kernel in _built[key]:
            if serves(m):
                return kernel
        on_device = lowering.DEVICES[key.device.type].working_on(key.device)
        _built[key].append(_builder(os.getpid()).submit(_build, key, m, on_device).result())
        return _built[key][-1][1]


@functools.cache
def _builder(process: int) -> concurrent.futures.Executor:
    """The thread that builds kernels. The caller is inside the dispatcher, where tracing would go wrong.

    The thread never ends, because torch 2.11 crashes once a thread that first used fake tensors has ended. A
    forked process has no threads, so it gets its own.
    """
    return concurrent.futures.ThreadPoolExecutor(1, "quantpass")


def _build(key: _Layer, example_rows: int, on_device: Any) -> tuple[Callable[[int], bool], Compiled]:
    lowering.DEVICES[key.device.type].check(key.device, key.dtype)
    specs: list[Spec] = [
        ((None, key.k), key.dtype),
        ((key.n, numerics.padded(key.k)), key.scheme.format.storage),
        ((key.n,), torch.float32),
    ]
    extras = [((key.k,), torch.float32)] * 2 + [((1,), torch.float32), ((key.n,), key.dtype)]
    specs += [spec for spec, present in zip(extras, key.optional, strict=True) if present]
    with (
        on_device,
        traced_by_rows(lambda *args: key.compute(*args), specs, key.device, example_rows, example_rows > 1) as (
            graph,
            fakes,
        ),
    ):
        settings = lowering.inductor_settings(fakes, {"size_asserts": False})  # `_prepared` has checked the sizes.
        with torch._inductor.config.patch(settings):
            kernel = compile_fx_inner(graph, fakes, is_inference=True).current_callable
    m = fakes[0]
    if not isinstance(m, torch.SymInt):
        return lambda rows: rows == example_rows, kernel
    shapes: Any = m.node.shape_env
    guards = shapes.produce_guards_expression([m])
    return lambda rows: rows > 1 and (not guards or shapes.evaluate_guards_expression(guards, [rows])), kernel
