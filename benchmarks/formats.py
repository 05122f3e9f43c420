"""Each format that keeps float rows, and a LoRA step on an int4 base, beside floats. layers.py runs these."""

import argparse
import copy
import functools
import importlib.util
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

from benchmarks.memory import added_peak
from quantpass import Recipe, quantize_
from quantpass.choices import Choice
from quantpass.core.sizes import megabytes
from quantpass.recipe import Scheme
from quantpass.tensor import from_float
from quantpass.tools import timing

_K, _N, _ROWS = 2048, 4096, (1, 8, 32, 512, 2048)
_SCHEMES = {
    "int8 weight-only": Scheme("int8", "float", "row", "row", rotate=True),
    "int4 weight-only": Scheme("int4", "float", "row", "row", rotate=True),
    "FP8": Scheme("fp8", "dynamic", "row", "row", rotate=False),
    **{
        title: Scheme(name, "float", "row", "row", rotate=False)
        for title, name in {
            "GPTQ": "uint4g128",
            "Block FP8": "fp8g128",
            "MXFP4": "mxfp4",
            "NVFP4": "nvfp4",
            "NF4": "nf4g64",
        }.items()
    },
}
_LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 16}


def _linear(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight)  # as nn.Linear calls it


def formats(options: argparse.Namespace) -> str:
    """One uncompiled layer. Its speed is over the faster float layer, or in an fp32 model over that in fp32."""
    floats, dtypes = torch.randn(_N, _K) / 50, (torch.bfloat16, torch.float32)
    layers: dict[Any, Any] = {
        ("float", dtype): functools.partial(F.linear, weight=floats.to(dtype)) for dtype in dtypes
    }
    for title, scheme in _SCHEMES.items():
        weight = from_float(floats, Choice(scheme))
        for dtype in dtypes if title in ("GPTQ", "FP8") else dtypes[:1]:
            layers[title, dtype] = functools.partial(_linear, weight.to(dtype))
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes

        theirs: Any = bitsandbytes.nn.Linear4bit(_K, _N, False, torch.bfloat16, quant_type="nf4")
        layers["bitsandbytes' NF4", torch.bfloat16] = theirs.to("cpu").eval()
    cells: dict[Any, list[str]] = {key: [] for key in layers}
    for m in _ROWS:
        runs = {key: functools.partial(layer, torch.randn(m, _K, dtype=key[1])) for key, layer in layers.items()}
        times = timing.interleaved(runs, options.rounds * (5 if m < 512 else 1))
        fastest = min((times["float", dtype] for dtype in dtypes), key=statistics.median)
        for title, dtype in layers:
            baseline = times["float", dtype] if dtype == torch.float32 and title != "float" else fastest
            cells[title, dtype].append(f"{timing.speedup(baseline, times[title, dtype]):.2f}x")
    rows = [[title, str(dtype).removeprefix("torch."), *own] for (title, dtype), own in cells.items()]
    return tabulate(rows, ["weights", "model", *(f"{m} rows" for m in _ROWS)], "github")


@torch.enable_grad()
def lora(options: argparse.Namespace) -> str:
    """Forward and backward for 128 tokens. Memory is the weights' bytes, and what a step adds at its peak."""
    import peft
    import transformers

    def step(model: Any) -> None:
        model(input_ids=ids, labels=ids).loss.backward()

    floats = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **_LLAMA))  # type: ignore[arg-type]
    ids, rows = torch.randint(2048, (1, 128)), []
    for dtype in (torch.float32, torch.bfloat16):
        bases = {
            "float": copy.deepcopy(floats).to(dtype),
            "int4": quantize_(copy.deepcopy(floats).to(dtype), Recipe("int4")),
        }
        sizes = {name: base.get_memory_footprint() for name, base in bases.items()}
        adapted = {
            name: peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
            for name, base in bases.items()
        }
        runs = {name: functools.partial(step, model) for name, model in adapted.items()}
        times = timing.interleaved(runs, options.rounds)
        for name, run in runs.items():
            ratio = f"{timing.speedup(times[name], times['float']):.2f}"
            rows.append(
                [
                    dtype,
                    name,
                    f"{statistics.median(times[name]):.2f} s",
                    ratio,
                    megabytes(sizes[name] + added_peak(run)),
                ]
            )
    return tabulate(rows, ["model", "base", "a step", "over the float base's", "memory"], "github")
