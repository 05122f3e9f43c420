"""Runs each model in a process of its own, on one thread, and prints the table. It fails if any model does."""

import argparse
import concurrent.futures
import multiprocessing
import sys
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from benchmarks.zoo import pretrained
from benchmarks.zoo.worker import MODELS, run


def row(name: str, result: dict[str, Any]) -> list[Any]:
    return [
        name if name in pretrained.MODELS else f"{name}, random",
        f"{result['coverage']:.1%}",
        f"{result['sqnr']:.1f} dB",
        f"{result['speed']:.2f}x",
        "{plain:.0f} s, {ours:.0f} s".format(**result["first_call"]),
        result["recompiles"],
        result["agreement"],
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the models whose names hold this")
    parser.add_argument("--jobs", type=int, default=1, help="models at once; each takes a core")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    if not (names := [name for name in MODELS if any(text.lower() in name.lower() for text in options.only)]):
        parser.error(f"--only matches none of {', '.join(MODELS)}.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "transformers.modeling_utils"])
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        results = dict(zip(names, pool.map(run, names, [options.rounds] * len(names)), strict=True))
    rows = [row(name, result) for name, result in results.items() if isinstance(result, dict)]
    headers = ["model", "int8", "SQNR", "speed", "first call, plain and ours", "recompiles", "same as fp32"]
    print(tabulate(rows, headers, "github"))
    failures = [f"{name} failed: {result}" for name, result in results.items() if isinstance(result, str)]
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
