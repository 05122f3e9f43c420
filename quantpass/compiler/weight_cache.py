"""Keeps what has been made from each float weight, until the weight changes or nothing can use it any more."""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.core import compat
from quantpass.errors import ModelError
from quantpass.runtime.write_detection import CachedCall, Stamp, alias_of, checksum_of, watch

_KEYS = "_quantpass_entries"  # the attribute in which a storage lists its weights' entries


class Owner:
    """What is made for it is kept while it lives. Owners that ask for equal keys share the result."""


class Calls(dict[tuple[int, ...], CachedCall]):
    """A program's last results, by its weights' ids. All are cleared whenever an entry is dropped."""

    def __init__(self) -> None:
        _calls[id(self)] = self


@dataclasses.dataclass(eq=False)
class _Made:
    key: Hashable
    value: Any


@dataclasses.dataclass
class Entry:
    """What has been made from one float weight, and how to tell that the weight has changed since."""

    stamp: Stamp | None
    alias: Tensor
    checksum: Tensor
    # Its callback drops the entry. A weak reference to the tensor would stop torch.utils.swap_tensors.
    storage: "weakref.ref[Any]"
    results: "weakref.WeakValueDictionary[Hashable, _Made]"
    owned: "weakref.WeakKeyDictionary[Owner, dict[Hashable, _Made]]"

    def is_current(self, weight: Tensor) -> bool:
        return self.stamp is not None and self.stamp.holds(weight)

    def is_for(self, weight: Tensor) -> bool:
        """Whether it was made for the same memory, seen in the same way."""
        views = [(each.storage_offset(), each.shape, each.stride(), each.dtype) for each in (self.alias, weight)]
        return self.storage() is weight.untyped_storage() and views[0] == views[1]

    def kept_for(self, owner: Owner, slot: Hashable) -> _Made | None:
        return self.owned.get(owner, {}).get(slot)


_entries: dict[int, Entry] = {}
_calls: "weakref.WeakValueDictionary[int, Calls]" = weakref.WeakValueDictionary()
_drops = [0]
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def drops() -> int:
    """How often an entry has been dropped, or put in doubt."""
    return _drops[0]


def invalidate(model: nn.Module) -> None:
    """Makes the next compiled call quantize the model's weights again, and read the buffers that were folded in.

    Every write through torch is seen without it. Call this after a write that goes round torch:
    through a NumPy array or a raw pointer that was taken before the last compiled call.

    Example:
        array[0] = 0  # where array = model.linear.weight.detach().numpy()
        invalidate(model)
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"invalidate() got a {type(model).__name__}. Pass the nn.Module that owns the weights.")
    with _lock:
        for parameter in model.parameters():
            _entries.pop(id(parameter), None)
        for entry in list(_entries.values()):  # A graph may read tensors from anywhere. Their checksums will tell.
            entry.stamp = None
        _forget(None)


def current(weight: Tensor) -> Entry:
    """The weight's entry, which is a new one if its values have changed."""
    entry = _entries.get(id(weight))
    if entry is not None and entry.is_current(weight):
        return entry
    with _lock, torch.inference_mode(False), torch.no_grad():
        entry = _entries.get(id(weight))
        if entry is None or not entry.is_current(weight):
            watch(weight)  # First, so that a write from here on shows at the next call.
            stamp, checksum = Stamp.of(weight), checksum_of(alias := alias_of(weight))
            if entry is None or not entry.is_for(weight) or not torch.equal(entry.checksum, checksum):
                entry = _new_entry(weight, alias, checksum)
            entry.alias, entry.stamp = alias, stamp
        return entry


def made_from(entry: Entry, owner: Owner, slot: Hashable, key: Hashable, make: Callable[[Tensor], Any]) -> Any:
    """`make(values)`, which must not refer to the weight. It takes the place of the owner's last result in `slot`."""
    if (made := entry.kept_for(owner, slot)) is None or made.key != key:
        with _lock, torch.inference_mode(False), torch.no_grad():
            if (made := entry.results.get(key)) is None:
                made = entry.results[key] = _Made(key, make(entry.alias))
            entry.owned.setdefault(owner, {})[slot] = made
    return made.value


def _new_entry(weight: Tensor, alias: Tensor, checksum: Tensor) -> Entry:
    """Tensors on the same memory share their results, since nothing tells us when one of them dies.

    `load_state_dict(assign=True)` makes another each time.
    """
    if (key := id(weight)) in _entries:
        _forget(key)
    storage = weight.untyped_storage()
    listed = {other: entry for other in getattr(storage, _KEYS, ()) if (entry := _entries.get(other))}
    twins = {other: entry for other, entry in listed.items() if entry.is_for(weight)}
    alike = [other for other, entry in twins.items() if torch.equal(entry.checksum, checksum)]
    entry = Entry(
        None,
        alias,
        checksum,
        weakref.ref(storage, functools.partial(_forget, key)),
        twins[alike[0]].results if alike else weakref.WeakValueDictionary(),
        weakref.WeakKeyDictionary(),
    )
    for other in twins.keys() - alike[-compat.storage_uses(weight) :]:
        _forget(other)
    setattr(storage, _KEYS, [*listed, key])
    _entries[key] = entry
    return entry


def _forget(key: int | None, storage: Any = None, state: Any = (_entries, _calls, _drops)) -> None:
    """Drops a weight's codes. `state` is a default argument, since globals may be gone at shutdown."""
    entries, every_programs_calls, count = state
    entries.pop(key, None)
    count[0] += 1
    for calls in list(every_programs_calls.values()):
        calls.clear()
