"""Times a Flux-architecture model from disk on the CPU, beside diffusers' and accelerate's disk offload."""

import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import FluxTransformer2DModel
from tabulate import tabulate
from torch import nn

import quantpass.integrations.diffusers  # noqa: F401 (for diffusers' disk offload)
from benchmarks import hardware
from benchmarks.memory import added_peak
from quantpass import int8_backend, load, quantize_, save
from quantpass.core.sizes import megabytes, parse_size
from quantpass.offloading.tensor import offload_record
from quantpass.tools import timing

RESIDENT, OURS, READ = "resident", "quantpass", "reading the moved bytes alone"
_TEXT_TOKENS = 16
_FLOAT = torch.bfloat16 if hardware.HAS_BF16 else torch.float32


def blank_flux(heads: int, blocks: Sequence[int]) -> Any:
    with torch.device("meta"):
        return FluxTransformer2DModel(
            num_layers=blocks[0], num_single_layers=blocks[1], num_attention_heads=heads
        ).eval()


def filled(model: nn.Module, quantized: bool) -> nn.Module:
    """Random weights, one layer at a time."""
    torch.manual_seed(0)
    for module in model.modules():
        module.to_empty(device="cpu", recurse=False)
        for parameter in module.parameters(recurse=False):
            parameter.uniform_(-0.02, 0.02)
        if isinstance(module, nn.Linear):
            quantize_(module) if quantized else module.to(_FLOAT)
    return model if quantized else model.to(_FLOAT)


def step(model: Any, tokens: int) -> Callable[[], Any]:
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, tokens, 64), (1, _TEXT_TOKENS, 4096), (1, 768), (1,), (tokens, 3), (_TEXT_TOKENS, 3)]
    inputs = [torch.rand(shape, generator=generator).to(next(model.parameters()).dtype) for shape in shapes]
    return lambda: model(*inputs).sample


def compiled(model: Any) -> Any:
    model.compile_repeated_blocks(backend=int8_backend, dynamic=False)
    return model


def drop_from_page_cache(folder: Path) -> None:
    time.sleep(0.3)  # for the copies that run ahead into the next step
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(folder: Path, size: int) -> None:
    buffer = bytearray(32 << 20)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while size > 0 and (count := file.readinto(buffer)):
                size -= count


def measure(options: argparse.Namespace, folder: Path) -> str:
    blank = functools.partial(blank_flux, options.heads, options.blocks)
    resident = filled(blank(), quantized=True)
    save(resident, ours := folder / "ours")
    size = sum(path.stat().st_size for path in ours.iterdir())

    def streamed() -> Any:
        return compiled(load(blank(), ours, device="cpu", budget=options.budget))

    grouped: Any = load(blank(), ours)
    grouped.enable_group_offload("cpu", num_blocks_per_group=1, offload_to_disk_path=str(folder / "diffusers"))
    floats = accelerate.disk_offload(filled(blank(), quantized=False), folder / "accelerate", torch.device("cpu"))
    models = {
        RESIDENT: compiled(resident),
        OURS: streamed(),
        "diffusers": compiled(grouped),
        "accelerate, float": floats,
    }
    stager = next(filter(None, map(offload_record, models[OURS].parameters()))).stager
    os.sync()

    rows, notes = [], [f"{megabytes(size)} of int8 weights, a budget of {megabytes(options.budget)}."]
    for threads, tokens in itertools.product(options.threads, options.tokens):
        torch.set_num_threads(threads)
        runs = {name: step(model, tokens) for name, model in models.items()}
        expected = runs[RESIDENT]()
        same = all(torch.equal(runs[OURS](), expected) for _ in range(4))
        runs[READ] = functools.partial(read, ours, stager.forecast.moved_bytes)

        peak = added_peak(lambda tokens=tokens: [run() for run in [step(streamed(), tokens)] * 3])  # type: ignore[misc]
        activations = added_peak(lambda runs=runs: [runs[RESIDENT]() for _ in range(3)])  # type: ignore[misc]
        notes.append(
            f"{threads} thread(s), {tokens} tokens: "
            f"{'bit-identical' if same else 'DIFFERENT'}, {megabytes(stager.forecast.moved_bytes)} "
            f"moved each step, peak memory {megabytes(peak)} from before loading, activations {megabytes(activations)}."
        )
        for cache, before in (("warm", lambda: None), ("cold", functools.partial(drop_from_page_cache, folder))):
            times = timing.interleaved(runs, options.rounds, before)
            floor = [max(pair) for pair in zip(times[RESIDENT], times[READ], strict=True)]
            medians = [f"{statistics.median(times[name]):.2f} s" for name in runs]
            rows.append([threads, tokens, cache, *medians, f"{timing.speedup(times[OURS], floor):.2f}x"])
            print(rows[-1], notes[-1], file=sys.stderr)
    headers = ["threads", "tokens", "page cache", *models, READ, "quantpass over the larger of resident and reading"]
    return "\n".join([tabulate(rows, headers, tablefmt="github"), "", *notes])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.disk_offload", description=__doc__)
    cores = torch.get_num_threads()
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to test; it needs up to 14 GB")
    parser.add_argument("--budget", type=parse_size, default="256MB")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 512])
    parser.add_argument("--blocks", type=int, nargs=2, default=[3, 8], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--heads", type=int, default=24)
    parser.add_argument("--threads", type=int, nargs="+", default=[max(cores - 1, 1), cores], help="for compute")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    limit = torch._dynamo.config.patch(recompile_limit=64)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, torch.no_grad(), limit:
        print(measure(options, Path(folder)))


if __name__ == "__main__":
    main()
