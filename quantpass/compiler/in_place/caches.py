"""Lets all the blocks of a transformers model share a graph, although each uses its own layer of the cache.

A block calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would compile it again for each index.
So the block gets a cache whose `update` ignores the index, and goes to a layer that was picked before the call.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.core import compat
from quantpass.core.libraries import derives_from

# Those that hold keys and values, and nothing else.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
SPARE_TOKENS = 128
# For each layer of a DynamicCache: the keys and values that it was last given, and the buffers that they are views of.
_rooms: "weakref.WeakKeyDictionary[Any, tuple[Tensor, Tensor, Tensor, Tensor]]" = weakref.WeakKeyDictionary()


def is_cache(value: Any) -> bool:
    return _is_cache_class(value.__class__)


@functools.cache
def _is_cache_class(kind: type) -> bool:
    return derives_from(kind, "transformers.", "Cache")


def index_holders(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if isinstance(vars(module).get("layer_idx"), int)]


def own_layer(cache: Any, holders: list[nn.Module]) -> Any:
    """The one layer of a plain cache that a block's modules name, or None."""
    indices = {vars(holder)["layer_idx"] for holder in holders}
    if len(indices) != 1 or type(cache).__name__ not in ("DynamicCache", "StaticCache") or cache.offloading:
        return None
    layer = cache.layers[index] if (index := indices.pop()) < len(cache.layers) else None
    return layer if type(layer).__name__ in _PLAIN_LAYERS else None


def decoding_layer(cache: Any, holders: list[nn.Module], x: Tensor) -> Any:
    """`own_layer`, if the block adds one token to it and that changes only tensors and a `Growing`'s length."""
    layer = own_layer(cache, holders) if is_cache(cache) and x.dim() == 3 and x.shape[1] == 1 else None
    return layer if type(layer).__name__ == "StaticLayer" or Growing.suits(layer) else None


def mark_addresses(layer: Any) -> None:
    """A CUDA graph may write only to marked tensors. A static layer marks its own, unless a graph has made them."""
    for held in vars(layer).values() if type(layer).__name__.startswith("Static") else ():
        if type(held) is Tensor and held.is_cuda:
            torch._dynamo.mark_static_address(held, guard=False)


def updates(run: Callable[[Any], Any], cache: Any, layer: Any) -> bool:
    """Whether `run(cache)` goes to this layer. It gets a copy, and is stopped there, so the cache stays as it is."""
    spare = copy.copy(cache)
    spare.layers = list(map(copy.copy, cache.layers))
    try:
        run(one_layer(spare, None))
    except _Reached as reached:
        return cache.layers[reached.index : reached.index + 1] == [layer]
    return False


def one_layer(cache: Any, layer: Any) -> Any:
    """The same cache, with the same attributes, but for its `update`."""
    view: Any = object.__new__(_one_layer_class(cache.__class__))
    view.__dict__, view.only_layer = vars(cache), layer
    return view


class _Reached(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


@functools.cache
def _one_layer_class(base: type) -> type:
    class OneLayer(base):  # type: ignore[misc]
        __slots__ = ("only_layer",)

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if self.only_layer is None:
                raise _Reached(layer_idx)
            return self.only_layer.update(keys, values, *args, **kwargs)

    return OneLayer


class Growing:
    """Stands in for a DynamicLayer during one decode step. That class would copy all it holds to add one token."""

    def __init__(self, layer: Any) -> None:
        self.length = layer.keys.shape[2]
        room = _rooms.get(layer)
        # Once the layer has been cropped or reordered, someone may hold a view of the place that comes next.
        if (
            room is None
            or room[0] is not layer.keys
            or room[1] is not layer.values
            or room[2].shape[2] < self.length + 2
        ):
            room = _rooms[layer] = layer.keys, layer.values, _with_room(layer.keys), _with_room(layer.values)
        self.keys, self.values = room[2:]

    @staticmethod
    def suits(layer: Any) -> bool:
        return (
            type(layer).__name__ == "DynamicLayer"
            and layer.is_initialized
            and layer.keys.dim() == 4
            and layer.keys.numel() > 0
        )

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = torch.arange(keys.shape[2], device=keys.device) + self.length
        self.keys.index_copy_(2, place, keys.to(self.keys.dtype))
        self.values.index_copy_(2, place, values.to(self.values.dtype))
        self.length += keys.shape[2]
        return self.keys.narrow(2, 0, self.length), self.values.narrow(2, 0, self.length)

    def write_to(self, layer: Any) -> None:
        layer.keys, layer.values = _start_of(self.keys, self.length), _start_of(self.values, self.length)
        _rooms[layer] = layer.keys, layer.values, self.keys, self.values


def _start_of(buffer: Tensor, length: int) -> Tensor:
    batch, heads, _, size = buffer.shape
    return compat.restrided(buffer, (batch, heads, length, size), buffer.stride())


@torch.inference_mode(False)
@torch.no_grad()
def _with_room(held: Tensor) -> Tensor:
    batch, heads, length, size = held.shape
    buffer = held.new_empty(batch, heads, length + length // 8 + SPARE_TOKENS, size)
    buffer[:, :, :length] = held
    return buffer
