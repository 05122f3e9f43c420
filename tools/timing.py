"""Times rivals in turn, so that a slow moment of the machine falls on all of them."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tqdm import tqdm


def start_compiler(device: torch.device | None = None) -> None:
    """Pays for the imports and the precompiled header, which would otherwise count against the first rival."""
    torch.compile(lambda x: x + 1)(torch.zeros(64, device=device))


def seconds(run: Callable[[], Any]) -> float:
    """The wall time of one call, with a GPU's queue drained before and after."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def kernel_timer(run: Callable[[], Any], device: torch.device) -> Callable[[], float]:
    """Gives the milliseconds of a call. On a GPU, a CUDA graph leaves Python out, and L2 is emptied before each."""
    run()
    if device.type != "cuda":
        return lambda: 1e3 * seconds(run)
    from triton.testing import do_bench

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def timer(keeps_inputs_alive: Any = run) -> float:
        return do_bench(graph.replay, warmup=5, rep=25, return_mode="median")

    return timer


def interleaved(
    runs: Mapping[Any, Callable[[], Any]], rounds: int, before_each: Callable[[], Any] = lambda: None
) -> dict[Any, list[float]]:
    """Each rival's wall time in each round, after a first call that does not count."""

    def timed(run: Callable[[], Any]) -> float:
        before_each()
        return seconds(run)

    for run in runs.values():
        run()
    return in_turn({name: functools.partial(timed, run) for name, run in runs.items()}, rounds)


def in_turn(timers: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, list[float]]:
    """What each timer gives in each round. The order alternates, so no rival always follows another."""
    times: dict[Any, list[float]] = {name: [] for name in timers}
    for index in tqdm(range(rounds), "timing", leave=False, disable=None, delay=1):
        for name in list(timers)[:: -1 if index % 2 else 1]:
            times[name].append(timers[name]())
    return times


def speedup(baseline: list[float], contender: list[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(slow / fast for slow, fast in zip(baseline, contender, strict=True))
