"""Times what disk offload adds to 16 MLP blocks on the CPU, when the page cache holds all their weights."""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks.disk_offload import drop_from_page_cache
from benchmarks.idle_tiles import without_multiplies
from quantpass import int8_backend, load, offload, quantize_, save
from quantpass.tools import timing

_WIDTH, _BLOCKS, _BUDGET = 2048, 16, "48MB"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def blocks(device: str = "meta") -> nn.Module:
    with torch.device(device):
        return nn.Sequential(*(Block() for _ in range(_BLOCKS)))


def measure(options: argparse.Namespace, folder: Path) -> list[list[Any]]:
    save(quantize_(blocks("cpu")), checkpoint := folder / "checkpoint")
    os.sync()
    drop_from_page_cache(checkpoint)
    models = {
        "from a checkpoint": load(blocks(), checkpoint, device="cpu", budget=_BUDGET),
        "from an offload file": offload(load(blocks(), checkpoint), _BUDGET, folder=folder),
        "resident": load(blocks(), checkpoint),
    }
    x, rows = torch.randn(options.rows, _WIDTH), []
    for threads in options.threads:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        runs, outputs = {}, {}
        for multiplies in (True, False):
            for name, model in models.items():
                # Dynamo keeps graphs by backend, so each kind of kernel needs one of its own.
                compiled = torch.compile(model, backend=functools.partial(int8_backend), dynamic=False)
                runs[name, multiplies] = run = functools.partial(compiled, x)
                with contextlib.nullcontext() if multiplies else without_multiplies():
                    outputs[name, multiplies] = [run() for _ in range(4)][-1]
        assert all(torch.equal(output, outputs["resident", own]) for (_, own), output in outputs.items())
        assert not torch.equal(outputs["resident", True], outputs["resident", False])
        times = timing.in_turn(
            {key: functools.partial(timing.seconds, run) for key, run in runs.items()}, options.rounds
        )
        for (name, multiplies), own in times.items():
            rounds = zip(own, times["resident", multiplies], times["resident", True], strict=True)
            added = statistics.median((time - resident) / full for time, resident, full in rounds)
            rows.append([threads, name, "yes" if multiplies else "no", f"{1e3 * statistics.median(own):.0f} ms", added])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offload_cost", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to test; it needs 600 MB")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, torch.no_grad():
        rows = measure(options, Path(folder))
    headers = ["threads", "weights", "multiplies", "time", "added, over the resident time with multiplies"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
