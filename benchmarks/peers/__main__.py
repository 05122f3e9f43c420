"""Times each case under each contender that is installed, at each thread count, in turn."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import hardware
from benchmarks.peers.cases import CASES, ONE_CALL, Case, Job
from benchmarks.peers.contenders import BASELINE, CONTENDERS, OURS
from benchmarks.peers.worker import Worker
from quantpass import explain
from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr


def measure(title: str, options: argparse.Namespace, skipped: list[str]) -> list[dict[str, Any]]:
    case, workers = CASES[title], {}
    (folder := options.folder / title.replace(" ", "-")).mkdir(parents=True, exist_ok=True)
    expected, work = reference(case)
    with contextlib.ExitStack() as stack:
        for name in (name for name in options.contenders if case.kind in CONTENDERS[name].kinds):
            missing = [module for module in CONTENDERS[name].needs if not importlib.util.find_spec(module)]
            missing += ["a processor with bf16"] if CONTENDERS[name].is_bf16 and not hardware.HAS_BF16 else []
            if missing:
                skipped.append(f"{name} needs {', '.join(missing)}")
                continue
            checkouts = {name: None} | ({f"{name}, before": options.before} if options.before and OURS in name else {})
            for (label, checkout), threads in itertools.product(checkouts.items(), options.threads):
                print(f"Preparing {title}: {label}, {threads} thread(s)", file=sys.stderr)
                try:
                    workers[label, threads] = Worker(name, case, folder, threads, checkout)
                except ChildProcessError as error:
                    if name.startswith((BASELINE, OURS)):
                        raise
                    skipped.append(f"{name} on {title}: {error}")
                    break
                stack.callback(workers[label, threads].close)
        times = timing.in_turn({key: worker.seconds for key, worker in workers.items()}, options.rounds)
    return [
        {
            "case": title,
            "name": name,
            "threads": threads,
            "times": times[name, threads],
            "seconds": statistics.median(times[name, threads]),
            "speed": timing.speedup(times[BASELINE, threads], times[name, threads]),
            "ours": timing.speedup(times[name, threads], times[OURS, threads]),
            "scaling": timing.speedup(times[name, options.threads[0]], times[name, threads]),
            "peak_bytes": worker.peak_bytes,
            **accuracy(expected, torch.as_tensor(worker.output)),
            **work,
        }
        for (name, threads), worker in workers.items()
    ]


@torch.no_grad()
def reference(case: Case) -> tuple[torch.Tensor, dict[str, int]]:
    """The fp32 output, and the multiply-adds and the bytes of int8 weights that the case takes."""
    job = Job.of(case)
    expected, steps = job.under(lambda model: model)(), case.tokens or 1 if case.kind in ("decode", "generate") else 1
    settings: dict[str, Any] = {} if case.kind in ONE_CALL else {"logits_to_keep": 1, "use_cache": False}
    layers = explain(job.model, job.x[:, :1] if steps > 1 else job.x, **settings).layers
    weights = sum(torch.Size(layer.shape).numel() for layer in layers)
    return expected, {"multiply_adds": steps * sum(layer.multiply_adds for layer in layers), "bytes": steps * weights}


def accuracy(expected: torch.Tensor, actual: torch.Tensor) -> dict[str, float]:
    if not expected.is_floating_point():
        return {"same_tokens": int((actual == expected).cumprod(0).sum())}
    return {"sqnr": sqnr(expected, actual)}


def table(rows: list[dict[str, Any]], limits: dict[int, hardware.Limits]) -> str:
    def line(row: dict[str, Any]) -> list[Any]:
        limit, is_ours = limits[row["threads"]], row["name"].startswith(OURS)
        shares = [row[key] / row["seconds"] / rate for key, rate in zip(("multiply_adds", "bytes"), limit, strict=True)]
        return [
            *(row[key] for key in ("case", "threads", "name")),
            f"{1e3 * row['seconds']:.1f} ms",
            *(f"{row[key]:.2f}x" for key in ("speed", "ours", "scaling")),
            f"{row['sqnr']:.1f} dB" if "sqnr" in row else f"first {row['same_tokens']} equal",
            f"{row['peak_bytes'] / 1e6:.0f} MB",
            f"{shares[0]:.0%}, {shares[1]:.0%}" if is_ours else "",
        ]

    headers = ["case", "threads", "", "time", "over fp32", "ours over it", "scaling", "against fp32", "memory"]
    ordered = sorted(rows, key=lambda row: (list(CASES).index(row["case"]), row["threads"]))
    return tabulate(map(line, ordered), [*headers, "of peak, bandwidth"], "github")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", default=[""], nargs="+", metavar="TEXT", help="a case, or all whose names hold this")
    parser.add_argument("--without", default=[], nargs="+", choices=list(CONTENDERS)[2:], metavar="CONTENDER")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="also time the quantpass in this checkout")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for the peers' files")
    parser.add_argument("--json", action="store_true", help="print every round's time, for benchmarks.page")
    options, skipped = parser.parse_args(argv), list[str]()
    options.contenders = [name for name in CONTENDERS if name not in options.without]
    limits, rows = {threads: hardware.measure(threads) for threads in options.threads}, []
    wanted = [[text] if text in CASES else [title for title in CASES if text in title] for text in options.only]
    for title in dict.fromkeys(itertools.chain(*wanted)):
        rows += measure(title, options, skipped)
    print(json.dumps(rows) if options.json else table(rows, limits))
    print(*(f"{threads} thread(s): {limit}" for threads, limit in limits.items()), sep="\n", file=sys.stderr)
    print(*(f"Skipped: {line}" for line in dict.fromkeys(skipped)), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
