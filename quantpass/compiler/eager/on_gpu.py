"""Builds a graph of one layer with Inductor, once for each shape, since a card chooses its kernel by the shape."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx_inner

from quantpass import lowering
from quantpass.compiler.eager.layers import Kernel, Layer
from quantpass.core import forks, numerics, progress
from quantpass.lowering.tracing import Spec, traced_by_rows

# For each layer: its kernels, each with a test of whether it is right for a number of rows.
_built: dict[Layer, list[tuple[Callable[[int], bool], Kernel]]] = collections.defaultdict(list)
_lock = threading.Lock()


def kernel_for(key: Layer, m: int) -> Kernel:
    with forks.building(), _lock, progress.shown("building kernels"):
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


def _build(key: Layer, example_rows: int, on_device: Any) -> tuple[Callable[[int], bool], Kernel]:
    lowering.DEVICES[key.device.type].check(key.device, key.dtype)
    k, taps = key.shape[-1], key.geometry.taps if key.geometry else 1
    specs: list[Spec] = [
        ((None, *key.shape), key.dtype),
        ((key.n, key.scheme.format.width(taps * numerics.padded(k))), key.scheme.format.storage),
        ((key.n,), torch.float32),
    ]
    extras = [((k,), torch.float32)] * 2 + [((1,), torch.float32), ((key.n,), key.dtype)]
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
