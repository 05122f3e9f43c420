"""The decompositions used while tracing to ATen: Inductor's, changed to leave every linear visible."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions
from torch._inductor.decomposition import select_decomp_table
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from quantpass.core import compat
from quantpass.core.formats import FLOATS
from quantpass.patterns.linear import MATMULS
from quantpass.patterns.nodes import aten, constant
from quantpass.runtime.image_ops import GROUP_NORM


def decompositions(for_passes: bool = True) -> dict[Any, Callable[..., Any]]:
    """Only a graph that will go through all the passes may have our op for a GroupNorm."""
    # Inductor turns small matmuls into multiply and sum, where no pattern would find them.
    table = {op: rule for op, rule in select_decomp_table().items() if op not in MATMULS}
    table |= {aten.mv.default: _mv, aten.addmv.default: _addmv, aten.glu.default: _glu}
    table |= {op: functools.partial(_with_wide_ids, op) for op in (aten.embedding.default, aten.index.Tensor)}
    if for_passes:
        table[aten.native_group_norm.default] = functools.partial(_group_norm, table[aten.native_group_norm.default])
    return table | FUSED_OPS


def export_decompositions() -> dict[Any, Callable[..., Any]]:
    """Attention stays whole, so that AOTInductor picks the device's fused kernel."""
    table = compat.composite_decompositions() | decompositions()
    table |= get_decompositions([aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d])
    table.pop(aten.convolution.default, None)
    del table[aten.scaled_dot_product_attention.default]
    return table


def _group_norm(usual: Any, x: Tensor, gain: Tensor | None, shift: Tensor | None, *settings: Any) -> Any:
    """torch's decomposition differs between versions, and would be hard to find again."""
    *_, groups, eps = settings
    is_images = x.is_cpu and x.dtype in FLOATS and x.dim() in (3, 4, 5) and constant(x.shape[1])
    if not is_images or not isinstance(groups, int) or not isinstance(eps, float):
        return usual(x, gain, shift, *settings)
    y = GROUP_NORM(x, groups, eps, torch.float32, suggest_memory_format(x) != torch.contiguous_format)
    shape = [-1] + [1] * (x.dim() - 2)
    y = y if gain is None else y * gain.view(shape)
    variance, mean = torch.var_mean(x.unflatten(1, (groups, -1)), list(range(2, x.dim() + 1)), correction=0)
    return (y if shift is None else y + shift.view(shape)).to(x.dtype), mean, torch.rsqrt(variance + eps)


def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector.unsqueeze(1)).squeeze(1)


def _addmv(addend: Tensor, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    column = addend.expand(matrix.shape[0]).unsqueeze(1)
    return torch.addmm(column, matrix, vector.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    """Inductor would lower glu as one op, and `fuse_gates` would not see its two factors."""
    up, gate = x.chunk(2, dim)
    return up * gate.sigmoid()


def _with_wide_ids(op: Any, table: Tensor, ids: Any, *settings: Any, **named: Any) -> Any:
    """Some versions of Inductor multiply int32 ids by a stride in 32 bits, which overflows in a large table."""
    narrow = [each for each in pytree.tree_leaves(ids) if each is not None and each.dtype == torch.int32]
    if not narrow or statically_known_true(table.numel() < 2**31):
        return NotImplemented
    return op(
        table,
        pytree.tree_map_only(Tensor, lambda each: each.long() if each.dtype == torch.int32 else each, ids),
        *settings,
        **named,
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """nn.MultiheadAttention's fast path."""
    if query is key and key is value:
        projected = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in projected)
    allowed = None
    if mask is not None:
        # The fused op reads any non-zero entry as "masked". Type 1 is a key padding mask, [batch, keys].
        allowed = (mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask) == 0
    if need_weights:
        scores = (q * (embed_dim // heads) ** -0.5) @ k.transpose(2, 3)
        weights = (scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed, weights = F.scaled_dot_product_attention(q, k, v, allowed), query.new_empty(0)
    return F.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def _encoder_layer(
    x: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    gain_1: Tensor,
    shift_1: Tensor,
    gain_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """nn.TransformerEncoderLayer's fast path."""

    def attend(h: Tensor) -> Tensor:
        layer = (embed_dim, heads, qkv_weight, qkv_bias, proj_weight, proj_bias)
        return _attention(h, h, h, *layer, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, up_weight, up_bias)
        return F.linear(F.gelu(h) if use_gelu else F.relu(h), down_weight, down_bias)

    for block, gain, shift in ((attend, gain_1, shift_1), (feed_forward, gain_2, shift_2)):
        norm = functools.partial(F.layer_norm, normalized_shape=(embed_dim,), weight=gain, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


FUSED_OPS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
