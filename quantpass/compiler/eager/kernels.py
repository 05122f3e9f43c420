"""Finds the kernel for a layer, on any device."""

import functools
from typing import Any

import torch
from torch import Tensor

from quantpass.compiler.eager import on_cpu
from quantpass.compiler.eager.layers import Kernel, Layer
from quantpass.core import forks
from quantpass.core.geometry import Geometry
from quantpass.core.numerics import QuantizedWeight
from quantpass.core.sources import source_digest
from quantpass.recipe import Scheme


@functools.lru_cache(maxsize=4096)
def kernel_for(layer: Layer, m: int) -> Kernel:
    if layer.device.type == "cpu":
        return on_cpu.kernel_for(layer)
    with forks.building():
        from quantpass.compiler.eager import on_gpu  # It needs Inductor, which is slow to import.

    return on_gpu.kernel_for(layer, m)


def device_of(x: Tensor) -> Any:
    with forks.building():
        from quantpass import lowering

    return lowering.DEVICES[x.device.type]


def runnable(scheme: Scheme, x: Tensor) -> Scheme:
    return scheme if x.is_cpu else device_of(x).runnable(scheme, x.device)


def traced_settings(scheme: Scheme, x: Tensor) -> dict[str, Any]:
    """For `layers.linear`. No kernel has this name, so one is chosen. It puts our sources in Inductor's cache key."""
    return {"scheme": scheme, "rows": device_of(x).rows(scheme, x.dtype), "kernel": source_digest()}


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, geometry: Geometry | None, scheme: Scheme
) -> Tensor:
    """`layers.linear` on the kernels, for at least one row."""
    kernel = kernel_for(Layer.of(x, weight, scheme, bias is not None, geometry), len(x))
    return kernel([len(x), *(_aligned(each) for each in (x, *weight, bias) if each is not None)])[0]


def _aligned(tensor: Tensor) -> Tensor:
    """A GPU's kernels are built for pointers that are multiples of 16."""
    is_off = not tensor.is_cpu and tensor.storage_offset() * tensor.itemsize % 16
    return tensor.clone(memory_format=torch.contiguous_format) if is_off else tensor.contiguous()
