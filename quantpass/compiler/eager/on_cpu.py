"""Calls kernels/layer.cpp, which serves layers of every shape. Once it is built, it needs no compiler."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from quantpass.compiler.eager.layers import Kernel, Layer
from quantpass.core import cpp
from quantpass.recipe import Scheme

_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "c10::BFloat16",
    torch.float16: "c10::Half",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
}


def kernel_for(layer: Layer) -> Kernel:
    n, k, dtype, device, scheme, optional = layer
    function = function_for(dtype, scheme)
    one_scale = scheme.activations == "dynamic" and scheme.activation_scale == "tensor"
    # The place of each pointer among a kernel's arguments, or 0 for none.
    places = [1, 2, 3, *((4 + sum(optional[:i])) * present for i, present in enumerate(optional))]
    places[5] *= scheme.activations == "static"

    def kernel(args: list[Any]) -> tuple[Tensor]:
        y = torch.empty(args[0], n, dtype=dtype, device=device)
        pointers = [args[place].data_ptr() if place else None for place in places]
        if not function(args[0], n, k, scheme.rotate, one_scale, torch.get_num_threads(), y.data_ptr(), *pointers):
            raise MemoryError(f"There is no memory to quantize {args[0]} rows of {k} values. Use a smaller batch.")
        return (y,)

    return kernel


def function_for(dtype: torch.dtype, scheme: Scheme) -> Any:
    codes = scheme.format.storage
    return _function(dtype, torch.float32 if scheme.activations == "float" else codes, codes)


@functools.cache
def _function(*dtypes: torch.dtype) -> Any:
    names = zip(("Float", "RowCode", "WeightCode"), dtypes, strict=True)
    aliases = "".join(f"using {name} = {_TYPES[dtype]};\n" for name, dtype in names)
    function = cpp.load_library(cpp.headers(["quantize.h", *cpp.GEMM]) + aliases + cpp.kernel_file("layer.cpp")).layer
    function.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_bool] * 2, ctypes.c_int, *[ctypes.c_void_p] * 8]
    function.restype = ctypes.c_bool
    return function
