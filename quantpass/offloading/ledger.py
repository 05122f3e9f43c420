"""Which weight lies where in the staging memory, and when each copy starts. It moves no bytes itself."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

ALIGNMENT = 256
# Below this size, starting a copy costs about as much as doing it, so small weights are copied in groups.
SMALL = 1 << 20


class Sized(Protocol):
    @property
    def size(self) -> int:
        """The weight's size in bytes, rounded up to a multiple of ALIGNMENT."""


class Use(NamedTuple):
    """One launch: the weights that it needs at once, and the multiply-adds that it does with them."""

    weights: tuple[Any, ...]
    work: int


class Layout(NamedTuple):
    """The uses of one step, in order, and the weights that stay from step to step."""

    uses: tuple[Use, ...] = ()
    resident: tuple[Any, ...] = ()


@dataclasses.dataclass
class Slot:
    offset: int
    end: int
    due: int  # the last use that is known to need it, on the ledger's clock
    copy: Any = None  # what `start` returned


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def total(weights: Iterable[Sized]) -> int:
    return sum(weight.size for weight in weights)


class Ledger:
    """Resident weights have fixed places at the top. The others go round a ring below them.

    `start` gets (weight, offset) pairs, and begins to copy them. Copies must land in the order in
    which they were started, and after the kernels that were launched before.
    """

    def __init__(self, capacity: int, start: Callable[[list[tuple[Any, int]]], Any]) -> None:
        self.capacity, self.start = capacity, start
        self.slots: dict[Any, Slot] = {}
        self.held: tuple[Any, ...] = ()
        self.looks_ahead = True
        self.now = self.ahead = 0  # the use in progress or due next, and the first that has no copy yet
        self.follow(Layout())

    def follow(self, layout: Layout) -> None:
        """Switches to a new layout, starting at its first use."""
        self.uses, self.ring = layout.uses, self.capacity
        self.homes: dict[Any, int] = {}
        if layout.uses and all(weight in self.slots for use in layout.uses for weight in use.weights):
            # Everything fits and is there already, so it stays where it is.
            self.homes, self.ring = {weight: self.slots[weight].offset for weight in layout.resident}, 0
        else:
            self.slots.clear()
            for weight in reversed(layout.resident):
                self.ring = self.homes[weight] = self.ring - weight.size
        self.cursor = self.freed = 0
        self._jump(0)

    def forget(self, keep: Collection[Any] = ()) -> None:
        """Treats the staging memory as empty, except for resident weights in `keep` that are in their fixed places."""
        self.slots = {w: slot for w, slot in self.slots.items() if w in keep and self.homes.get(w) == slot.offset}
        self.ahead, self.cursor = self.now, 0

    def fits_ring(self, weights: Iterable[Any]) -> bool:
        return total(weight for weight in weights if weight not in self.homes) <= self.ring

    def claim(self, weights: tuple[Any, ...]) -> list[Slot]:
        """The slots of weights that are needed now. Nothing overwrites them until `release`."""
        count = len(self.uses)
        steps = (step for step in range(count) if self.uses[(self.now + step) % count].weights == weights)
        skipped = next(steps, None)
        if skipped:
            self._jump(self.now + skipped)
        elif skipped is None:  # It is not in the layout, so it takes the turn before the one that is due.
            self.now -= 1
            self.ahead = self.now
        self._begin(self._place(weights, self.now, urgent=True) or [])
        self.held, self.ahead = weights, max(self.ahead, self.now + 1)
        return [self.slots[weight] for weight in weights]

    def hint(self, weights: tuple[Any, ...]) -> None:
        """Says that these weights are needed next. Their copy starts now if there is room."""
        self._begin(self._place(weights, self.now + 1) or [])
        self._look_ahead()

    def release(self) -> None:
        self.freed += total(weight for weight in self.held if weight not in self.homes)
        self.held, self.now = (), self.now + 1
        self._look_ahead()

    def abandon(self) -> None:
        """Ends a use that will not be released."""
        self.held = ()

    def _jump(self, now: int) -> None:
        self.now = self.ahead = now
        for slot in self.slots.values():
            slot.due = now - 2

    def _look_ahead(self) -> None:
        """Starts the copies for the coming uses while there is room, even for uses in the next step."""
        waits_for_company = self.ahead > self.now + 1 and self.freed < min(SMALL, self.ring // 4)
        if waits_for_company or not self.looks_ahead:
            return
        copies: list[tuple[Any, int]] = []
        while self.ahead < self.now + len(self.uses):
            if (placed := self._place(self.uses[self.ahead % len(self.uses)].weights, self.ahead)) is None:
                break
            copies += placed
            self.ahead += 1
        self._begin(copies)

    def _place(self, weights: tuple[Any, ...], due: int, urgent: bool = False) -> list[tuple[Any, int]] | None:
        """Gives slots to a use, and returns the copies to make. Only an urgent use may evict a needed weight."""
        spans = {}
        if not all(weight in self.slots for weight in weights):
            if self.fits_ring(weights):
                streamed = [weight for weight in weights if weight not in self.homes]
                spans = {w: home for w in weights if (home := self.homes.get(w)) is not None}
                spans |= _in_a_row(streamed, self.cursor if self.cursor + total(streamed) <= self.ring else 0)
            elif urgent:
                spans = _in_a_row(streamed := list(weights), 0)
            else:
                return None
            spans = {w: at for w, at in spans.items() if w not in self.slots or self.slots[w].offset != at}
            losers = {
                other
                for weight, offset in spans.items()
                for other, slot in self.slots.items()
                if other is weight or (slot.offset < offset + weight.size and offset < slot.end)
            }
            if not urgent and any(self.slots[other].due >= self.now for other in losers):
                return None
            for other in losers:
                if self.slots.pop(other).due > self.now:
                    self.ahead = self.now
            self.slots |= {weight: Slot(offset, offset + weight.size, due) for weight, offset in spans.items()}
            if streamed:
                self.cursor = self.slots[streamed[-1]].end
        for weight in weights:
            self.slots[weight].due = max(self.slots[weight].due, due)
        return list(spans.items())

    def _begin(self, copies: Sequence[tuple[Any, int]]) -> None:
        batch: list[tuple[Any, int]] = []
        for index, copy in enumerate(copies):
            batch.append(copy)
            if index == len(copies) - 1 or total(weight for weight, _ in batch) >= SMALL:
                started = self.start(batch)
                for weight, _ in batch:
                    self.slots[weight].copy = started
                batch, self.freed = [], 0


def _in_a_row(weights: Sequence[Any], offset: int) -> dict[Any, int]:
    offsets = {}
    for weight in weights:
        offsets[weight], offset = offset, offset + weight.size
    return offsets
