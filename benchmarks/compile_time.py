"""The first call's time with empty caches, beside plain torch.compile's, and how it grows with the layers."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

from benchmarks.peers.cases import CASES, Job
from quantpass import int8_backend
from quantpass.tools import timing

_DEEP = "SmolLM2 prefill 512"
_CASES = [("BERT 4 x 128", None), ("MiniLM 32 x 64", None), ("ViT batch 8", None), (_DEEP, 3), (_DEEP, 30)]


@torch.no_grad()
def first_call(title: str, layers: int | None, ours: bool, cache: str) -> tuple[float, float]:
    """Its seconds less those of a later call, and the seconds of our passes."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    from quantpass.compiler import pipeline

    job, spent, run_passes = Job.of(CASES[title]), [0.0], pipeline.run_passes
    if layers:
        job.model.config.num_hidden_layers = layers
        del job.model.model.layers[layers:]

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        run_passes(*args)
        spent[0] += time.perf_counter() - start

    timing.start_compiler()
    run = job.under(functools.partial(torch.compile, backend=int8_backend if ours else "inductor"))
    with mock.patch.object(pipeline, "run_passes", timed):
        return timing.seconds(run) - timing.seconds(run), spent[0]


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser("python -m benchmarks.compile_time", description=__doc__).parse_args(argv)
    rows = []
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, layers in _CASES:
            name = f"{title}, {layers} layers" if layers else title
            print(f"Compiling {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
                (plain, _), (ours, passes) = pool.map(
                    first_call, [title] * 2, [layers] * 2, [False, True], [first, second]
                )
            rows.append([name, f"{plain:.1f} s", f"{ours:.1f} s", f"{ours / plain:.2f}x", f"{passes / ours:.1%}"])
    print(tabulate(rows, ["case", "torch.compile", "quantpass", "ratio", "our passes"], "github"))


if __name__ == "__main__":
    main()
