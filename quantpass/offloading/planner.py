"""Divides the staging memory between resident weights and the ring, by simulating a step for each split."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantpass.offloading.ledger import Layout, Ledger, Use, total

_GOLDEN = (math.sqrt(5) - 1) / 2


class Rates(NamedTuple):
    """What the hardware does in one second."""

    multiply_adds: float
    device_bytes: float  # that a kernel reads
    copied_bytes: float

    def seconds(self, use: Use) -> float:
        return max(use.work / self.multiply_adds, total(use.weights) / self.device_bytes)


class Forecast(NamedTuple):
    """What one step costs, once the same step repeats."""

    layout: Layout
    moved_bytes: int
    compute_seconds: float
    stall_seconds: float


def plan(uses: Sequence[Use], capacity: int, rates: Rates) -> Forecast:
    """A larger ring starts copies earlier, and a smaller one leaves fewer bytes to copy."""
    uses = tuple(uses)
    weights = _by_priority(uses, rates)
    if total(weights) <= capacity:
        return simulate(Layout(uses, _in_order(uses, set(weights))), capacity, rates)
    sizes = sorted({total(use.weights) for use in uses})
    largest = sizes[-3:]
    rings = {capacity, *(size * factor for size in largest for factor in (1, 2, 3)), *(8 * size for size in largest)}
    choices = {_residents(uses, weights, capacity, min(ring, capacity)) for ring in rings}
    forecasts = [simulate(Layout(uses, chosen), capacity, rates) for chosen in choices if chosen is not None]
    # Stalls within a hundredth of the step count as equal, and then fewer bytes win.
    enough = min(forecast.stall_seconds for forecast in forecasts) + 0.01 * forecasts[0].compute_seconds
    good = [forecast for forecast in forecasts if forecast.stall_seconds <= enough]
    return min(good, key=lambda forecast: (forecast.moved_bytes, forecast.stall_seconds))


def simulate(layout: Layout, capacity: int, rates: Rates) -> Forecast:
    """Runs the real ledger against a clock. The first of the two steps only fills the memory."""
    now = link_free = 0.0
    moved = 0

    def start(copies: list[tuple[Any, int]]) -> float:
        nonlocal link_free, moved
        size = total(weight for weight, _ in copies)
        link_free, moved = max(link_free, now) + size / rates.copied_bytes, moved + size
        return link_free

    ledger = Ledger(capacity, start)
    ledger.follow(layout)
    for _ in range(2):
        moved, stall = 0, 0.0
        for use in layout.uses:
            ready = max(now, *(slot.copy for slot in ledger.claim(use.weights)))
            stall, now = stall + ready - now, ready + rates.seconds(use)
            ledger.release()
    return Forecast(layout, moved, sum(map(rates.seconds, layout.uses)), stall)


def _by_priority(uses: Sequence[Use], rates: Rates) -> list[Any]:
    """First the weights with the least compute for each byte, since a step cannot hide their copies.

    Equals come in golden-ratio order, so that any number of them are spread evenly over the step.
    """
    cover: dict[Any, float] = collections.defaultdict(lambda: math.inf)
    keys = {}
    for index, use in enumerate(uses):
        for weight in use.weights:
            cover[weight] = min(cover[weight], rates.seconds(use) / total(use.weights) * rates.copied_bytes)
            # A weight with several uses would be copied for each.
            keys[weight] = (weight not in keys, round(math.log2(cover[weight])), index * _GOLDEN % 1)
    return sorted(keys, key=keys.__getitem__)


def _residents(uses: Sequence[Use], weights: Sequence[Any], capacity: int, ring: int) -> tuple[Any, ...] | None:
    """The weights that stay resident beside a ring of this size. None if those too large for the ring do not fit."""
    chosen = {weight for use in uses if total(use.weights) > ring for weight in use.weights}
    free = capacity - ring - total(chosen)
    if free < 0:
        return None
    for weight in weights:
        if weight not in chosen and weight.size <= free:
            chosen.add(weight)
            free -= weight.size
    return _in_order(uses, chosen)


def _in_order(uses: Sequence[Use], chosen: set[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(weight for use in uses for weight in use.weights if weight in chosen))
