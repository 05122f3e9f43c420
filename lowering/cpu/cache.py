"""Lowers `to_cache` and `from_cache`, each to one C++ kernel."""

from typing import Any

import torch
from torch._inductor import ir

from quantpass.core import numerics
from quantpass.core.cpp import CACHE
from quantpass.lowering.cpu.attention import in_memory
from quantpass.lowering.cpu.template import fill, template_buffer
from quantpass.lowering.cpu.values import Values
from quantpass.lowering.operands import Buffer, contiguous_layout
from quantpass.runtime.cache_ops import SCALE_BYTES


def lower_to_cache(x: Any) -> Any:
    size = int(x.get_size()[3])
    return _lowered({"given": _dense(x)}, torch.int8, numerics.padded(size) + SCALE_BYTES, size)


def lower_from_cache(rows: Any, centre: Any, like: Any) -> Any:
    inputs, size = (
        {"given": in_memory(rows)} | ({} if centre is None else {"centre": _dense(centre)}),
        like.get_size()[-1],
    )
    return _lowered(inputs, like.get_dtype(), int(size), int(size))


def _lowered(inputs: dict[str, Buffer], dtype: torch.dtype, width: int, size: int) -> Any:
    given = inputs["given"]
    sizes = given.get_size()[:3]

    def write(kernel: Any, result: Buffer, *fusion: Any) -> str:
        signature = kernel.def_kernel(inputs=inputs, outputs={"result": result})
        code = Values(kernel, sizes[0]).code
        reading = {} if dtype == torch.int8 else {"strides": list(map(code, given.get_stride()))}
        known = {"signature": signature, "sizes": list(map(code, sizes)), "size": size}
        return fill("cache.cpp.jinja", CACHE, kernel, inputs, **known, **reading)

    layout = contiguous_layout(given.get_device(), dtype, [*sizes, width])
    return template_buffer(layout, list(inputs.values()), write, takes_epilogue=False)


def _dense(tensor: Any) -> Buffer:
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(tensor))
