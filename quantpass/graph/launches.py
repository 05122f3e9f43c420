"""Cuts a chain of steps into launches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import fx

from quantpass.graph.siblings import staged_bytes
from quantpass.offloading.ledger import SMALL

Step = TypeVar("Step")


def in_launches(
    steps: Sequence[Step], weights: Callable[[Step], Sequence[fx.Node]], capacity: float
) -> Iterator[list[Step]]:
    """So that an offload budget holds the weights of two launches. The results are the same.

    A small weight has a launch of its own, as `explain` expects. Large ones share the fixed cost of mapping them.
    """
    launch, total = list[Step](), 0
    for step in steps:
        size = sum(map(staged_bytes, weights(step)))
        if size and total and (min(size, total) < SMALL or 2 * (total + size) > capacity):
            yield launch
            launch, total = [], 0
        launch.append(step)
        total += size
    yield launch
