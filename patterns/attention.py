"""Fused attention, with its operands as they were before any copy that only repeats or decodes them."""

import math
import operator
from typing import Any, NamedTuple

from torch import fx

from quantpass.core import compat
from quantpass.core.formats import FLOATS
from quantpass.patterns.nodes import RESHAPES, aten, constant, equal, is_call, same_shape, source, value
from quantpass.runtime import cache_ops

# The first is what torch.compile traces, and the second what export keeps.
ATTENTIONS = (aten._scaled_dot_product_flash_attention_for_cpu.default, aten.scaled_dot_product_attention.default)
GPU_ATTENTIONS = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
HEAD_UNIT, _MAX_HEAD = 16, 256


class Attention(NamedTuple):
    """The arguments of `ops.attention`."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None
    causal: bool
    scale: float


def match_attention(node: fx.Node) -> tuple[Attention, list[fx.Node]] | None:
    """The arguments, and the nodes that hold the result."""
    given = compat.arguments_by_name(node.target, node.args, node.kwargs)
    query, key, values = operands = [given[name] for name in ("query", "key", "value")]
    settings = [given.get(name) for name in ("dropout_p", "is_causal", "scale")]
    if settings[0] or any(isinstance(setting, fx.Node) for setting in settings):
        return None
    # Padding would copy a cache at each step. Attention with no mask has none to speak of.
    may_pad = value(query).is_cpu and not settings[1] and given.get("attn_mask") is None
    if not all(_fits(each, may_pad) for each in operands):
        return None
    if not all(equal(value(each).shape[0], value(query).shape[0]) for each in operands):
        return None
    if not all(equal(value(query).shape[1] % value(each).shape[1], 0) for each in operands):
        return None
    results = list(node.users) if isinstance(value(node), tuple | list) else [node]
    if any(is_call(result, operator.getitem) and result.args[1] and result.users for result in results):
        return None  # The log-sum-exp is wanted.
    causal = bool(settings[1])
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        if causal:
            return None
        mask = _smallest_mask(mask) if value(query).is_cpu else mask
        if causal := is_call(mask, cache_ops.WHOLE_MASK):
            mask = source(mask)
        if not value(mask).dim() or not equal(value(mask).shape[-1], value(key).shape[2]):
            return None
    scale = value(query).shape[-1] ** -0.5 if settings[2] is None else settings[2]
    key, values = _unrepeated(key), _unrepeated(values)
    are_cached = all(is_call(each, cache_ops.FROM_CACHE) for each in (key, values))
    if (
        are_cached
        and values.args[1] is None
        and _fits(key, False)
        and equal(value(key).shape[3], value(values).shape[3])
    ):
        key, values = source(key), source(values)  # The keys' centre adds the same to all of a query's scores.
    found = Attention(query, key, values, mask, causal, float(scale))
    return found, [result for result in results if result.users]


def _fits(node: fx.Node, may_pad: bool) -> bool:
    tensor = value(node)
    if tensor.dtype not in FLOATS or tensor.dim() != 4:
        return False
    size, is_one_query = constant(tensor.shape[-1]), equal(tensor.shape[2], 1)
    is_padded = may_pad and not is_one_query and size in range(2 * HEAD_UNIT, _MAX_HEAD)
    return (is_padded or size in range(HEAD_UNIT, _MAX_HEAD + 1, HEAD_UNIT)) and 0 not in map(constant, tensor.shape)


def _unrepeated(node: fx.Node) -> fx.Node:
    """x, if the node is x[:, :, None].expand(...) with its two head axes merged."""
    repeated = source(node) if is_call(node, *RESHAPES) else node
    repeated = source(repeated) if is_call(repeated, aten.clone.default) else repeated
    if is_call(repeated, aten.expand.default) and is_call(added := source(repeated), aten.unsqueeze.default):
        ends = [(*tensor.shape[:1], *tensor.shape[-2:]) for tensor in map(value, (node, source(added)))]
        grown = value(repeated).shape
        only_repeats = len(grown) == 5 and same_shape([*grown[:2], *grown[3:]], value(source(added)).shape)
        if added.args[1] == 2 and only_repeats and same_shape(*ends):
            return source(added)
    return node


def _smallest_mask(mask: fx.Node) -> fx.Node:
    """Tracing turns a boolean mask into floats again for each layer."""
    if is_call(mask, aten.where.self) and [_filling(arg) for arg in mask.args[1:]] == [0, -math.inf]:
        mask = source(mask)
    while is_call(mask, aten.expand.default) and same_shape(value(source(mask)).shape[-1:], value(mask).shape[-1:]):
        mask = source(mask)
    return mask


def _filling(node: Any) -> Any:
    if is_call(node, aten.scalar_tensor.default, aten.full.default):
        return node.args[node.target is aten.full.default]
    return None
