"""Stages offloaded experts one by one, as a router picks them, and keeps those that it picks most."""

import collections
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, inference_mode

from quantpass.offloading.ledger import aligned
from quantpass.offloading.sources import Piece

# How many slots are compared to find one to reuse.
_COMPARED = 8
# Counts halve after this many uses for each slot, so that they follow a change of subject.
_HALF_LIFE = 32

Key = tuple[Any, int]  # a stack's record, and an expert's number


class _Pool:
    """The slots for experts of one size."""

    def __init__(self, offsets: Sequence[int]) -> None:
        self.owners: dict[int, Key | None] = dict.fromkeys(offsets)
        self.offsets: dict[Key, int] = {}
        self.turns = collections.deque(offsets)
        self.counts: collections.Counter[Key | None] = collections.Counter()
        self.uses = 0

    def note(self, key: Key) -> None:
        self.counts[key] += 1
        self.uses += 1
        if self.uses % (_HALF_LIFE * len(self.owners)) == 0:
            self.counts = collections.Counter({each: count // 2 for each, count in self.counts.items()})

    def freed(self, held: set[int]) -> int:
        """The least used of a few slots. It is compared again next time, so rare experts mostly replace each other."""
        compared: list[int] = []
        for _ in range(len(self.turns)):
            self.turns.rotate(-1)
            compared += [self.turns[-1]] * (self.turns[-1] not in held)
            if len(compared) == _COMPARED:
                break
        offset = min(compared, key=lambda each: self.counts[self.owners[each]])
        self.turns.remove(offset)
        self.turns.appendleft(offset)
        self.offsets.pop(self.owners[offset], None)  # type: ignore[arg-type]
        self.owners[offset] = None
        return offset


class ExpertCache:
    def __init__(self, counts: Mapping[int, int], capacity: int, transport: Callable[[int], Any]) -> None:
        """`counts` gives the number of experts of each aligned size. Each size gets the same share of its own."""
        spare, rest = capacity - sum(counts), sum(size * (count - 1) for size, count in counts.items())
        self._slots = {size: 1 + min(count - 1, (count - 1) * spare // max(rest, 1)) for size, count in counts.items()}
        self.capacity = sum(size * slots for size, slots in self._slots.items())
        self.moved_bytes = 0
        self._new_transport = transport
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork can copy one that is held
        self._process = 0

    def each(self, record: Any, experts: Sequence[int]) -> Iterator[Tensor]:
        """The codes of some distinct experts. Each is valid until the next is asked for."""
        size = record.nbytes // record.experts
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._enter()
            pool = self._pools[aligned(size)]
            for start in range(0, len(experts), len(pool.owners)):
                keys = [(record, expert) for expert in experts[start : start + len(pool.owners)]]
                places, copies = {key: pool.offsets[key] for key in keys if key in pool.offsets}, {}
                for key in keys:
                    pool.note(key)
                    if key not in places:
                        places[key] = pool.freed(set(places.values()))
                        piece = Piece(record.source, record.offset + key[1] * size, places[key], size)
                        copies[key] = self._transport.start([piece])
                        self.moved_bytes += size
                for key in keys:
                    if key in copies:
                        copies[key]()  # If it fails, the slot stays empty.
                        pool.offsets[key], pool.owners[places[key]] = places[key], key
                    codes = self._transport.memory[places[key] : places[key] + size]
                    yield codes.view(record.dtype).view(-1, record.shape[1])

    def _enter(self) -> None:
        if self._process != os.getpid():  # The first use, or the first after a fork.
            with inference_mode(False):
                self._transport, self._process = self._new_transport(self.capacity), os.getpid()
            self._pools, start = dict[int, _Pool](), 0
            for size, slots in self._slots.items():
                self._pools[size], start = _Pool(range(start, start + size * slots, size)), start + size * slots
        self._transport.enter()
