"""Times each case under each rival, and writes the table."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr
from quantpass.tools.gpu_check.cases import Case, instantiate
from quantpass.tools.gpu_check.rivals import BASELINE, RIVALS

_ROUNDS = 3


@dataclasses.dataclass
class Row:
    name: str
    milliseconds: dict[str, list[float]]  # by rival, for each round
    sqnr: dict[str, float]


def prepare(case: Case, device: str, skipped: list[str]) -> dict[str, Callable[[], Tensor]]:
    """Compiles every rival. A peer that cannot run goes into `skipped`; a failure of ours is raised."""
    torch._dynamo.reset()
    model, x = instantiate(case, device)
    runs: dict[str, Callable[[], Tensor]] = {}
    for name, make in RIVALS.items():
        try:
            run = torch.no_grad()(functools.partial(make(model), x))
            run()
        except Exception as error:
            if name.startswith(("quantpass", BASELINE)):
                raise
            where = "" if isinstance(error, ImportError) else f" on {case.name}"
            skipped.append(f"{name}{where}: {type(error).__name__}: {str(error).strip().splitlines()[0]}")
        else:
            runs[name] = run
    return runs


def fill_cache(case: Case, device: str) -> None:
    """Run in worker processes, so that the timing process finds every kernel in Inductor's cache."""
    with torch._inductor.config.patch(compile_threads=1):
        prepare(case, device, [])


def measure(name: str, runs: Mapping[str, Callable[[], Tensor]]) -> Row:
    expected = runs[BASELINE]()
    accuracy = {rival: sqnr(expected, run()) for rival, run in runs.items()}
    timers = {rival: _gpu_timer(run) if expected.is_cuda else _cpu_timer(run) for rival, run in runs.items()}
    return Row(name, timing.in_turn(timers, _ROUNDS), accuracy)


def _cpu_timer(run: Callable[[], Any]) -> Callable[[], float]:
    return lambda: 1e3 * timing.seconds(run)


def _gpu_timer(run: Callable[[], Any]) -> Callable[[], float]:
    """A CUDA graph takes Python out of the time, and do_bench empties L2 before each replay."""
    from triton.testing import do_bench

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return lambda: do_bench(graph.replay, warmup=5, rep=25, return_mode="median")


def table(rows: Sequence[Row]) -> str:
    """Markdown: the baseline's time, then each rival's speed over it and its SQNR against it."""
    rivals = [rival for rival in dict.fromkeys(rival for row in rows for rival in row.sqnr) if rival != BASELINE]

    def cell(row: Row, rival: str) -> str:
        if rival not in row.sqnr:
            return ""
        return f"{timing.speedup(row.milliseconds[BASELINE], row.milliseconds[rival]):.2f}x, {row.sqnr[rival]:.0f} dB"

    lines = [
        [row.name, f"{statistics.median(row.milliseconds[BASELINE]):.3f} ms", *(cell(row, rival) for rival in rivals)]
        for row in rows
    ]
    return tabulate(lines, ["case", BASELINE, *rivals], tablefmt="github")
