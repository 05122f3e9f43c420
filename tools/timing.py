"""Times rivals in turn, so that a slow moment of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tqdm import tqdm


def seconds(run: Callable[[], Any]) -> float:
    """The wall time of one call, with a GPU's queue drained before and after."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def interleaved(
    runs: Mapping[str, Callable[[], Any]], rounds: int, before_each: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """Each rival's time in each round. The order alternates, so no rival always follows another."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run()
    for index in tqdm(range(rounds), "timing", leave=False, disable=None, delay=1):
        for name in list(runs)[:: -1 if index % 2 else 1]:
            before_each()
            times[name].append(seconds(runs[name]))
    return times


def speedup(baseline: list[float], contender: list[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(slow / fast for slow, fast in zip(baseline, contender, strict=True))
