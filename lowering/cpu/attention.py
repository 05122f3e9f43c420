"""Lowers `attention` and `attention_to_codes`, each to one C++ kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from quantpass.core import compat
from quantpass.core.cpp import ATTENTION
from quantpass.lowering.cpu.template import FEW_QUERIES, fill, rows_case, template_buffer
from quantpass.lowering.cpu.values import Values, codes_layout, without_spare_rows
from quantpass.lowering.operands import Buffer, contiguous_layout, dense_rows, empty, readable, size_range


def lower_attention(
    query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float, may_round: bool = False
) -> Any:
    batch, heads, queries, _ = query.get_size()
    layout = contiguous_layout(query.get_device(), query.get_dtype(), [batch, queries, heads, _width(query, value)])
    return _lowered(layout, (query, key, value, mask), {}, {}, causal=causal, scale=scale, may_round=may_round)


def lower_attention_to_codes(query: Any, key: Any, value: Any, mask: Any, *settings: Any) -> tuple[Any, Any]:
    (batch, heads, queries, _), device = query.get_size(), query.get_device()
    scales = empty(device, torch.float32, [batch * queries])
    layout = codes_layout(device, torch.int8, batch * queries, heads * _width(query, value))
    flags = dict(zip(("causal", "scale", "may_round", "rotate"), settings, strict=False))
    vectors = {
        name: dense_rows(each)
        for name, each in zip(("pre_scale", "fixed_scale"), settings[4:], strict=True)
        if each is not None
    }
    filled = {"scales": ir.ExternKernel.realize_input(scales)}
    return without_spare_rows(
        _lowered(layout, (query, key, value, mask), vectors, filled, **flags), batch * queries
    ), scales


def _lowered(
    layout: Any, operands: Sequence[Any], vectors: dict[str, Buffer], filled: dict[str, Buffer], **flags: Any
) -> Any:
    query, key, value, mask = operands
    given = zip(("query", "key", "value", "mask"), operands, strict=True)
    inputs = {name: in_memory(tensor) for name, tensor in given if tensor is not None}
    (batch, heads, queries, depth), (_, value_heads, keys, _) = query.get_size(), value.get_size()

    def write(kernel: Any, result: Buffer, is_read: bool, epilogue: Sequence[Any]) -> str:
        signature = kernel.def_kernel(inputs=inputs | vectors, outputs={"result": result} | filled)
        code = Values(kernel, batch * queries).code
        strides = {name: list(map(code, _broadcast_strides(buffer))) for name, buffer in inputs.items()}
        is_causal = str(flags["causal"]).lower()
        if flags["causal"] and mask is not None:
            is_causal = f"({code(mask.get_size()[2])} != {code(queries)})"
            strides["mask"][2] = f"{is_causal} ? 0 : {strides['mask'][2]}"
        return fill(
            "attention.cpp.jinja",
            ATTENTION,
            kernel,
            inputs | vectors,
            signature=signature,
            strides=strides,
            is_causal=is_causal,
            tile=_tile(query, key),
            key_dtype=key.get_dtype(),
            sizes=map(code, [batch, heads, key.get_size()[1], value_heads, queries, keys]),
            depths=(int(depth), int(_width(query, value))),
            case=rows_case(*size_range(queries), (FEW_QUERIES, FEW_QUERIES)),
            dtype=query.get_dtype(),
            mask_dtype=torch.bool if mask is None else mask.get_dtype(),
            **flags,
        )

    buffers = [*inputs.values(), *vectors.values()]
    return template_buffer(layout, buffers, write, list(filled.values()), takes_epilogue=False)


def _width(query: Any, value: Any) -> Any:
    return (query if value.get_dtype() == torch.int8 else value).get_size()[3]


def _tile(query: Any, key: Any) -> int:
    """How many heads a few queries take at a time. Any number gives the same result."""
    group = compat.size_hint(V.graph.sizevars, query.get_size()[1] // key.get_size()[1])
    return group if group <= 4 else 3 if group % 4 and group % 3 == 0 else 4


def in_memory(tensor: Any) -> Buffer:
    """With any strides, but one along the last axis."""
    buffer = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(buffer)  # This fixes a layout that was still open.
    return readable(buffer)


def _broadcast_strides(buffer: Buffer) -> list[Any]:
    pairs = zip(buffer.get_size()[:3], buffer.get_stride(), strict=False)
    return [0 if V.graph.sizevars.statically_known_equals(size, 1) else stride for size, stride in pairs]
