"""Times each case under each rival, and writes the table."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from torch._dynamo.utils import compilation_time_metrics
from torch._inductor.utils import fresh_cache

from benchmarks.gpu_check.cases import Case, instantiate
from benchmarks.gpu_check.rivals import BASELINE, RIVALS
from quantpass import explain
from quantpass.lowering.triton.choosing import chooser, records, trials
from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr

_ROUNDS = 3


@dataclasses.dataclass
class Row:
    name: str
    milliseconds: dict[str, list[float]]  # by rival, for each round
    sqnr: dict[str, float]


def prepare(case: Case, skipped: list[str]) -> dict[str, Callable[[], Tensor]]:
    """Compiles every rival. A peer that cannot run goes into `skipped`; a failure of ours is raised."""
    torch._dynamo.reset()
    model, x = instantiate(case, "cuda")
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


def fill_cache(case: Case) -> None:
    """Run in worker processes, so that the timing process finds every kernel in Inductor's cache.

    The workers share the card, so they time nothing and record no choice.
    """
    untimed = mock.patch.object(trials.Runner, "milliseconds", return_value=1.0)
    with torch._inductor.config.patch(compile_threads=1), untimed, mock.patch.object(records, "write"):
        prepare(case, [])


def measure(name: str, runs: Mapping[str, Callable[[], Tensor]]) -> Row:
    expected = runs[BASELINE]()
    accuracy = {rival: sqnr(expected, run()) for rival, run in runs.items()}
    timers = {rival: timing.kernel_timer(run, expected.device) for rival, run in runs.items()}
    return Row(name, timing.in_turn(timers, _ROUNDS), accuracy)


def choosing_table(chosen: Sequence[Case], end: float, skipped: list[str]) -> str:
    """What checking and timing its kernels adds to each case's first compilation, with every cache empty."""
    lines = []
    for case in chosen:
        if time.monotonic() > end:
            skipped.append(f"the first compilation of {case.name}: out of time")
            continue
        torch._dynamo.reset()
        model, x = instantiate(case, "cuda")
        with fresh_cache(), torch.no_grad():
            before = sum(compilation_time_metrics.get(chooser.TIMER, ()))
            whole = timing.seconds(functools.partial(RIVALS["quantpass"](model), x))
            choosing = sum(compilation_time_metrics[chooser.TIMER]) - before
            kernels = ", ".join(dict.fromkeys(str(layer.kernel) for layer in explain(model, x).layers))
        lines.append([case.name, f"{whole:.0f} s", f"{choosing:.0f} s", kernels])
    return tabulate(lines, ["case", "first call", "of which checks and tuning", "GEMM kernels"], tablefmt="github")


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
