"""The ops that each do the work of several in ops.py, on the CPU. Their bodies are the definitions.

Values pass from one part to the next in fp32, whatever the model's type.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.core import formulas, numerics
from quantpass.runtime import ops


@torch.library.custom_op("quantpass::mm_to_floats", mutates_args=())
def mm_to_floats(
    codes: Tensor,
    scales: Tensor | None,
    weights: Sequence[Tensor],
    weight_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    format: str,
    row_offsets: Tensor | None,
    gated: bool,
    activation: str | None,
    formula: str,
    operands: Sequence[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """`scaled_mm`, then a formula of its result and the operands. It runs only as a step of a chain."""
    y = ops.scaled_mm(
        codes, scales, weights, weight_scales, biases, torch.float32, format, row_offsets, gated, activation
    )
    return formulas.on_tensors(formula, y, *(numerics.for_each_row(each, len(y)) for each in operands)).to(dtype)


@mm_to_floats.register_fake
def _(codes: Tensor, scales: Any, weights: Sequence[Tensor], *rest: Any) -> Tensor:
    *_, gated, _, _, _, dtype = rest
    return codes.new_empty((codes.shape[0], sum(len(each) for each in weights) // (1 + gated)), dtype=dtype)


@torch.library.custom_op("quantpass::mm_to_codes", mutates_args=())
def mm_to_codes(
    codes: Tensor,
    scales: Tensor,
    weights: Sequence[Tensor],
    weight_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    format: str,
    gated: bool,
    activation: str | None,
    formula: str,
    rotate: bool,
    pre_scale: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`scaled_mm`, a formula of its result, and the next layer's int8 `quantize`. It runs only as a step of a chain.

    There is one weight or one gate, with a multiple of 64 rows.
    """
    y = ops.scaled_mm(codes, scales, weights, weight_scales, biases, torch.float32, format, None, gated, activation)
    return numerics.held_codes(formulas.on_tensors(formula, y), rotate, pre_scale, scale)


@mm_to_codes.register_fake
def _(codes: Tensor, scales: Tensor, weights: Sequence[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    return _blank_codes(codes, codes.shape[0], len(weights[0]))


@torch.library.custom_op("quantpass::attention_to_codes", mutates_args=())
def attention_to_codes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    may_round: bool,
    rotate: bool,
    pre_scale: Tensor | None,
    input_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`attention`, and the next layer's int8 `quantize`. A query's heads make one row, a multiple of 64 long."""
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    floats = (each.float() if each.is_floating_point() else each for each in (query, key, value))
    mixed = ops.attention(*floats, mask, causal, scale)
    return numerics.held_codes(mixed.flatten(2).flatten(0, 1), rotate, pre_scale, input_scale)


@attention_to_codes.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _blank_codes(query, query.shape[0] * query.shape[2], query.shape[1] * ops.mixed_size(query, value))


def _blank_codes(like: Tensor, m: int, k: int) -> tuple[Tensor, Tensor]:
    return like.new_empty((m, k), dtype=torch.int8), like.new_empty(m, dtype=torch.float32)


class Value(int):
    """A tensor in a chain. The inputs are numbered first, and then each result of each step."""


class Chain(NamedTuple):
    """Calls of `quantize`, `mm_to_floats` and `mm_to_codes` on the same rows."""

    steps: list[tuple[str, dict[str, Any]]]  # an op's name, and its arguments by name
    outputs: list[Value]

    def encode(self) -> str:
        def plain(leaf: Any) -> Any:
            return {"dtype": str(leaf).removeprefix("torch.")} if isinstance(leaf, torch.dtype) else {"value": leaf}

        return json.dumps(pytree.tree_map_only((Value, torch.dtype), plain, list(self)))

    @classmethod
    def decode(cls, text: str) -> "Chain":
        def leaf(fields: dict[str, Any]) -> Any:
            if list(fields) not in (["value"], ["dtype"]):
                return fields
            return Value(fields["value"]) if "value" in fields else getattr(torch, fields["dtype"])

        return cls(*json.loads(text, object_hook=leaf))

    def results(self, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """Those of each step."""
        values, results = list(inputs), []
        for name, arguments in self.steps:
            op = getattr(torch.ops.quantpass, name)
            results.append(pytree.tree_leaves(op(**pytree.tree_map_only(Value, values.__getitem__, arguments))))
            values += results[-1]
        return results


def _chained(inputs: Sequence[Tensor], steps: str) -> list[Tensor]:
    """The outputs of an encoded `Chain`. Once compiled, it takes one block of rows at a time through all the steps."""
    decoded = Chain.decode(steps)
    values = [*inputs, *pytree.tree_leaves(decoded.results(inputs))]
    return [values[output] for output in decoded.outputs]


chain = torch.library.custom_op("quantpass::chain", _chained, mutates_args=())
chain.register_fake(_chained)

ATTENTION_TO_CODES = torch.ops.quantpass.attention_to_codes.default
CHAIN = torch.ops.quantpass.chain.default
MM_TO_CODES = torch.ops.quantpass.mm_to_codes.default
MM_TO_FLOATS = torch.ops.quantpass.mm_to_floats.default
