"""A block's call with a cache, in a form that few graphs serve. The cache lends the block's layer for that call."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place import caches
from quantpass.compiler.in_place.rooms import Room
from quantpass.core import compat
from quantpass.runtime import cache_ops

STATIC_LAYERS = ("StaticLayer", "StaticSlidingWindowLayer")
MASK, CROSS_MASK = "attention_mask", "encoder_attention_mask"


class Loan:
    """A call's arguments by name, the positional ones first, and what stands in for the cache among them."""

    room: Room | None = None  # With none, the graph gets the layer as it is.
    coded: Any = None  # the int8 layer, whose rows the room holds
    cross: Any = None  # the filled layer of cross-attention
    has_mask = False  # whether the mask has been brought to our form

    def __init__(self, named: dict[str, Any], positional: int, name: str, x: Tensor) -> None:
        self.named, self.positional, self.name, self.x = named, positional, name, x
        self.cache = self.own_cache = named[name]
        self.layer: Any = None
        named[name] = None

    def contents(self) -> list[Any] | None:
        """All that a graph reads of the cache, but the room's end. None if a graph would change more than tensors."""
        found: list[Any] = [compat.dict_version(vars(self.own_cache)), self.has_mask, self.hides()]
        if self.cross is not None:
            found.append(compat.dict_version(vars(self.cache)))
        if self.room is not None:
            return found + self.tensors()
        return found + pytree.tree_leaves(vars(self.layer)) if is_recurrent(self.layer) and not self.cross else None

    def hides(self) -> bool:
        return self.room is not None and self.room.hidden > 0

    def tensors(self) -> list[Tensor]:
        return cached_tensors(self.room, self.coded, self.cross)

    def for_tracing(self, plain: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any], "Lent"]:
        """The arguments that Dynamo gets. `plain` is applied to each tensor."""
        room, layer = self.room and self.room.for_graph(plain), self.layer
        centre = None if self.coded is None else plain(self.coded.centre)
        if room is not None:
            layer = room if self.coded is None else type(self.coded)(room, centre)
        elif is_recurrent(layer) and self.x.is_cpu:
            _make_plain(vars(layer), plain)
        named = {name: plain(value) for name, value in self.named.items()} | {self.name: self.view(layer, plain)}
        mask = named[MASK] if self.has_mask else None
        args, kwargs = self.arguments(named | {MASK: None} if self.has_mask else named)
        place = list(named).index(MASK) if self.has_mask else self.positional
        lent = Lent(room, mask, place if place < self.positional else None, centre)
        lent.hides = self.hides()
        if self.cross is not None:
            lent.cross, lent.cross_mask = plain((self.cross.keys, self.cross.values)), named.get(CROSS_MASK)
        return args, kwargs, lent

    def arguments(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = list(named.items())
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    def view(self, layer: Any, plain: Callable[[Any], Any]) -> Any:
        default = sys.modules["transformers.cache_utils"].DynamicCache
        own = caches.with_one_layer(
            type(self.own_cache) if layer is self.layer else default, vars(self.own_cache), layer
        )
        if self.cross is None:
            return own
        cross = types.SimpleNamespace(keys=plain(self.cross.keys), values=plain(self.cross.values))
        return caches.with_cross_attention(self.cache, own, caches.with_one_layer(default, {}, cross))

    def finish(self) -> None:
        if self.room is not None:
            self.room.finish()
        elif type(self.layer).__name__ in STATIC_LAYERS:
            # A CUDA graph may write only to marked tensors. A static layer marks its own, unless a graph made them.
            for held in vars(self.layer).values():
                if type(held) is Tensor and held.is_cuda:
                    torch._dynamo.mark_static_address(held, guard=False)


class Lent:
    """The part of a loan that is traced."""

    def __init__(self, room: Room | None, mask: Tensor | None, mask_place: int | None, centre: Tensor | None) -> None:
        self.room, self.mask, self.mask_place, self.centre = room, mask, mask_place, centre
        self.hides = False  # whether the room starts with tokens that the model's own mask lacks
        self.cross: tuple[Tensor, ...] = ()
        self.cross_mask: Tensor | None = None

    def keys_and_values(self) -> tuple[Tensor, ...]:
        return self.cross if self.room is None else (self.room.key_buffer, self.room.value_buffer, *self.cross)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.room is None:
            return forward(*args, **kwargs)
        batch, count, _ = hidden_states(args, kwargs).shape
        # Unless it knows these facts, torch traces attention as matmuls.
        torch._check(self.room.end > 0)
        for tensor in (*self.keys_and_values(), self.mask, self.cross_mask):
            torch._check(tensor is None or tensor.shape[0] == batch)
        if self.cross:
            torch._check(self.cross[0].shape[2] == self.cross[1].shape[2])
            torch._check(self.cross_mask is None or self.cross_mask.shape[-1] == self.cross[0].shape[2])
        if self.mask is not None:
            mask, place = self.mask.narrow(3, 0, self.room.end), self.mask_place
            mask = cache_ops.WHOLE_MASK(mask, count) if count > 1 else mask
            if place is None:
                kwargs = {**kwargs, MASK: mask}
            else:
                args = (*args[:place], mask, *args[place + 1 :])
        outputs = forward(*args, **kwargs)
        if self.room.written is None or self.room.written != count:
            raise RuntimeError("This block does not add one key for each of its tokens.")
        if not isinstance(outputs, Tensor) and any(each is not None for each in outputs[1:]) and self.hides:
            raise RuntimeError("This block may return its keys, with tokens that have left their window.")
        self.room.written = None
        return outputs

    def fix_axes(self, count: int, is_single: bool) -> None:
        """Only the batch and the numbers of tokens may differ between the calls of a graph."""
        cached = ((tensor, [1, 3]) for tensor in self.keys_and_values())
        for tensor, axes in (*cached, (self.mask, [1, 2] if count == 1 else [1]), (self.centre, [1, 2, 3])):
            if tensor is not None:
                torch._dynamo.mark_static(tensor, [0] * is_single + axes)


def hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def cached_tensors(room: Any, coded: Any, cross: Any) -> list[Tensor]:
    found = [*room.tensors()] if coded is None else [*room.tensors(), coded.centre]
    return found if cross is None else [*found, cross.keys, cross.values]


def is_recurrent(layer: Any) -> bool:
    return type(layer).__name__ == "LinearAttentionLayer"


def _make_plain(state: dict[Any, Any], plain: Callable[[Any], Any]) -> None:
    """In place, since a graph changes a recurrent layer itself."""
    for name, held in state.items():
        if type(held) is dict:
            _make_plain(held, plain)
        elif type(held) is Tensor:
            state[name] = plain(held)
