"""Lowers `image_chain`. It mostly calls the library that all graphs share, and so needs no compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from quantpass.core.cpp import IMAGES
from quantpass.lowering.cpu.template import fill, template_buffer
from quantpass.lowering.cpu.values import Values
from quantpass.lowering.operands import Buffer
from quantpass.runtime import image_kernels, image_ops
from quantpass.runtime.fused_ops import Chain
from quantpass.runtime.image_program import Input, program


def needs_own_kernel() -> bool:
    """A package holds all its code, and the library is built for the widest vectors."""
    return V.graph.cpp_wrapper or config.cpp.simdlen is not None


def call_library(inputs: Sequence[Any], steps: str) -> Any:
    return lowering.fallback_handler(image_kernels.IMAGE_KERNEL, False)(inputs, steps)


def lower_image_chain(inputs: Sequence[Any], chain: Chain) -> list[Any]:
    images, fakes = image_kernels.images_in(chain, len(inputs)), V.graph.current_node.meta["val"]
    axes, device = fakes[0].dim(), fakes[0].device
    last = {i for i in images if len(inputs[i].get_size()) == axes and _has_channels_last(inputs[i])}
    order = [axes - 1, 0, *reversed(range(1, axes - 1))]
    buffers = [
        ir.ExternKernel.require_stride_order(each, order) if i in last else ir.ExternKernel.require_contiguous(each)
        for i, each in enumerate(inputs)
    ]
    buffers = list(map(ir.ExternKernel.realize_input, buffers))
    given = V.graph.current_node.args[0]
    numbers = program(
        chain, [Input(each.meta["val"].shape, each.meta["val"].dtype, i in last) for i, each in enumerate(given)]
    )  # type: ignore
    layouts = [(convert_shape_to_inductor(each.shape), convert_shape_to_inductor(each.stride())) for each in fakes]
    others = [
        lowering.empty_strided(*own, dtype=each.dtype, device=device)
        for own, each in zip(layouts[1:], fakes[1:], strict=True)
    ]
    filled = list(map(ir.ExternKernel.realize_input, others))

    def write(kernel: Any, first: Buffer, *fusion: Any) -> str:
        V.graph.removed_buffers.discard(first.get_name())
        named = {f"input{i}": buffer for i, buffer in enumerate(buffers)}
        outputs = {f"output{i}": buffer for i, buffer in enumerate([first, *filled])}
        signature, values = kernel.def_kernel(inputs=named, outputs=outputs), Values(kernel, None)
        texts = [values.code(each.node.expr) if isinstance(each, torch.SymInt) else int(each) for each in numbers]
        table = image_kernels.table_of_multipliers(chain)
        return fill(
            "images.cpp.jinja",
            IMAGES,
            kernel,
            named | outputs,
            signature=signature,
            numbers=texts,
            table=table,
            tensors=named | outputs,
        )

    layout = ir.FixedLayout(device, fakes[0].dtype, *layouts[0])
    return [template_buffer(layout, buffers, write, filled, takes_epilogue=False), *others]


def _has_channels_last(tensor: Any) -> bool:
    if not ir.is_storage_and_layout(tensor) or isinstance(tensor.get_layout(), ir.FlexibleLayout):
        return False
    size, stride, known = tensor.get_size(), tensor.get_stride(), V.graph.sizevars.statically_known_equals
    return not known(size[1], 1) and all(map(known, stride, image_ops.strides_of(tuple(size), True)))
