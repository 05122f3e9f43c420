"""Calls kernels/layer.cpp, backward.cpp and cache.cpp, which serve every shape. Once built, they need no compiler."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.compiler.eager.layers import Kernel, Layer
from quantpass.core import cpp
from quantpass.core.formats import FLOATS, Format
from quantpass.core.numerics import QuantizedWeight, padded
from quantpass.errors import ModelError
from quantpass.recipe import Scheme
from quantpass.runtime import layers
from quantpass.runtime.cache_ops import SCALE_BYTES


def kernel_for(layer: Layer) -> Kernel:
    n, (k,), dtype, device, scheme, optional, _ = layer
    library, rows = library_for(dtype, scheme), scheme.rows(cpp.float_rows(dtype))
    # The place of each tensor among a kernel's arguments, or 0 for none.
    places = [1, 2, 3, *((4 + sum(optional[:i])) * present for i, present in enumerate(optional))]

    def kernel(args: list[Any]) -> tuple[Tensor]:
        m, threads = args[0], torch.get_num_threads()
        pointers = [args[place].data_ptr() if place else None for place in places]

        def own_scales() -> Tensor:
            scales = torch.empty(m, dtype=torch.float32, device=device)
            library.row_scales(m, k, scheme.rotate, threads, scales.data_ptr(), pointers[0], pointers[3])
            return scales

        shared = layers.shared_scales(own_scales, args[places[5]], scheme, rows, None)
        pointers[5] = None if shared is None else shared.data_ptr()
        y = torch.empty(m, n, dtype=dtype, device=device)
        if not library.layer(m, n, k, scheme.rotate, threads, y.data_ptr(), *pointers):
            raise MemoryError(f"There is no memory to quantize {m} inputs of {[k]}. Use a smaller batch.")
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


def takes(floats: Tensor) -> bool:
    return type(floats) is Tensor and floats.dtype in FLOATS


def to_cache(x: Tensor) -> Tensor:
    """`cache_ops.to_cache`."""
    x, size = x.contiguous(), x.shape[-1]
    rows = x.new_empty((*x.shape[:-1], padded(size) + SCALE_BYTES), dtype=torch.int8)
    _cache(FLOATS[x.dtype]).to_cache(x.numel() // size, size, torch.get_num_threads(), rows.data_ptr(), x.data_ptr())
    return rows


def from_cache(rows: Tensor, centre: Tensor | None, like: Tensor) -> Tensor:
    """`cache_ops.from_cache`."""
    (batch, heads, tokens, width), size = rows.shape, like.shape[-1]
    if (rows.dtype, width) != (torch.int8, padded(size) + SCALE_BYTES):
        raise ModelError(f"This cache holds no int8 keys and values of size {size}. Start with an empty one.")
    centre = None if centre is None else centre.float().expand(batch, heads, 1, size).contiguous()
    tensors = like.new_empty((batch, heads, tokens, size)), rows.contiguous(), centre
    pointers = (each if each is None else each.data_ptr() for each in tensors)
    _cache(FLOATS[like.dtype]).from_cache(batch * heads, tokens, size, torch.get_num_threads(), *pointers)
    return tensors[0]


@functools.cache
def _cache(floats: Format) -> Any:
    library = _built("cache.cpp", cpp.CACHE, Float=floats)
    for function, sizes in ((library.to_cache, 2), (library.from_cache, 3)):
        function.argtypes, function.restype = (
            [*[ctypes.c_int64] * sizes, ctypes.c_int, *[ctypes.c_void_p] * sizes],
            None,
        )
    return library


def library_for(dtype: torch.dtype, scheme: Scheme) -> Any:
    return _library(FLOATS[dtype], scheme.rows(cpp.float_rows(dtype)), scheme.format)


@functools.cache
def _library(floats: Format, rows: Format, weights: Format) -> Any:
    library = _built("layer.cpp", Float=floats, RowCode=rows, WeightCode=weights)
    for function, sizes, pointers in ((library.layer, 3, 8), (library.row_scales, 2, 3), (library.look_up, 3, 6)):
        _typed(function, sizes, pointers)
    return library


@functools.cache
def _backward(floats: Format, weights: Format) -> Any:
    return _typed(_built("backward.cpp", Float=floats, WeightCode=weights).backward, 3, 6)


def _built(name: str, needs: Sequence[str] = ("quantize.h", *cpp.GEMM), **formats: Format) -> Any:
    aliases = "".join(f"using {alias} = {cpp.type_of(format)};\n" for alias, format in formats.items())
    return cpp.load_library(cpp.headers(needs) + aliases + cpp.kernel_file(name))


def _typed(function: Any, sizes: int, pointers: int) -> Any:
    """Each takes some sizes, whether to rotate, the threads, and some pointers."""
    function.argtypes = [*[ctypes.c_int64] * sizes, ctypes.c_bool, ctypes.c_int, *[ctypes.c_void_p] * pointers]
    function.restype = ctypes.c_bool
    return function
