"""Calls kernels/layer.cpp and backward.cpp, which serve layers of every shape. Once built, they need no compiler."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from quantpass.compiler.eager.layers import Kernel, Layer
from quantpass.core import cpp
from quantpass.core.formats import FLOATS, Format
from quantpass.core.numerics import QuantizedWeight, padded
from quantpass.recipe import Scheme
from quantpass.runtime import layers


def kernel_for(layer: Layer) -> Kernel:
    n, shape, dtype, device, scheme, optional, geometry = layer
    library, rows = library_for(dtype, scheme), scheme.rows(cpp.float_rows(dtype))
    # The place of each tensor among a kernel's arguments, or 0 for none.
    places = [1, 2, 3, *((4 + sum(optional[:i])) * present for i, present in enumerate(optional))]

    k, pixels, outputs, windows = shape[-1], math.prod(shape[:-1]), 1, None
    if geometry is not None:
        outputs, numbers = math.prod(geometry.outputs((1, *shape))), cpp.windows_fields(geometry, shape[:-1], padded(k))
        windows = (ctypes.c_int64 * len(numbers))(*numbers)

    def kernel(args: list[Any]) -> tuple[Tensor]:
        m, threads = args[0], torch.get_num_threads()
        pointers = [args[place].data_ptr() if place else None for place in places]

        def own_scales() -> Tensor:
            scales = torch.empty(m * pixels, dtype=torch.float32, device=device)
            library.row_scales(m * pixels, k, scheme.rotate, threads, scales.data_ptr(), pointers[0], pointers[3])
            return scales

        shared = layers.shared_scales(own_scales, args[places[5]], scheme, rows, geometry and (m, pixels))
        pointers[5], run = (None, 1) if shared is None else (shared.data_ptr(), m * pixels // len(shared))
        y = torch.empty(m * outputs, n, dtype=dtype, device=device)
        if not library.layer(m, n, k, run, scheme.rotate, threads, y.data_ptr(), *pointers, windows):
            raise MemoryError(f"There is no memory to quantize {m} inputs of {list(shape)}. Use a smaller batch.")
        return (y,)

    return kernel


def look_up(table: QuantizedWeight, k: int, dtype: torch.dtype, scheme: Scheme, ids: Tensor) -> Tensor:
    """The floats of some rows of a table."""
    y = torch.empty(*ids.shape, k, dtype=dtype, device="cpu")
    tensors = [part if part is None else part.contiguous() for part in (y, ids.long(), *table[:4])]
    sizes = ids.numel(), len(table.codes), k, scheme.rotate, torch.get_num_threads()
    if not library_for(dtype, scheme).look_up(*sizes, *(each if each is None else each.data_ptr() for each in tensors)):
        raise IndexError(f"An index is out of range, for a table of {len(table.codes)} rows.")
    return y


def backward(dy: Tensor, weight: QuantizedWeight, k: int, scheme: Scheme) -> Tensor:
    """dy [..., N] times the weight's [N, K] floats, which are never all made."""
    n, dx = len(weight.codes), torch.empty(*dy.shape[:-1], k, dtype=dy.dtype, device="cpu")
    tensors = [part if part is None else part.contiguous() for part in (dx, dy, *weight[:4])]
    sizes = dy.numel() // n, n, k, scheme.rotate, torch.get_num_threads()
    if not _backward(FLOATS[dy.dtype], scheme.format)(
        *sizes, *(each if each is None else each.data_ptr() for each in tensors)
    ):
        raise MemoryError(f"There is no memory for a copy of a gradient of {list(dy.shape)}. Use a smaller batch.")
    return dx if weight.order is None else dx[..., weight.order.argsort()]


def library_for(dtype: torch.dtype, scheme: Scheme) -> Any:
    return _library(FLOATS[dtype], scheme.rows(cpp.float_rows(dtype)), scheme.format)


@functools.cache
def _library(floats: Format, rows: Format, weights: Format) -> Any:
    library = _built("layer.cpp", Float=floats, RowCode=rows, WeightCode=weights)
    for function, sizes, pointers in ((library.layer, 4, 9), (library.row_scales, 2, 3), (library.look_up, 3, 6)):
        _typed(function, sizes, pointers)
    return library


@functools.cache
def _backward(floats: Format, weights: Format) -> Any:
    return _typed(_built("backward.cpp", Float=floats, WeightCode=weights).backward, 3, 6)


def _built(name: str, **formats: Format) -> Any:
    aliases = "".join(f"using {alias} = {cpp.type_of(format)};\n" for alias, format in formats.items())
    return cpp.load_library(cpp.headers(["quantize.h", *cpp.GEMM, "windows.h"]) + aliases + cpp.kernel_file(name))


def _typed(function: Any, sizes: int, pointers: int) -> Any:
    """Each takes some sizes, whether to rotate, the threads, and some pointers."""
    function.argtypes = [*[ctypes.c_int64] * sizes, ctypes.c_bool, ctypes.c_int, *[ctypes.c_void_p] * pointers]
    function.restype = ctypes.c_bool
    return function
