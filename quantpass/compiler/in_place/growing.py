"""Lets a layer of transformers' default cache grow in place. Otherwise it copies its keys and values for each token.

The keys and values move to larger buffers, and the layer's class is swapped for a subclass. Reading `layer.keys` or
`layer.values` gives exact-size copies and restores the ordinary layer, so uncompiled code never sees the buffers.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantpass.compiler.in_place.kv_buffers import KVBuffers, counter, with_spare

SPARE_TOKENS = 128
_BUFFERS, _HELD = "_quantpass_buffers", ("keys", "values")
_restoring = threading.Lock()  # Several threads may read or copy one cache.


class GrowingBuffers(KVBuffers):
    """A dynamic layer's buffers. Its tokens are those from `first` to `length`. Only a sliding layer moves `first`."""

    def __init__(self, layer: Any, keys: Tensor, values: Tensor, count: int) -> None:
        self.layer: Any = weakref.proxy(layer)
        self.window = layer.sliding_window - 1 if layer.is_sliding else None
        self.first, self.length = 0, keys.shape[2]
        buffers = [with_spare(each, count + (self.length + count) // 8 + SPARE_TOKENS) for each in (keys, values)]
        dropped = layer.cumulative_length - self.length if layer.is_sliding else 0
        super().__init__(buffers[0], buffers[1], counter(self.length, keys), counter(dropped, keys), self.length)
        self.batch, _, self.capacity, _ = buffers[0].shape

    def held(self) -> list[Tensor]:
        return [each[:, :, self.first : self.length] for each in (self.key_buffer, self.value_buffer)]

    def prepare(self, end: int) -> "GrowingBuffers":
        if self.end != self.length:  # An unfinished call's graph may have advanced `start`.
            self.start.fill_(self.length)
        self.end = end
        if self.window is not None:
            self.expired = max(self.length - self.window, 0)
        return self

    def finish(self) -> None:
        if self.window is not None:
            self.layer.cumulative_length += self.end - self.length
            if not vars(self.layer).get("record_past"):
                self.first = max(self.first, self.end - self.window)
        self.length = self.end

    def crop(self, count: int) -> None:
        self.end = self.length - count
        self.finish()
        self.start.fill_(self.length)
        self.first = self.first if self.window is None else max(self.first, self.length - self.window)


def in_dynamic_layer(
    layer: Any, batch: int, count: int, empty_kv: Callable[[], Any], keeps_expired: bool
) -> GrowingBuffers | None:
    """The layer's buffers, with space for `count` more tokens. `empty_kv` gives zero-length keys and values, or None.

    With `keeps_expired`, tokens that have left a sliding window stay for a while, which saves a copy at each step.
    """
    kv = _buffers_of(layer)
    is_stale = kv is not None and kv.first > keeps_expired * (SPARE_TOKENS + (kv.length - kv.first) // 8)
    if kv is None or is_stale or kv.batch != batch or kv.capacity <= kv.length + count:
        held = kv.held() if kv is not None and kv.batch == batch else _held(layer, empty_kv)
        if held is None or any(each.dim() != 4 or each.shape[::2] != (batch, held[0].shape[2]) for each in held):
            return None
        kv = vars(layer)[_BUFFERS] = GrowingBuffers(layer, held[0], held[1], count)
        if "keys" in vars(layer):
            layer.__class__ = _growing_class(layer.__class__)
            del layer.keys, layer.values
    return kv.prepare(kv.length + count)


def buffers_like(layer: Any, other: Any) -> GrowingBuffers | None:
    """The layer's buffers, prepared for the same call as `other`. None unless their lengths and windows are equal."""
    kv = _buffers_of(layer)
    is_alike = kv is not None and (kv.length, kv.window) == (other.length, other.window)
    return kv.prepare(other.end) if kv is not None and is_alike else None


def _held(layer: Any, empty_kv: Callable[[], Any]) -> Any:
    restore_layer(layer)
    if layer.is_initialized and layer.keys.numel():
        return layer.keys, layer.values
    if (empty := empty_kv()) is not None:
        layer.lazy_initialization(*empty)
    return empty


def restore_layer(layer: Any) -> None:
    """Turns a growing layer back into an ordinary one. Keys or values that were assigned while it grew are kept."""
    state = vars(layer)
    with _restoring, torch.inference_mode(False):
        if (kv := state.get(_BUFFERS)) is not None:
            for name, held in zip(_HELD, kv.held(), strict=True):
                if name not in state:
                    state[name] = held.clone(memory_format=torch.contiguous_format)
            layer.__class__ = layer.plain_class
            del state[_BUFFERS]


def _buffers_of(layer: Any) -> GrowingBuffers | None:
    state = layer.__dict__
    return None if "keys" in state or "values" in state else state.get(_BUFFERS)


@functools.cache
def _growing_class(base: Any) -> type:
    # In older versions of transformers, a non-negative argument of `crop` is the length to keep.
    takes_lengths = "max_length" in inspect.signature(base.crop).parameters

    class Layer(base):
        plain_class, _layer_type = base, None  # With a type, transformers would register it as the default.

        def __getattr__(self, name: str) -> Any:
            if name not in _HELD:
                raise AttributeError(f"'{base.__name__}' object has no attribute '{name}'")
            if torch.compiler.is_dynamo_compiling():
                return self._quantpass_buffers.held()[_HELD.index(name)]
            restore_layer(self)
            return getattr(self, name)

        def __reduce_ex__(self, protocol: Any) -> Any:
            restore_layer(self)
            return self.__reduce_ex__(protocol)

        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            kv = _buffers_of(self)
            return base.get_seq_length(self, *args, **kwargs) if kv is None or self.is_sliding else kv.length

        def crop(self, *args: Any, **kwargs: Any) -> None:
            kv, (number,) = _buffers_of(self), (*args, *kwargs.values())
            if kv is not None:
                count = max(kv.length - int(number), 0) if takes_lengths and number >= 0 else -int(number)
                has_slid = self.is_sliding and self.cumulative_length >= self.sliding_window
                if 0 <= count <= kv.length - kv.first and (not has_slid or vars(self).get("record_past")):
                    return kv.crop(count)
            restore_layer(self)
            self.crop(number)

        def reorder_cache(self, beam_idx: Tensor) -> None:
            if (kv := _buffers_of(self)) is None or len(beam_idx) != kv.batch:
                return base.reorder_cache(self, beam_idx)
            for held in kv.held():
                held.copy_(held.index_select(0, beam_idx.to(held.device)))

        def reset(self) -> None:
            restore_layer(self)
            self.reset()

    Layer.__name__ = base.__name__
    return Layer
