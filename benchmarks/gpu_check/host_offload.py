"""Times Flux-shaped blocks from host memory, beside the resident model and diffusers' group offload."""

import copy
import functools
import statistics
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from benchmarks.gpu_check.cases import EncoderBlock
from quantpass import int8_backend, offload, quantize_
from quantpass.core.sizes import megabytes
from quantpass.tools import timing

_BLOCKS, _WIDTH, _HEAD, _TOKENS = 12, 3072, 128, 4096
_STEPS = 4
_BATCHES = (1, 4)
_SHARES = (0.25, 0.75)  # of the weights, as budgets
_ROUNDS = 3
_RESIDENT = "resident"


class _Blocks(nn.Module):
    def __init__(self, shrink: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(EncoderBlock(_WIDTH // shrink, _HEAD // shrink, True) for _ in range(_BLOCKS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def _group_offloaded(model: nn.Module) -> nn.Module:
    from diffusers.hooks import apply_group_offloading

    model = copy.deepcopy(model).cpu()
    apply_group_offloading(model, torch.device("cuda"), num_blocks_per_group=1, use_stream=True, record_stream=True)
    return model


@torch.no_grad()
def table(shrink: int, skipped: list[str]) -> str:
    """Each block is compiled by itself, and steps follow each other as in a denoising loop."""
    torch._dynamo.reset()
    with torch.device("cuda"):
        resident = quantize_(_Blocks(shrink).bfloat16())
    size = sum(weight.numel() for weight in resident.parameters())
    models: dict[str, Any] = {_RESIDENT: resident}
    models |= {f"budget {share:.0%}": offload(copy.deepcopy(resident), int(share * size)) for share in _SHARES}
    try:
        models["diffusers, on a stream"] = _group_offloaded(resident)
    except ImportError as error:
        skipped.append(f"diffusers' group offload: {error}")
    for model in models.values():
        for block in model.blocks:
            block.compile(backend=int8_backend, dynamic=False)

    rows = []
    for batch in _BATCHES:
        x = torch.randn(batch, _TOKENS // shrink**2, _WIDTH // shrink, device="cuda", dtype=torch.bfloat16)
        runs = {name: functools.partial(_steps, model, x) for name, model in models.items()}
        with torch._dynamo.config.patch(recompile_limit=32):
            results = {name: run() for name, run in runs.items()}
            times = timing.interleaved(runs, _ROUNDS)
        cells = [
            f"{timing.speedup(times[name], times[_RESIDENT]):.2f}x"
            + ("" if torch.equal(results[name], results[_RESIDENT]) else ", other bits")
            for name in list(models)[1:]
        ]
        rows.append([f"{batch} x {x.shape[1]}", f"{1e3 * statistics.median(times[_RESIDENT]) / _STEPS:.1f} ms", *cells])
    heading = f"Host offload of {_BLOCKS} Flux blocks ({megabytes(size)}), as time over the resident model's:"
    return f"{heading}\n\n{tabulate(rows, ['tokens', *models], tablefmt='github')}"


def _steps(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return [model(x) for _ in range(_STEPS)][-1]
