"""`quantpass bench`: speed and error beside plain torch.compile."""

import functools
import glob
import shlex
import statistics
import sys
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from quantpass import Backend, Recipe
from quantpass.core.batches import first_output
from quantpass.core.sizes import megabytes
from quantpass.offloading.tensor import offload_record
from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr
from quantpass.tools.layer_measurements import measure_layers
from quantpass.tools.workload import Workload

BASELINE, OURS, OFFLOADED = "torch.compile", "quantpass", "quantpass, offloaded"
# A layer is named when it takes this much of the float time. A smaller loss could be noise.
_SLOWER = 1.05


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
        before = counters["inductor"] + counters["aot_autograd"]
        first_call = timing.seconds(runs[name])
        cache = counters["inductor"] + counters["aot_autograd"] - before
        hits = cache["fxgraph_cache_hit"] + cache["autograd_cache_hit"]
        cached = hits > 0 and not cache["fxgraph_cache_miss"] + cache["fxgraph_cache_bypass"]
        rows[name] = {"first_call_s": first_call, "cache_hit": cached, "sqnr_db": sqnr(expected, runs[name]())}

    times = timing.interleaved(runs, rounds)
    for name, row in rows.items():
        row |= {"ms": 1e3 * statistics.median(times[name]), "speedup": timing.speedup(times[BASELINE], times[name])}
    result: dict[str, Any] = {"rounds": rounds, "results": rows}
    if offloaded is not None:
        stagers = {record.stager for record in map(offload_record, offloaded.parameters()) if record}
        moved = sum(stager.moved_bytes for stager in stagers)
        runs[OFFLOADED]()
        result["offload"] = {
            "moved_bytes": sum(stager.moved_bytes for stager in stagers) - moved,
            "time_over_resident": timing.speedup(times[OFFLOADED], times[OURS]),
        }
    return result


def slower_layers(workload: Workload, recipe: Recipe) -> dict[str, float]:
    """The layers that lose to float when each is timed alone, with their time over the float layer's."""
    print("Timing each layer", file=sys.stderr)
    measured = measure_layers(workload.model, workload.float_model(), workload.batches[0], recipe)
    ratios = {name: layer.milliseconds[1] / layer.milliseconds[0] for name, layer in measured.items()}
    return {name: ratio for name, ratio in ratios.items() if ratio >= _SLOWER}


def _format_slower(ratios: dict[str, float]) -> str:
    if not ratios:
        return "Timed alone, no layer is slower than float."
    table = tabulate([(name, f"{ratio:.2f}x the time") for name, ratio in ratios.items()], tablefmt="plain")
    patterns = list(map(glob.escape, ratios))
    options = " ".join(f"--skip {shlex.quote(pattern)}" for pattern in patterns)
    return (
        f"Timed alone, these layers are slower than float:\n{table}\n"
        f"To leave them in float, use Recipe(skip={patterns}), or {options}"
    )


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
    table += f"\n\n{_format_slower(result['slower_than_float'])}" if "slower_than_float" in result else ""
    if "offload" not in result:
        return table
    moved, ratio = megabytes(result["offload"]["moved_bytes"]), result["offload"]["time_over_resident"]
    return f"{table}\n\nOffloaded, a step moves {moved} and takes {ratio:.2f}x the resident time."
