"""Lets all the blocks of a transformers model share a graph, although each uses its own layer of the cache.

A block calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would compile it again for each index. So the
block gets a view of the cache that has one layer, and maps every index to it. Tracing stops if an index was not read
from a `layer_idx` attribute.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from quantpass.core import dynamo
from quantpass.errors import RecipeError
from quantpass.recipe import Recipe

INDEX = "layer_idx"


@functools.cache
def is_cache_class(kind: type) -> bool:
    return any(each.__name__.endswith("Cache") and each.__module__.startswith("transformers.") for each in kind.__mro__)


def index_holders(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if isinstance(vars(module).get(INDEX), int)]


def cache_holders(model: nn.Module) -> list[nn.Module]:
    """The first block of each stack that may be given a cache."""
    if isinstance(model, nn.ModuleList) and index_holders(model):
        return [model[0]]
    return [block for child in model.children() for block in cache_holders(child)]


def check_has_cache(model: nn.Module, recipe: Recipe) -> None:
    if recipe.kv_cache and not cache_holders(model):
        raise RecipeError(
            f"kv_cache needs a model with transformers' cache, and {type(model).__name__} has none. Drop it."
        )


def with_one_layer(kind: type, attributes: dict[str, Any], layer: Any) -> Any:
    """A view of class `kind`, with these attributes, whose only layer is `layer`."""
    attributes = attributes | {"layer_class_to_replicate": None, "offloading": False}
    return _view(kind, attributes, {"layers": [layer]}, {"layers": _OneEntry(layer)})


def with_cross_attention(cache: Any, own: Any, cross: Any) -> Any:
    """A view of an `EncoderDecoderCache`, made of two one-layer views. `cross` must already be filled."""
    views = {"self_attention_cache": own, "cross_attention_cache": cross}
    inner = {name: view.inner for name, view in views.items()}
    return _view(type(cache), vars(cache), inner | {"is_updated": {0: True}}, views | {"is_updated": _OneEntry(True)})


def _view(kind: type, attributes: dict[str, Any], inner_parts: dict[str, Any], parts: dict[str, Any]) -> Any:
    inner: Any = object.__new__(kind)
    view: Any = object.__new__(_view_class(kind))
    vars(inner).update(attributes, **inner_parts)
    vars(view).update(attributes, **parts, inner=inner)
    return view


class _OneEntry:
    """Stands in for a list or a dict that is indexed by layer. A block may read only its own entry."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry

    def __getitem__(self, index: int) -> Any:
        _as_zero(self, index)
        return self.entry

    def get(self, index: int, default: Any = None) -> Any:
        _as_zero(self, index)
        return self.entry

    def __setitem__(self, index: int, entry: Any) -> None:
        _as_zero(self, index)
        if entry is not self.entry:
            _refuse()


def _as_zero(owner: Any, index: int) -> int:
    """Maps a `layer_idx` to 0. `owner` is a dummy: some Dynamo versions guard on a call's first argument."""
    if not dynamo.was_read_from("index", INDEX):
        _refuse()
    return 0


def _refuse(*given: Any) -> Any:
    raise RuntimeError("This block uses more of the cache than its own layer.")


@functools.cache
def _view_class(base: type) -> type:
    members: dict[str, Any] = {"__setattr__": _refuse, "__len__": _refuse, "__bool__": lambda view: True}
    for name, method in inspect.getmembers(base, inspect.isfunction):
        if INDEX in (parameters := list(inspect.signature(method).parameters)):
            members[name] = _on_first_layer(name, parameters.index(INDEX) - 1)
    return type(base.__name__, (base,), members)


def _on_first_layer(name: str, place: int) -> Callable[..., Any]:
    def method(view: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            return getattr(view.inner, name)(*args[:place], _as_zero(view, args[place]), *args[place + 1 :], **kwargs)
        return getattr(view.inner, name)(*args, **{**kwargs, INDEX: _as_zero(view, kwargs[INDEX])})

    return method
