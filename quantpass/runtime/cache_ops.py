"""The ops around a key-value cache. Their bodies are the definitions.

A row of an int8 cache is one token of one head: its rotated codes, padded to a multiple of 64, and then the four bytes
of its fp32 scale. So whatever moves tokens needs to know nothing of scales.
"""

from typing import Any

import torch
from torch import Tensor

from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.errors import GradientError

SCALE_BYTES = 4


def encode(x: Tensor) -> Tensor:
    rows = numerics.transform(x.flatten(0, -2).float(), rotated=True)
    scales = numerics.row_scales(rows, INT8)
    scale_bytes = (scales.view(torch.int32)[:, None] >> _shifts(x)).to(torch.int8)
    return torch.cat([INT8.encode(rows, scales), scale_bytes], 1).unflatten(0, x.shape[:-1])


def codes_and_scales(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Both as fp32."""
    first, second, third, fourth = (rows[..., -SCALE_BYTES:].int() & 255).unbind(-1)
    bits = first | second << 8 | third << 16 | fourth << 24
    return rows[..., :-SCALE_BYTES].float(), bits.view(torch.float32)


def decode(rows: Tensor, centre: Tensor | None, like: Tensor) -> Tensor:
    codes, scales = codes_and_scales(rows)
    floats = _rotated(codes * scales[..., None])[..., : like.shape[-1]]
    return (floats if centre is None else floats + centre).to(like.dtype).contiguous()


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention of one query on a cache's rows, as sums that Inductor fuses, so that no float copy is made."""
    (key_codes, key_scales), (value_codes, value_scales) = (
        codes_and_scales(each[:, :, None]) for each in (keys, values)
    )
    turned = _rotated(query.float()).unflatten(1, (keys.shape[1], -1))
    scores = (turned * key_codes).sum(-1) * key_scales * scale
    if bias is not None:
        scores = scores + bias.expand(*query.shape[:3], -1).reshape(scores.shape)
    weights = torch.where(scores.amax(-1, keepdim=True) == -torch.inf, 0.0, scores.softmax(-1)) * value_scales
    mixed = _rotated((weights[..., None] * value_codes).sum(-2))[..., : query.shape[-1]]
    return mixed.reshape(query.shape).to(query.dtype)


def _rotated(x: Tensor) -> Tensor:
    return numerics.transform(x.flatten(0, -2), rotated=True).unflatten(0, x.shape[:-1])


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 8, dtype=torch.int32, device=like.device)


@torch.library.custom_op("quantpass::to_cache", mutates_args=())
def to_cache(x: Tensor) -> Tensor:
    """The rows for keys or values."""
    return encode(x)


@to_cache.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], numerics.padded(x.shape[-1]) + SCALE_BYTES), dtype=torch.int8)


@torch.library.custom_op("quantpass::from_cache", mutates_args=())
def from_cache(rows: Tensor, centre: Tensor | None, like: Tensor) -> Tensor:
    """What the rows stand for, plus each head's centre, with the type and the last size of `like`."""
    return decode(rows, centre, like)


@from_cache.register_fake
def _(rows: Tensor, centre: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty((*rows.shape[:-1], like.shape[-1]))


def _refuse_backward(context: Any, gradient: Tensor) -> None:
    raise GradientError(
        "backward() reached an int8 key-value cache. Call the model with use_cache=False, or in train()."
    )


from_cache.register_autograd(_refuse_backward)


def spread(mask: Tensor, queries: int) -> Tensor:
    if mask.shape[2] == queries:
        return mask.clone(memory_format=torch.contiguous_format)
    causal = torch.ones(queries, mask.shape[3], dtype=torch.bool, device=mask.device).tril()
    return torch.where(causal, mask, False if mask.dtype == torch.bool else -torch.inf)


@torch.library.custom_op("quantpass::whole_mask", mutates_args=())
def whole_mask(mask: Tensor, queries: int) -> Tensor:
    """A mask with a row for each query. One that has a single row for several also becomes causal.

    Our attention takes the mask as it was, so one graph serves both kinds and a long prompt needs no square mask.
    """
    return spread(mask, queries)


@whole_mask.register_fake
def _(mask: Tensor, queries: int) -> Tensor:
    return mask.new_empty((*mask.shape[:2], queries, mask.shape[3]))


FROM_CACHE = torch.ops.quantpass.from_cache.default
TO_CACHE = torch.ops.quantpass.to_cache.default
WHOLE_MASK = torch.ops.quantpass.whole_mask.default
