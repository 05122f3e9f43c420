"""Finds a block's layer in the key-value cache that a call passes, and makes the call's `CacheBinding`.

transformers leaves out a mask that hides nothing or is only causal. The binding adds one where it can, so padded and
unpadded batches share a graph. A mask with one row for several queries is causal: see `cache_ops.whole_mask`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place import caches, growing, kv_buffers, paged
from quantpass.compiler.in_place.cache_binding import (
    CROSS_MASK,
    MASK,
    STATIC_LAYERS,
    CacheBinding,
    cached_tensors,
    hidden_states,
    is_recurrent,
)
from quantpass.compiler.in_place.kv_buffers import KVBuffers
from quantpass.compiler.in_place.snapshots import CONSTANTS
from quantpass.core import compat

_DYNAMIC, _POSITIONS = ("DynamicLayer", "DynamicSlidingWindowLayer"), "position_embeddings"
_UNCHANGING = CONSTANTS | {Tensor, tuple}
_OTHER_CACHE = "no graph takes this kind of cache, or this use of one"


class CacheBinder:
    """Binds each call of one block to that block's layer of the cache."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], graphs: Any) -> None:
        """`graphs` keeps the shapes of keys and values, and the paged cache's indices, for all blocks of this kind."""
        self.forward, self.graphs = forward, graphs
        self.holders: list[Any] = caches.index_holders(block)
        parameters = inspect.signature(forward).parameters.values() if self.holders else ()
        self.names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.attention = next((each for each in self.holders if {"is_causal", "config"} <= vars(each).keys()), None)
        self.refused: tuple[Any, bool, str] | None = None

    def refuse(self, bound: CacheBinding, reason: str) -> None:
        """Makes `bind` return `reason` at once, for as long as calls keep this cache and phase (prefill or decode)."""
        self.refused = weakref.ref(bound.cache), bound.x.shape[1] == 1, reason

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CacheBinding | str | None:
        """The binding, or None for a call with no cache, or a string that says why no graph can serve the call."""
        kinds = list(map(caches.is_cache_class, map(type, (*args, *kwargs.values()))))
        if True not in kinds:
            return None
        x = hidden_states(args, kwargs)
        indices = {each.layer_idx for each in self.holders}
        if len(indices) != 1 or len(args) > len(self.names) or type(x) is not Tensor or x.dim() != 3 or not x.numel():
            return _OTHER_CACHE
        named = dict(zip(self.names, args, strict=False)) | kwargs
        bound, index = CacheBinding(named, len(args), list(named)[kinds.index(True)], x), indices.pop()
        if self.refused is not None:
            if self.refused[0]() is bound.cache and self.refused[1] == (x.shape[1] == 1):
                return self.refused[2]
            self.refused = None
        if type(cache := bound.cache).__name__ == "EncoderDecoderCache":
            if not cache.is_updated.get(index):
                return "this step fills the cache of cross-attention"
            bound.own_cache, bound.cross = cache.self_attention_cache, cache.cross_attention_cache.layers[index]
        uses_masks = self.attention is not None and x.is_cpu and MASK in named and _is_sdpa(self.attention.config)
        if refusal := self._bind_layer(bound, index, uses_masks):
            return refusal
        if (kv := bound.kv) is not None and uses_masks:
            self._normalize_masks(bound, kv)
        return _OTHER_CACHE if kv is not None and kv.expired and not bound.has_mask else bound

    def bind_like(self, bound: CacheBinding, other: "CacheBinder") -> tuple[Any, list[Tensor]] | None:
        """This block's buffers and cache tensors for the call that `other` bound. None if anything else may differ."""
        ours, theirs, layers = self.attention, other.attention, bound.own_cache.layers
        if ours is None or theirs is None or ours.config is not theirs.config or ours.is_causal != theirs.is_causal:
            return None
        index, *others = {each.layer_idx for each in self.holders}
        if others or index >= len(layers) or type(layer := layers[index]) is not type(bound.layer):
            return None
        int8_layer, cross = bound.int8_layer and layer, None
        if bound.cross is not None:
            if not bound.cache.is_updated.get(index):
                return None
            cross = bound.cache.cross_attention_cache.layers[index]
        rows = layer if int8_layer is None else int8_layer.rows
        kv = bound.kv if self is other else growing.buffers_like(rows, bound.kv)
        return None if kv is None else (kv, cached_tensors(kv, int8_layer, cross))

    def _bind_layer(self, bound: CacheBinding, index: int, uses_masks: bool) -> str | None:
        """Sets `bound.layer`, and `bound.kv` where buffers can serve. Returns the reason if no graph can."""
        cache, (batch, count, _) = bound.own_cache, bound.x.shape
        if type(cache).__name__ == "PagedAttentionCache":
            return self._bind_pages(bound, index) if uses_masks else _OTHER_CACHE
        if type(cache).__name__ not in ("DynamicCache", "StaticCache") or cache.offloading:
            return _OTHER_CACHE
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = bound.layer = cache.layers[index] if index < len(cache.layers) else None
        int8_layer = layer if type(layer).__name__ == "Int8Layer" else None
        rows: Any = layer if int8_layer is None else int8_layer.rows

        def empty_kv() -> Any:
            floats = self._empty_kv(bound)
            return floats if int8_layer is None or floats is None else int8_layer.begin(*floats)

        if (kind := type(rows).__name__) in _DYNAMIC:
            # A block may pass its keys on in a mutable argument, to blocks whose masks do not hide expired tokens.
            keeps_expired = rows.is_sliding and all(type(each) in _UNCHANGING for each in bound.named.values())
            if (uses_masks or not rows.is_sliding) and (bound.x.is_cpu or (count == 1 and rows.is_initialized)):
                bound.kv = growing.in_dynamic_layer(rows, batch, count, empty_kv, keeps_expired)
            if bound.kv is not None and bound.kv.expired and not keeps_expired:
                return _OTHER_CACHE
            if bound.kv is None:
                growing.restore_layer(rows)
        elif kind in STATIC_LAYERS:
            if bound.x.is_cpu and not rows.is_initialized and (empty := empty_kv()) is not None:
                rows.lazy_initialization(*empty)
            if bound.x.is_cpu and rows.is_initialized and len(rows.keys) == batch:
                if not rows.is_sliding and int(rows.cumulative_length) + count > rows.keys.shape[2]:
                    return "the static cache is full"
                bound.kv = kv_buffers.in_static_layer(rows, count)
        elif not is_recurrent(layer):
            return _OTHER_CACHE
        elif count > 1 or not any(pytree.tree_leaves(rows.has_previous_state)):
            return "a recurrent layer's code depends on the length of a prompt"
        bound.int8_layer = bound.kv and int8_layer
        return None

    def _bind_pages(self, bound: CacheBinding, index: int) -> str | None:
        given = bound.named
        bound.named = {name: value for name, value in given.items() if name not in paged.KEYWORDS}
        if self._empty_kv(bound) is None:
            return _OTHER_CACHE
        if (kv := paged.in_pages(bound.cache, index, given, self.graphs.steps)) is None:
            return _OTHER_CACHE
        bound.kv, bound.named[MASK] = kv, kv.mask
        return None

    def _normalize_masks(self, bound: CacheBinding, kv: KVBuffers) -> None:
        """Fills in missing masks, and expands the masks and the position embeddings to the whole batch."""
        named, (batch, count, _) = bound.named, bound.x.shape
        if (mask := named[MASK]) is None:
            is_causal = self.attention and self.attention.is_causal and named.get("is_causal") is not False
            bound.has_mask = not kv.expired and (count == 1 or bool(is_causal))
            if bound.has_mask:
                named[MASK] = _all_true_mask(batch, kv.key_buffer.shape[2])
            elif count == 1:
                mask = _all_true_mask(batch, kv.end - kv.expired)
        if type(mask) is Tensor and mask.shape[1:] == (1, count, kv.end - kv.expired) and len(mask) in (1, batch):
            # Pad over expired tokens and, when decoding, spare capacity, so the mask keeps its shape between steps.
            if any(margins := (kv.expired, (kv.key_buffer.shape[2] - kv.end) * (count == 1))):
                mask = F.pad(mask, margins, value=False if mask.dtype == torch.bool else -torch.inf)
            named[MASK], bound.has_mask = _for_each_row(mask, batch), True
        if bound.cross is not None and count == 1 and CROSS_MASK in named:
            mask = named[CROSS_MASK]
            named[CROSS_MASK] = _for_each_row(
                _all_true_mask(batch, bound.cross.keys.shape[2]) if mask is None else mask, batch
            )
        given = named.get(_POSITIONS) if batch > 1 else None
        if type(given) is tuple and all(type(each) is Tensor and each.shape[:-1] == (1, count) for each in given):
            named[_POSITIONS] = tuple(_for_each_row(each, batch) for each in given)

    def _empty_kv(self, bound: CacheBinding) -> list[Tensor] | None:
        """Zero-length keys and values in the block's shapes, found by running it once as far as `cache.update`."""
        known, key = {} if compat.dispatcher_has_work() else self.graphs.kv_shapes, (bound.x.dtype, bound.x.device)
        if key not in known:
            args, kwargs = bound.arguments(bound.named | {bound.name: bound.view(_ShapeProbe(), lambda x: x)})
            try:
                with torch.no_grad():
                    self.forward(*args, **kwargs)
            except _ReachedCache as reached:
                known[key] = reached.args
            except Exception:  # An error of the block's own is raised again when the block really runs.
                return None
        if (found := known.get(key)) is None:
            return None
        return [bound.x.new_empty(len(bound.x), heads, 0, size, dtype=dtype) for heads, size, dtype in found]


class _ReachedCache(Exception):
    """Stops the block at `cache.update`. Carries (heads, head size, dtype) for the keys and for the values."""


class _ShapeProbe:
    def get_seq_length(self) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> None:
        raise _ReachedCache(*((each.shape[1], each.shape[3], each.dtype) for each in (keys, values)))


def _is_sdpa(config: Any) -> bool:
    return vars(config).get("_attn_implementation_internal") == "sdpa"


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _all_true_mask(batch: int, keys: int) -> Tensor:
    return torch.ones(batch, 1, 1, keys, dtype=torch.bool, device="cpu")


def _for_each_row(tensor: Tensor, batch: int) -> Tensor:
    return (tensor if len(tensor) == batch else tensor.expand(batch, *tensor.shape[1:])).contiguous()
