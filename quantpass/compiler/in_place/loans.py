"""Brings a block's call with a cache to a form that few graphs serve. The cache lends the block's layer for that call.

transformers leaves out a mask that hides nothing or is only causal. A loan always has one, so padding needs no graph
of its own. A mask with one row for several queries is causal: see `cache_ops.whole_mask`.
"""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place import caches, growing, paged, rooms
from quantpass.compiler.in_place.rooms import Room
from quantpass.core import compat
from quantpass.runtime import cache_ops

_DYNAMIC, _STATIC = ("DynamicLayer", "DynamicSlidingWindowLayer"), ("StaticLayer", "StaticSlidingWindowLayer")
_MASK, _CROSS_MASK, _POSITIONS = "attention_mask", "encoder_attention_mask", "position_embeddings"
_OTHER_CACHE = "no graph takes this kind of cache, or this use of one"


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
        """All that a graph can read of the cache, but the room's end. None if a graph would change more than tensors."""
        found: list[Any] = [compat.dict_version(vars(self.own_cache)), self.has_mask]
        if self.cross is not None:
            found.append(compat.dict_version(vars(self.cache)))
        if self.room is not None:
            return found + self.tensors()
        return found + pytree.tree_leaves(vars(self.layer)) if _is_recurrent(self.layer) and not self.cross else None

    def tensors(self) -> list[Tensor]:
        return _tensors(self.room, self.coded, self.cross)

    def for_tracing(self, plain: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any], "Lent"]:
        """The arguments that Dynamo gets. `plain` is applied to each tensor."""
        room, layer = self.room and Room(*plain(self.room.tensors()), self.room.end), self.layer
        centre = None if self.coded is None else plain(self.coded.centre)
        if room is not None:
            layer = room if self.coded is None else type(self.coded)(room, centre)
        elif _is_recurrent(layer) and self.x.is_cpu:
            _make_plain(vars(layer), plain)
        named = {name: plain(value) for name, value in self.named.items()} | {self.name: self.view(layer, plain)}
        mask = named[_MASK] if self.has_mask else None
        args, kwargs = self.arguments(named | {_MASK: None} if self.has_mask else named)
        place = list(named).index(_MASK) if self.has_mask else self.positional
        lent = Lent(room, mask, place if place < self.positional else None, centre)
        if self.cross is not None:
            lent.cross, lent.cross_mask = plain((self.cross.keys, self.cross.values)), named.get(_CROSS_MASK)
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
        elif type(self.layer).__name__ in _STATIC:
            # A CUDA graph may write only to marked tensors. A static layer marks its own, unless a graph made them.
            for held in vars(self.layer).values():
                if type(held) is Tensor and held.is_cuda:
                    torch._dynamo.mark_static_address(held, guard=False)


class Lent:
    """The part of a loan that is traced."""

    def __init__(self, room: Room | None, mask: Tensor | None, mask_place: int | None, centre: Tensor | None) -> None:
        self.room, self.mask, self.mask_place, self.centre = room, mask, mask_place, centre
        self.cross: tuple[Tensor, ...] = ()
        self.cross_mask: Tensor | None = None

    def keys_and_values(self) -> tuple[Tensor, ...]:
        return self.cross if self.room is None else (self.room.key_buffer, self.room.value_buffer, *self.cross)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.room is None:
            return forward(*args, **kwargs)
        batch, count, _ = _hidden_states(args, kwargs).shape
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
                kwargs = {**kwargs, _MASK: mask}
            else:
                args = (*args[:place], mask, *args[place + 1 :])
        outputs = forward(*args, **kwargs)
        if self.room.written is None or self.room.written != count:
            raise RuntimeError("This block does not add one key for each of its tokens.")
        self.room.written = None
        return outputs

    def fix_axes(self, count: int, is_single: bool) -> None:
        """Only the batch and the numbers of tokens may differ between the calls of a graph."""
        cached = ((tensor, [1, 3]) for tensor in self.keys_and_values())
        for tensor, axes in (*cached, (self.mask, [1, 2] if count == 1 else [1]), (self.centre, [1, 2, 3])):
            if tensor is not None:
                torch._dynamo.mark_static(tensor, [0] * is_single + axes)


