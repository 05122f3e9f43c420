"""Runs the GPU tests, then the benchmark, within a time limit. Run it from a checkout."""

import argparse
import importlib.util
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu_check import benchmark, host_offload, rivals
from benchmarks.gpu_check.cases import Case, cases
from quantpass.core import processor

# The shares of the time limit by which the tests, the compiling and the timing must have ended.
# What is left goes to first compilations.
_TESTS_END, _COMPILING_END, _TIMING_END = 0.35, 0.55, 0.8
_TESTS = [
    "tests/lowering",
    "tests/offloading",
    "tests/passes",
    "tests/compiler",
    "tests/exporting",
    "tests/integrations/test_other_offloading.py",
]
_OFFLOAD = "host offload"
_WORKERS = max(min(processor.usable_cores() // 2, 8), 1)


def run_tests(seconds: float, skipped: list[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-ra", "-m", "gpu", *_TESTS]
    command += ["-n", str(_WORKERS)] if importlib.util.find_spec("xdist") else []
    try:
        return subprocess.run(command, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        skipped.append(f"the GPU tests did not finish in {seconds:.0f} s")
        return False


def run_benchmark(
    chosen: Sequence[Case], shrink: int, compiling_end: float, timing_end: float, skipped: list[str]
) -> list[benchmark.Row]:
    if _WORKERS > 1:
        with multiprocessing.get_context("spawn").Pool(_WORKERS) as pool:  # Leaving the block ends the workers.
            work = pool.map_async(benchmark.fill_cache, chosen, chunksize=1)
            work.wait(max(compiling_end - time.monotonic(), 0))
    size = 4096 // shrink
    rows = [benchmark.measure(f"GEMM alone, {size}³", rivals.gemm_rivals(size))]
    if torch.cuda.get_device_capability() >= (8, 9):
        rows.append(benchmark.measure(f"FP8 GEMM with bias and GELU, {size}³", rivals.fp8_rivals(size)))
    for case in chosen:
        if time.monotonic() > timing_end:
            skipped.append(f"{case.name}: out of time")
            continue
        print(f"Timing {case.name}", file=sys.stderr)
        rows.append(benchmark.measure(case.name, benchmark.prepare(case, skipped)))
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.md"), help="where the table goes")
    parser.add_argument("--seconds", type=float, default=450, help="the time limit (default: 450)")
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the cases whose names hold this")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the widths by N, and the rows by N²")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU. Without one, make test rehearses this on a stand-in.")

    start, skipped = time.monotonic(), list[str]()
    passed = True
    if options.no_tests:
        skipped.append("the GPU tests, as asked")
    else:
        passed = run_tests(_TESTS_END * options.seconds, skipped)
    offloading = []
    if options.only in _OFFLOAD and options.seconds > time.monotonic() - start:
        offloading.append(host_offload.table(options.shrink, skipped))
    elif options.only in _OFFLOAD:
        skipped.append(f"{_OFFLOAD}: no time was left")
    chosen = [case for case in cases(options.shrink) if options.only in case.name]
    ends = (start + share * options.seconds for share in (_COMPILING_END, _TIMING_END))
    rows = run_benchmark(chosen, options.shrink, next(ends), next(ends), skipped)
    blocks = [case for case in chosen if case.name.endswith("block, M = 4096")]
    choosing = [benchmark.choosing_table(blocks, start + options.seconds, skipped)] if blocks else []

    heading = f"{torch.cuda.get_device_name()}, torch {torch.__version__}."
    parts = [heading, benchmark.table(rows), *choosing, *offloading]
    parts += ["Skipped:\n" + "\n".join(f"- {line}" for line in dict.fromkeys(skipped))] if skipped else []
    parts += [] if passed else ["The GPU tests did not pass."]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print("\n\n".join(parts))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
