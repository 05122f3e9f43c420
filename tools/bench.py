"""`quantpass bench`: speed and error beside plain torch.compile."""

import functools
import statistics
import sys
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from quantpass import Backend, Recipe, names
from quantpass.batches import first_output
from quantpass.sizes import megabytes
from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr
from quantpass.tools.workload import Workload

BASELINE, OURS, OFFLOADED = "torch.compile", "quantpass", "quantpass, offloaded"


@torch.no_grad()
def bench(
    workload: Workload, reference: nn.Module, recipe: Recipe, rounds: int, offloaded: nn.Module | None
) -> dict[str, Any]:
    from torch._dynamo.utils import counters

    from quantpass.lowering import DEVICES

    batch = workload.batches[0]
    expected = first_output(reference, batch)
    DEVICES[expected.device.type].check(expected.device)
    print("Starting the compiler", file=sys.stderr)
    timing.start_compiler(expected.device)

    compiled = {BASELINE: torch.compile(reference), OURS: torch.compile(workload.model, backend=Backend(recipe))}
    compiled |= {} if offloaded is None else {OFFLOADED: torch.compile(offloaded, backend=Backend(recipe))}
    runs, rows = {}, {}
    for name, model in compiled.items():
        print(f"Compiling with {name}", file=sys.stderr)
        runs[name] = functools.partial(first_output, model, batch)
        before = counters["inductor"].copy()
        first_call = timing.seconds(runs[name])
        cache = counters["inductor"] - before
        cached = cache["fxgraph_cache_hit"] > 0 and not cache["fxgraph_cache_miss"] + cache["fxgraph_cache_bypass"]
        rows[name] = {"first_call_s": first_call, "cache_hit": cached, "sqnr_db": sqnr(expected, runs[name]())}

    times = timing.interleaved(runs, rounds)
    for name, row in rows.items():
        row |= {"ms": 1e3 * statistics.median(times[name]), "speedup": timing.speedup(times[BASELINE], times[name])}
    result: dict[str, Any] = {"rounds": rounds, "results": rows}
    if offloaded is not None:
        stagers = {record.stager for record in map(names.offload_record, offloaded.parameters()) if record}
        moved = sum(stager.moved_bytes for stager in stagers)
        runs[OFFLOADED]()
        result["offload"] = {
            "moved_bytes": sum(stager.moved_bytes for stager in stagers) - moved,
            "time_over_resident": timing.speedup(times[OFFLOADED], times[OURS]),
        }
    return result


def format_bench(result: dict[str, Any]) -> str:
    rows = [
        (
            name,
            f"{row['ms']:.2f} ms",
            f"{row['speedup']:.2f}x",
            f"{row['sqnr_db']:.1f} dB",
            f"{row['first_call_s']:.1f} s" + " (cached)" * row["cache_hit"],
        )
        for name, row in result["results"].items()
    ]
    table = tabulate(rows, ("", "time", "speed", "SQNR", "first call"), colalign=("left", *["right"] * 4))
    if "offload" not in result:
        return table
    moved, ratio = megabytes(result["offload"]["moved_bytes"]), result["offload"]["time_over_resident"]
    return f"{table}\n\nOffloaded, a step moves {moved} and takes {ratio:.2f}x the resident time."
