"""Runs an image chain on kernels/image_chain.h. Compiled and uncompiled code share one library for every shape."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.core import cpp, formats
from quantpass.errors import ModelError
from quantpass.runtime import image_ops
from quantpass.runtime.fused_ops import Chain
from quantpass.runtime.image_program import Input, multipliers, program

# The kernels number the pixels of some images in 32 bits.
_MOST_PIXELS = 2**30


def table_of_multipliers(chain: Chain) -> str:
    """As C++."""
    types = [", ".join(cpp.type_of(formats.BY_NAME[name]) for name in pair) for pair in multipliers(chain)]
    types = [pair.replace("c10::BFloat16, c10::BFloat16", "qp::Paired, qp::Paired") for pair in types]
    entries = ", ".join(f"qp::images::convolve<{pair}>" for pair in types)
    return f"const qp::images::Multiply multipliers[] = {{{entries}}};"


def images_in(chain: Chain, count: int) -> list[int]:
    """Which of its `count` inputs are images. The others belong to layers, and are contiguous."""
    read = pytree.tree_leaves([(given["x"], given.get("operands", ())) for _, given in chain.steps])
    return sorted({int(number) for number in read if number < count})


def has_channels_last(x: Tensor) -> bool:
    return x.dim() > 2 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


@functools.cache
def library(table: str) -> Any:
    entry = f"""extern "C" bool run(const int64_t* numbers, void* const* tensors, int threads) {{
  {table}
  return qp::images::run(numbers, tensors, multipliers, threads);
}}"""
    run = cpp.load_library(cpp.headers(cpp.IMAGES) + entry).run
    run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int], ctypes.c_bool
    return run


def run(given: Sequence[Tensor], steps: str) -> list[Tensor]:
    kernel, images = _decoded(steps, len(given))
    axes = max(given[i].dim() for i in images)
    last = {i for i in images if given[i].dim() == axes and has_channels_last(given[i])}
    inputs = [each if i in last else each.contiguous() for i, each in enumerate(given)]
    numbers, layouts = _plan(steps, len(given), *(Input(inputs[i].shape, inputs[i].dtype, i in last) for i in images))
    outputs = [torch.empty_strided(*layout, dtype=dtype, device="cpu") for *layout, dtype in layouts]
    pointers = [each.data_ptr() for each in (*inputs, *outputs)]
    if not kernel(numbers, (ctypes.c_void_p * len(pointers))(*pointers), torch.get_num_threads()):
        raise MemoryError(f"There is no memory to convolve {list(inputs[0].shape)}. Use smaller images.")
    return outputs


@functools.lru_cache(maxsize=1024)
def _decoded(steps: str, count: int) -> tuple[Any, list[int]]:
    chain = Chain.decode(steps)
    return library(table_of_multipliers(chain)), images_in(chain, count)


@functools.lru_cache(maxsize=1024)
def _plan(steps: str, count: int, *images: Input) -> tuple[Any, Any]:
    chain, known = Chain.decode(steps), dict(zip(_decoded(steps, count)[1], images, strict=True))
    inputs = [known.get(number, Input((), torch.uint8, False)) for number in range(count)]
    shapes = image_ops.shapes_in(chain, [each.shape for each in inputs])
    if (largest := max(math.prod(shape[2:]) for shape in shapes)) >= _MOST_PIXELS:
        raise ModelError(f"An image must have fewer than {_MOST_PIXELS:,} pixels, not {largest:,}. Run it in parts.")
    numbers = program(chain, inputs)
    return (ctypes.c_int64 * len(numbers))(*numbers), image_ops.output_layouts(chain, shapes)


# What Inductor's code calls. `custom_op` would spend longer on a network's weights than this does.
torch.library.define("quantpass::image_kernel", "(Tensor[] inputs, str steps) -> Tensor[]")
torch.library.impl("quantpass::image_kernel", "cpu", run)
torch.library.register_fake("quantpass::image_kernel", image_ops.blanks)
IMAGE_KERNEL = torch.ops.quantpass.image_kernel.default
