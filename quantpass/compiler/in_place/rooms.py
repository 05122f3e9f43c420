"""Lets a layer of transformers' default cache grow in place while a model decodes. It would copy itself for each token.

Meanwhile its keys and values lie in larger buffers, and it has a subclass of its own class. Whoever else reads them
gets exact copies, and the layer is an ordinary one again. So the buffers are never handed out.
"""

import functools
from typing import Any

import torch
from torch import Tensor

SPARE_TOKENS = 128
_ROOM, _HELD = "_quantpass_room", ("keys", "values")


class Growing:
    """The buffers. It stands in for the layer within a graph."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.length, self.keys, self.values = keys.shape[2], _with_room(keys), _with_room(values)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = torch.arange(keys.shape[2], device=keys.device) + self.length
        self.keys.index_copy_(2, place, keys.to(self.keys.dtype))
        self.values.index_copy_(2, place, values.to(self.values.dtype))
        self.length += keys.shape[2]
        return self.filled("keys"), self.filled("values")

    def filled(self, name: str) -> Tensor:
        return getattr(self, name).narrow(2, 0, self.length)


def growing(layer: Any) -> Growing | None:
    """The layer's buffers, with room for a token. It is None for a layer of another kind, or an empty one."""
    state = vars(layer)
    if (room := _room_of(layer)) is not None:
        if room.keys.shape[2] < room.length + 2:
            room = state[_ROOM] = Growing(*map(room.filled, _HELD))
        return room
    settle(layer)
    if type(layer).__name__ != "DynamicLayer" or not layer.is_initialized:
        return None
    if layer.keys.dim() != 4 or not layer.keys.numel() or layer.keys.shape[:3] != layer.values.shape[:3]:
        return None
    room = state[_ROOM] = Growing(layer.keys, layer.values)
    layer.__class__ = _growing_class(layer.__class__)
    del layer.keys, layer.values
    return room


def settle(layer: Any) -> None:
    """Makes it an ordinary layer again. Keys or values that were assigned meanwhile stay."""
    state = vars(layer)
    if (room := state.get(_ROOM)) is not None:
        with torch.inference_mode(False):
            for name in set(_HELD) - state.keys():
                state[name] = room.filled(name).clone(memory_format=torch.contiguous_format)
        layer.__class__ = layer.plain_class
        del state[_ROOM]


def _room_of(layer: Any) -> Growing | None:
    state = layer.__dict__
    return None if "keys" in state or "values" in state else state.get(_ROOM)


@functools.cache
def _growing_class(base: Any) -> type:
    class DynamicLayer(base):
        plain_class, _layer_type = base, None  # transformers would make a subclass with a type the default.

        def __getattr__(self, name: str) -> Any:
            if name not in _HELD:
                raise AttributeError(f"'{base.__name__}' object has no attribute '{name}'")
            if torch.compiler.is_dynamo_compiling():
                return self._quantpass_room.filled(name)
            settle(self)
            return getattr(self, name)

        def __reduce_ex__(self, protocol: Any) -> Any:
            settle(self)
            return self.__reduce_ex__(protocol)

        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            room = _room_of(self)
            return base.get_seq_length(self, *args, **kwargs) if room is None else room.length

        def reorder_cache(self, beam_idx: Tensor) -> None:
            if (room := _room_of(self)) is None:
                return base.reorder_cache(self, beam_idx)
            with torch.inference_mode(False), torch.no_grad():
                beams = beam_idx.to(room.keys.device)
                room.keys, room.values = room.keys.index_select(0, beams), room.values.index_select(0, beams)

        def reset(self) -> None:
            settle(self)
            self.reset()

    return DynamicLayer


@torch.inference_mode(False)
@torch.no_grad()
def _with_room(held: Tensor) -> Tensor:
    """The room is zeroed, since a block may return a view of it, which is saved with all of its storage."""
    return torch.nn.functional.pad(held, (0, 0, 0, held.shape[2] // 8 + SPARE_TOKENS)).contiguous()
