"""Lets all the blocks of a transformers model share a graph, although each uses its own layer of the cache.

A block calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would compile it again for each index.
So the block gets a cache whose `update` ignores the index, and goes to a layer that was picked before the call.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.core.libraries import derives_from

# Those that hold keys and values, and nothing else.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_index = operator.attrgetter("layer_idx")


def is_cache(value: Any) -> bool:
    return _is_cache_class(value.__class__)


@functools.cache
def _is_cache_class(kind: type) -> bool:
    return derives_from(kind, "transformers.", "Cache")


def index_holders(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if isinstance(vars(module).get("layer_idx"), int)]


def own_layer(cache: Any, holders: list[nn.Module]) -> Any:
    """The one layer of a plain cache that a block's modules name, or None."""
    indices = set(map(_index, holders))
    if len(indices) != 1 or type(cache).__name__ not in ("DynamicCache", "StaticCache") or cache.offloading:
        return None
    layer = cache.layers[index] if (index := indices.pop()) < len(cache.layers) else None
    return layer if type(layer).__name__ in _PLAIN_LAYERS else None


def decoding_layer(cache: Any, holders: list[nn.Module], x: Tensor) -> Any:
    """`own_layer`, if the block adds one token to it."""
    return own_layer(cache, holders) if is_cache(cache) and x.dim() == 3 and x.shape[1] == 1 else None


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
