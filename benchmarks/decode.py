"""Runs a stored Llama of 1.2 billion random weights in three formats, beside llama.cpp and a plain read."""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tabulate import tabulate

import quantpass as qp
from benchmarks import hardware
from benchmarks.peers import llama_cpp
from quantpass.choices import Choice
from quantpass.model.members import sharing_copy
from quantpass.recipe import Scheme
from quantpass.tensor import from_float
from quantpass.tools import timing

_STEPS, _CACHED, _PREFILL = 16, 64, 512
_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
_VOCABULARY = 128256
Runs = tuple[Callable[[], Any], Callable[[], Any]]  # decode, and prefill


def ours(model: Any) -> Runs:
    cache = model(torch.arange(_CACHED)[None]).past_key_values

    def decode() -> None:
        for token in range(_STEPS):
            model(torch.tensor([[token]]), past_key_values=cache)
        cache.crop(-_STEPS)

    return decode, lambda: model(torch.arange(_PREFILL)[None], logits_to_keep=1)


def theirs(path: Path, threads: int) -> Runs:
    step, keep = llama_cpp.opened(path, threads, _PREFILL, _VOCABULARY)
    step(range(_CACHED))
    return lambda: [keep(_CACHED), *(step([token]) for token in range(_STEPS))], lambda: [
        keep(0),
        step(range(_PREFILL)),
    ]


def as_gptq(int4: Any, floats: Any) -> Any:
    """The int4 model, with its blocks' weights in groups of 128 with zero points, as a GPTQ file has them."""
    model, choice = sharing_copy(floats), Choice(Scheme("uint4g128", "dynamic", "row", "row", rotate=False))
    model.lm_head.weight = model.model.embed_tokens.weight = int4.lm_head.weight
    for layer in (layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)):
        layer.weight = torch.nn.Parameter(from_float(layer.weight, choice), requires_grad=False)
    return model


@torch.no_grad()
def measure(options: argparse.Namespace, folder: Path) -> list[list[Any]]:
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, tie_word_embeddings=True, **_SIZES)  # type: ignore[arg-type]
    floats, rows = transformers.LlamaForCausalLM(config).eval(), []
    models = {dtype: qp.compile(qp.quantize_(sharing_copy(floats), qp.Recipe(dtype))) for dtype in ("int8", "int4")}
    models["GPTQ's format, int8 rows"] = qp.compile(as_gptq(models["int4"], floats))
    sizes = {name: model.get_memory_footprint() for name, model in models.items()}
    if has_peer := importlib.util.find_spec("llama_cpp"):
        llama_cpp.write_gguf(floats, folder / "floats.gguf", "F16")
        llama_cpp.quantize(folder / "floats.gguf", peer := folder / "q4_0.gguf", "Q4_0")
        sizes["llama.cpp Q4_0"] = peer.stat().st_size
    del floats
    for threads in options.threads:
        torch.set_num_threads(threads)
        read, size = hardware.fastest_read(threads)
        runs = dict(
            zip(sizes, [*map(ours, models.values()), *([theirs(peer, threads)] if has_peer else [])], strict=True)
        )
        decode = timing.interleaved({name: run[0] for name, run in runs.items()} | {"read": read}, options.rounds)
        prefill = timing.interleaved({name: run[1] for name, run in runs.items()}, options.prefill_rounds)
        for name in runs:
            share = timing.speedup(decode["read"], decode[name]) * _STEPS * sizes[name] / size
            over = [f"{timing.speedup(times[name], times['int4']):.2f}x" for times in (decode, prefill)]
            times = (
                f"{1e3 * statistics.median(decode[name]) / _STEPS:.1f} ms",
                f"{statistics.median(prefill[name]):.2f} s",
            )
            rows.append(
                [threads, name, f"{sizes[name] / 1e6:.0f} MB", times[0], f"{share:.0%}", over[0], times[1], over[1]]
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prefill-rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(parser.parse_args(), Path(folder))
    headers = ["threads", "", "size", "a token", "of a plain read", "int4 over it", "prefill of 512", "int4 over it"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
