"""Lowers `attention` to one C++ kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.virtualized import V

from quantpass.lowering.cpu.template import fill, rows_case, template_buffer
from quantpass.lowering.operands import Buffer, contiguous_layout, readable, size_range


def lower_attention(query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float) -> Any:
    given = {"query": query, "key": key, "value": value, "mask": mask}
    inputs = {name: _in_memory(tensor) for name, tensor in given.items() if tensor is not None}
    (batch, heads, queries, depth), (_, value_heads, keys, value_depth) = query.get_size(), value.get_size()

    def write(kernel: Any, mixed: Buffer, is_read: bool, epilogue: Sequence[Any]) -> str:
        signature = kernel.def_kernel(inputs=inputs, outputs={"mixed": mixed})

        def code(sizes: Sequence[Any]) -> list[str]:
            return [cexpr_index(kernel.rename_indexing(size)) for size in sizes]

        return fill(
            "attention.cpp.jinja",
            ["attention.h"],
            kernel,
            inputs,
            signature=signature,
            strides={name: code(_broadcast_strides(buffer)) for name, buffer in inputs.items()},
            sizes=code([batch, heads, key.get_size()[1], value_heads, queries, keys]),
            depths=(int(depth), int(value_depth)),
            rows=rows_case(*size_range(queries)),
            dtype=query.get_dtype(),
            mask_dtype=torch.float32 if mask is None else mask.get_dtype(),
            scale=scale,
            causal=causal,
        )

    layout = contiguous_layout(query.get_device(), query.get_dtype(), [batch, queries, heads, value_depth])
    return template_buffer(layout, list(inputs.values()), write, takes_epilogue=False)


def _in_memory(tensor: Any) -> Buffer:
    """With any strides, but one along the last axis."""
    buffer = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(buffer)  # This fixes a layout that was still open.
    return readable(buffer)


def _broadcast_strides(buffer: Buffer) -> list[Any]:
    pairs = zip(buffer.get_size()[:3], buffer.get_stride(), strict=False)
    return [0 if V.graph.sizevars.statically_known_equals(size, 1) else stride for size, stride in pairs]
