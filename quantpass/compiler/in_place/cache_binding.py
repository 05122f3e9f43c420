"""A block's call, with the cache replaced by the block's own layer, in a normal form that needs few graphs."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place import caches
from quantpass.compiler.in_place.kv_buffers import KVBuffers
from quantpass.core import compat
from quantpass.runtime import cache_ops

STATIC_LAYERS = ("StaticLayer", "StaticSlidingWindowLayer")
MASK, CROSS_MASK = "attention_mask", "encoder_attention_mask"


class CacheBinding:
    """One call's arguments by name, the positional ones first, and the layer that stands in for the cache.

    `name` is the name of the cache argument, and `x` is the hidden states. `own_cache` is the cache of self-attention.
    """

    kv: KVBuffers | None = None  # If None, the graph gets transformers' layer itself.
    int8_layer: Any = None  # the `Int8Layer`, if `kv` holds its codes
    cross: Any = None  # the cross-attention layer, already filled
    has_mask = False  # whether `CacheBinder` has normalized the mask to fit `kv`

    def __init__(self, named: dict[str, Any], positional: int, name: str, x: Tensor) -> None:
        self.named, self.positional, self.name, self.x = named, positional, name, x
        self.cache = self.own_cache = named[name]
        self.layer: Any = None
        named[name] = None

    def contents(self) -> list[Any] | None:
        """All that a graph reads of the cache, except `kv.end`. None if a graph would change more than tensors."""
        found: list[Any] = [compat.dict_version(vars(self.own_cache)), self.has_mask, self.has_expired()]
        if self.cross is not None:
            found.append(compat.dict_version(vars(self.cache)))
        if self.kv is not None:
            return found + self.tensors()
        return found + pytree.tree_leaves(vars(self.layer)) if is_recurrent(self.layer) and not self.cross else None

    def has_expired(self) -> bool:
        return self.kv is not None and self.kv.expired > 0

    def tensors(self) -> list[Tensor]:
        return cached_tensors(self.kv, self.int8_layer, self.cross)

    def for_tracing(self, normalize: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any], "TracedCache"]:
        """The args, kwargs and `TracedCache` that Dynamo gets. `normalize` is applied to each tensor."""
        kv, layer = self.kv and self.kv.for_graph(normalize), self.layer
        centre = None if self.int8_layer is None else normalize(self.int8_layer.centre)
        if kv is not None:
            layer = kv if self.int8_layer is None else type(self.int8_layer)(kv, centre)
        elif is_recurrent(layer) and self.x.is_cpu:
            _normalize_state(vars(layer), normalize)
        named = {name: normalize(value) for name, value in self.named.items()} | {
            self.name: self.view(layer, normalize)
        }
        mask = named[MASK] if self.has_mask else None
        args, kwargs = self.arguments(named | {MASK: None} if self.has_mask else named)
        place = list(named).index(MASK) if self.has_mask else self.positional
        traced = TracedCache(kv, mask, place if place < self.positional else None, centre)
        traced.has_expired = self.has_expired()
        if self.cross is not None:
            traced.cross, traced.cross_mask = normalize((self.cross.keys, self.cross.values)), named.get(CROSS_MASK)
        return args, kwargs, traced

    def arguments(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = list(named.items())
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    def view(self, layer: Any, normalize: Callable[[Any], Any]) -> Any:
        default = sys.modules["transformers.cache_utils"].DynamicCache
        own = caches.with_one_layer(
            type(self.own_cache) if layer is self.layer else default, vars(self.own_cache), layer
        )
        if self.cross is None:
            return own
        cross = types.SimpleNamespace(keys=normalize(self.cross.keys), values=normalize(self.cross.values))
        return caches.with_cross_attention(self.cache, own, caches.with_one_layer(default, {}, cross))

    def finish(self) -> None:
        if self.kv is not None:
            self.kv.finish()
        elif type(self.layer).__name__ in STATIC_LAYERS:
            # A CUDA graph may write only to inputs marked static. A layer marks its tensors unless a graph made them.
            for held in vars(self.layer).values():
                if type(held) is Tensor and held.is_cuda:
                    torch._dynamo.mark_static_address(held, guard=False)


class TracedCache:
    """The part of a `CacheBinding` that Dynamo traces. `run` calls the block and checks its use of the cache."""

    def __init__(
        self, kv: KVBuffers | None, mask: Tensor | None, mask_place: int | None, centre: Tensor | None
    ) -> None:
        self.kv, self.mask, self.mask_place, self.centre = kv, mask, mask_place, centre
        self.has_expired = False  # whether `kv` starts with tokens that have left the sliding window
        self.cross: tuple[Tensor, ...] = ()
        self.cross_mask: Tensor | None = None

    def keys_and_values(self) -> tuple[Tensor, ...]:
        return self.cross if self.kv is None else (self.kv.key_buffer, self.kv.value_buffer, *self.cross)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.kv is None:
            return forward(*args, **kwargs)
        batch, count, _ = hidden_states(args, kwargs).shape
        # Without these facts about sizes, torch decomposes attention into matmuls.
        torch._check(self.kv.end > 0)
        for tensor in (*self.keys_and_values(), self.mask, self.cross_mask):
            torch._check(tensor is None or tensor.shape[0] == batch)
        if self.cross:
            torch._check(self.cross[0].shape[2] == self.cross[1].shape[2])
            torch._check(self.cross_mask is None or self.cross_mask.shape[-1] == self.cross[0].shape[2])
        if self.mask is not None:
            mask, place = self.mask.narrow(3, 0, self.kv.end), self.mask_place
            mask = cache_ops.WHOLE_MASK(mask, count) if count > 1 else mask
            if place is None:
                kwargs = {**kwargs, MASK: mask}
            else:
                args = (*args[:place], mask, *args[place + 1 :])
        outputs = forward(*args, **kwargs)
        if self.kv.written is None or self.kv.written != count:
            raise RuntimeError("This block does not add one key for each of its tokens.")
        if not isinstance(outputs, Tensor) and any(each is not None for each in outputs[1:]) and self.has_expired:
            raise RuntimeError("This block may return its keys, with tokens that have left their window.")
        self.kv.written = None
        return outputs

    def mark_static_axes(self, count: int, is_single: bool) -> None:
        """Only the batch and the numbers of tokens may differ between the calls of a graph."""
        cached = ((tensor, [1, 3]) for tensor in self.keys_and_values())
        for tensor, axes in (*cached, (self.mask, [1, 2] if count == 1 else [1]), (self.centre, [1, 2, 3])):
            if tensor is not None:
                torch._dynamo.mark_static(tensor, [0] * is_single + axes)


def hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def cached_tensors(kv: Any, int8_layer: Any, cross: Any) -> list[Tensor]:
    found = [*kv.tensors()] if int8_layer is None else [*kv.tensors(), int8_layer.centre]
    return found if cross is None else [*found, cross.keys, cross.values]


def is_recurrent(layer: Any) -> bool:
    return type(layer).__name__ == "LinearAttentionLayer"


def _normalize_state(state: dict[Any, Any], normalize: Callable[[Any], Any]) -> None:
    """Normalizes a recurrent layer's tensors in place, since the graph updates that layer itself."""
    for name, held in state.items():
        if type(held) is dict:
            _normalize_state(held, normalize)
        elif type(held) is Tensor:
            state[name] = normalize(held)