class Borrower:
    """Makes the loans of one block."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], graphs: Any) -> None:
        """The blocks that share `graphs` also share what is found out here."""
        self.forward, self.graphs, self.holders = forward, graphs, caches.index_holders(block)
        parameters = inspect.signature(forward).parameters.values() if self.holders else ()
        self.names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.attention = next((each for each in self.holders if {"is_causal", "config"} <= vars(each).keys()), None)
        self.refused: tuple[Any, bool, str] | None = None

    def refuse(self, loan: Loan, reason: str) -> None:
        """Later calls like this one, with the same cache, then spend no time on a loan."""
        self.refused = weakref.ref(loan.cache), loan.x.shape[1] == 1, reason

    def borrow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Loan | str | None:
        """None for a call with no cache. A text says why the call can have no graph."""
        kinds = list(map(caches.is_cache_class, map(type, (*args, *kwargs.values()))))
        if True not in kinds:
            return None
        x = _hidden_states(args, kwargs)
        indices = {each.layer_idx for each in self.holders}
        if len(indices) != 1 or len(args) > len(self.names) or type(x) is not Tensor or x.dim() != 3 or not x.numel():
            return _OTHER_CACHE
        named = dict(zip(self.names, args, strict=False)) | kwargs
        loan, index = Loan(named, len(args), list(named)[kinds.index(True)], x), indices.pop()
        if self.refused is not None:
            if self.refused[0]() is loan.cache and self.refused[1] == (x.shape[1] == 1):
                return self.refused[2]
            self.refused = None
        if type(cache := loan.cache).__name__ == "EncoderDecoderCache":
            if not cache.is_updated.get(index):
                return "this step fills the cache of cross-attention"
            loan.own_cache, loan.cross = cache.self_attention_cache, cache.cross_attention_cache.layers[index]
        uses_masks = self.attention is not None and x.is_cpu and _MASK in named and _is_sdpa(self.attention.config)
        if refusal := self._lend(loan, index, uses_masks):
            return refusal
        if (room := loan.room) is not None and uses_masks:
            self._complete(loan, room)
        return _OTHER_CACHE if room is not None and room.hidden and not loan.has_mask else loan

    def beside(self, loan: Loan, other: "Borrower") -> tuple[Any, list[Tensor]] | None:
        """This block's room and the tensors of its cache, if its loan would otherwise be the one that `other` has."""
        ours, theirs, layers = self.attention, other.attention, loan.own_cache.layers
        if ours is None or theirs is None or ours.config is not theirs.config or ours.is_causal != theirs.is_causal:
            return None
        index, *others = {each.layer_idx for each in self.holders}
        if others or index >= len(layers) or type(layer := layers[index]) is not type(loan.layer):
            return None
        coded, cross = loan.coded and layer, None
        if loan.cross is not None:
            if not loan.cache.is_updated.get(index):
                return None
            cross = loan.cache.cross_attention_cache.layers[index]
        room = loan.room if self is other else growing.beside(layer if coded is None else coded.rows, loan.room)
        return room and (room, _tensors(room, coded, cross))

    def _lend(self, loan: Loan, index: int, uses_masks: bool) -> str | None:
        cache, (batch, count, _) = loan.own_cache, loan.x.shape
        if type(cache).__name__ == "PagedAttentionCache":
            return self._lend_pages(loan, index) if uses_masks else _OTHER_CACHE
        if type(cache).__name__ not in ("DynamicCache", "StaticCache") or cache.offloading:
            return _OTHER_CACHE
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = loan.layer = cache.layers[index] if index < len(cache.layers) else None
        coded = layer if type(layer).__name__ == "Int8Layer" else None
        rows: Any = layer if coded is None else coded.rows

        def blank() -> Any:
            floats = self._blank(loan)
            return floats if coded is None or floats is None else coded.begin(*floats)

        if (kind := type(rows).__name__) in _DYNAMIC:
            if (uses_masks or not rows.is_sliding) and (loan.x.is_cpu or (count == 1 and rows.is_initialized)):
                loan.room = growing.in_dynamic_layer(rows, batch, count, blank)
            if loan.room is None:
                growing.settle(rows)
        elif kind in _STATIC:
            if loan.x.is_cpu and not rows.is_initialized and (empty := blank()) is not None:
                rows.lazy_initialization(*empty)
            if loan.x.is_cpu and rows.is_initialized and len(rows.keys) == batch:
                loan.room = rooms.in_static_layer(rows, count)
        elif not _is_recurrent(layer):
            return _OTHER_CACHE
        elif count > 1 or not any(pytree.tree_leaves(layer.has_previous_state)):
            return "a recurrent layer's code depends on the length of a prompt"
        loan.coded = loan.room and coded
        return None

    def _lend_pages(self, loan: Loan, index: int) -> str | None:
        given = loan.named
        loan.named = {name: value for name, value in given.items() if name not in paged.KEYWORDS}
        if (room := paged.in_pages(loan.cache, index, given, self._blank(loan), self.graphs.steps)) is None:
            return _OTHER_CACHE
        loan.room, loan.named[_MASK] = room, room.mask
        return None

    def _complete(self, loan: Loan, room: Room) -> None:
        """Gives the call its masks, and positions for each row of the batch."""
        named, (batch, count, _) = loan.named, loan.x.shape
        if (mask := named[_MASK]) is None:
            is_causal = self.attention and self.attention.is_causal and named.get("is_causal") is not False
            loan.has_mask = not room.hidden and (count == 1 or bool(is_causal))
            if loan.has_mask:
                named[_MASK] = _everything(batch, room.key_buffer.shape[2])
            elif count == 1:
                mask = _everything(batch, room.end - room.hidden)
        if type(mask) is Tensor and mask.shape[1:] == (1, count, room.end - room.hidden) and len(mask) in (1, batch):
            # A mask as wide as the room has one shape from step to step.
            if any(margins := (room.hidden, (room.key_buffer.shape[2] - room.end) * (count == 1))):
                mask = F.pad(mask, margins, value=False if mask.dtype == torch.bool else -torch.inf)
            named[_MASK], loan.has_mask = _for_each_row(mask, batch), True
        if loan.cross is not None and count == 1 and _CROSS_MASK in named:
            mask = named[_CROSS_MASK]
            named[_CROSS_MASK] = _for_each_row(
                _everything(batch, loan.cross.keys.shape[2]) if mask is None else mask, batch
            )
        if batch > 1 and type(given := named.get(_POSITIONS)) is tuple:
            if all(type(each) is Tensor and each.shape[:-1] == (1, count) for each in given):
                named[_POSITIONS] = tuple(_for_each_row(each, batch) for each in given)

    def _blank(self, loan: Loan) -> list[Tensor] | None:
        """Keys and values of no tokens, as the block would give them. It runs once, as far as its cache, to show them."""
        known, key = {} if compat.dispatcher_has_work() else self.graphs.blanks, (loan.x.dtype, loan.x.device)
        if key not in known:
            args, kwargs = loan.arguments(loan.named | {loan.name: loan.view(_Spy(), lambda tensor: tensor)})
            try:
                with torch.no_grad():
                    self.forward(*args, **kwargs)
            except _Reached as reached:
                known[key] = reached.args
            except Exception:  # If the fault is the block's own, it comes again when the block runs.
                return None
        if (found := known.get(key)) is None:
            return None
        return [loan.x.new_empty(len(loan.x), heads, 0, size, dtype=dtype) for heads, size, dtype in found]


