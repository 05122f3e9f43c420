"""The size, speed and start-up time of exported packages, beside the compiled model and an fp32 package."""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import Dim

from quantpass import export, int8_backend, quantize_
from quantpass.model.members import sharing_copy
from quantpass.tools import hub, samples, timing
from quantpass.tools.evaluate import OutputError
from quantpass.tools.export import Flat, run_in_new_process
from quantpass.tools.models import load_workload
from quantpass.tools.workload import Request

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = 256


class Case(NamedTuple):
    build: Callable[[], nn.Module]  # around one shared float model
    example: tuple[Tensor, ...]
    shapes: Any
    steps: list[tuple[Tensor, ...]]  # at shapes, or positions, that the export did not see. The last is timed.


def _whole(name: str, batch: int, tokens: int | None) -> Case:
    workload = load_workload(Request(name, batch, tokens, head=name == _SMOL)).unmasked()
    (x,) = (leaf for leaf in workload.batches[0].kwargs.values() if isinstance(leaf, Tensor))
    example = torch.cat([x, x, x])[:3, :40].contiguous() if tokens else x[:3]
    axes = dict.fromkeys(range(2 if tokens else 1), Dim.DYNAMIC)
    return Case(
        lambda: Flat(sharing_copy(workload.model), workload.batches[0]), (example,), ((axes,),), [(x[:1],), (x,)]
    )


class Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        super().__init__()
        model.generation_config.cache_implementation, model.generation_config.use_cache = "static", True
        self.inner = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=_CACHE)

    def forward(self, ids: Tensor, position: Tensor) -> Tensor:
        return self.inner(input_ids=ids, cache_position=position)


def _decode() -> Case:
    model = hub.load_model(_SMOL, torch.float32)
    ids = samples.token_batches(hub.load_tokenizer(_SMOL), None, 1, 24)[0]
    steps = [(ids[:, i : i + 1].clone(), torch.tensor([i])) for i in range(ids.shape[1])]
    return Case(lambda: Decoder(sharing_copy(model)), steps[0], None, steps)  # type: ignore[arg-type]


_CASES: dict[str, Callable[[], Case]] = {
    "bert": functools.partial(_whole, "google-bert/bert-base-uncased", 4, 128),
    "vit": functools.partial(_whole, "google/vit-base-patch16-224", 8, None),
    "prefill": functools.partial(_whole, _SMOL, 1, 512),
    "decode": _decode,
}


def measure(name: str, folder: Path, rounds: int) -> list[Any]:
    case, path = _CASES[name](), folder / f"{name}.pt2"
    floats = case.build()
    export(case.build(), case.example, path, dynamic_shapes=case.shapes)
    compiled = torch.compile(quantize_(case.build()), backend=int8_backend, dynamic=False)
    packaged, errors = run_in_new_process(path, case.steps), [OutputError(), OutputError()]
    for step, result in list(zip(case.steps, packaged, strict=True))[0 if name == "decode" else -1 :]:
        expected = floats(*step)
        errors[0].add(expected, result)
        errors[1].add(expected, compiled(*step))

    models = {"package": torch._inductor.aoti_load_package(str(path)), "compiled": compiled}
    if name == "bert":
        program = torch.export.export(floats, case.example, dynamic_shapes=case.shapes)
        plain = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "fp32.pt2"))
        models["fp32"] = torch._inductor.aoti_load_package(plain)
    times = timing.interleaved({key: functools.partial(run, *case.steps[-1]) for key, run in models.items()}, rounds)
    start = time.perf_counter()
    run_in_new_process(path, case.steps[-1:])
    started = time.perf_counter() - start
    size = path.stat().st_size / sum(weight.nbytes for weight in floats.parameters())
    speeds = [f"{timing.speedup(times[k], times['package']):.2f}x" if k in times else "" for k in ("compiled", "fp32")]
    milliseconds = f"{1e3 * statistics.median(times['package']):.1f} ms"
    return [
        name,
        f"{size:.3f}",
        *(f"{error.sqnr:.1f} dB" for error in errors),
        milliseconds,
        *speeds,
        f"{started:.1f} s",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.packages", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args(argv)
    rows = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in options.cases:
            rows.append(measure(name, Path(folder), options.rounds))
            print(rows[-1], file=sys.stderr)
    headers = [
        "case",
        "size over fp32",
        "SQNR",
        "SQNR, compiled",
        "time",
        "speed over compiled",
        "over an fp32 package",
    ]
    print(tabulate(rows, [*headers, "new process, one result"], tablefmt="github"))


if __name__ == "__main__":
    main()