class _Reached(Exception):
    pass


class _Spy:
    def get_seq_length(self) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> None:
        raise _Reached(*((each.shape[1], each.shape[3], each.dtype) for each in (keys, values)))


def _hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def _tensors(room: Any, coded: Any, cross: Any) -> list[Tensor]:
    found = [*room.tensors()] if coded is None else [*room.tensors(), coded.centre]
    return found if cross is None else [*found, cross.keys, cross.values]


def _is_sdpa(config: Any) -> bool:
    return vars(config).get("_attn_implementation_internal") == "sdpa"


def _is_recurrent(layer: Any) -> bool:
    return type(layer).__name__ == "LinearAttentionLayer"


def _make_plain(state: dict[Any, Any], plain: Callable[[Any], Any]) -> None:
    """In place, since a graph changes a recurrent layer itself."""
    for name, held in state.items():
        if type(held) is dict:
            _make_plain(held, plain)
        elif type(held) is Tensor:
            state[name] = plain(held)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _everything(batch: int, keys: int) -> Tensor:
    return torch.ones(batch, 1, 1, keys, dtype=torch.bool, device="cpu")


def _for_each_row(tensor: Tensor, batch: int) -> Tensor:
    return (tensor if len(tensor) == batch else tensor.expand(batch, *tensor.shape[1:])).contiguous()
