"""Single layers on the CPU: large ones beside fp32 and ONNX Runtime, small ones, and each format."""

import argparse
import copy
import functools
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks import hardware
from benchmarks.formats import formats, lora
from benchmarks.peers.onnx_runtimes import session
from quantpass import Recipe, explain, int8_backend, quantize_
from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.tools import timing

_WIDTHS = {"BERT": (768, 3072), "Llama-8B": (4096, 14336), "Flux": (3072, 12288)}
_SMALL = [
    (8, 8),
    (16, 512),
    (32, 32),
    (32, 512),
    (64, 64),
    (64, 256),
    (128, 128),
    (256, 64),
    (768, 2),
    (768, 32),
    (768, 64),
]
_SMALL_ROWS = (1, 8, 64, 1024)
_PAST_CACHES = 256 << 20
_COPIES = 8


def onnx_layer(weight: Tensor, threads: int) -> Callable[[Tensor], Any]:
    from onnx import TensorProto, helper, numpy_helper

    codes, scales, *_ = numerics.quantize_weight(weight, INT8, rotated=False, per_row=True)
    node = helper.make_node("DynamicQuantizeMatMul", ["x", "codes", "scales"], ["y"], domain="com.microsoft")
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    constants = [numpy_helper.from_array(codes.t().numpy(), "codes"), numpy_helper.from_array(scales.numpy(), "scales")]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "layer", ends[0], ends[1], constants), opset_imports=opsets, ir_version=9
    )
    run = session(model.SerializeToString(), threads).run
    return lambda x: run(None, {"x": x.numpy()})


def large(options: argparse.Namespace) -> str:
    rows, (read, size), peak = [], hardware.fastest_read(options.threads), hardware.measure(options.threads)
    for family, (width, hidden) in _WIDTHS.items():
        for k, n in [(width, width), (width, hidden), (hidden, width)]:
            layer = nn.Linear(k, n, bias=False)
            rivals: dict[str, Any] = {"fp32": layer, "int8": quantize_(copy.deepcopy(layer))}
            rivals |= {"fp8": quantize_(copy.deepcopy(layer), Recipe("fp8"))}
            if importlib.util.find_spec("onnxruntime") and not options.no_onnx:
                rivals["onnx"] = onnx_layer(layer.weight, options.threads)
            row: list[Any] = [family, f"{k} to {n}"]
            for m in (128, 512):
                x = torch.randn(m, k)
                rounds = options.rounds * (3 if family == "BERT" else 1)
                times = timing.interleaved({name: functools.partial(run, x) for name, run in rivals.items()}, rounds)
                row += [
                    f"{timing.speedup(times[name], times['int8']):.2f}x" if name in times else ""
                    for name in ("fp32", "onnx")
                ]
            row += [f"{m * n * k / statistics.median(times['int8']) / peak.multiply_adds:.0%}"]
            row += [f"{timing.speedup(times['fp32'], times['fp8']):.2f}x"]
            rows.append([*row, f"{streaming(rivals['int8'], read, size):.0%}"])
    headers = [
        "128: over fp32",
        "over ONNX",
        "512: over fp32",
        "over ONNX",
        "of peak",
        "FP8 over fp32",
        "1: of bandwidth",
    ]
    return f"{peak}\n" + tabulate(rows, ["", "layer", *headers], "github")


def streaming(layer: nn.Linear, read: Callable[[], Any], size: int) -> float:
    """The share of the read bandwidth at one row, over more copies of the layer than the caches hold."""
    weight: Any = layer.weight
    copies = [weight.with_parts(weight.parts.each(Tensor.clone)) for _ in range(-(-_PAST_CACHES // weight.numel()))]
    x = torch.randn(1, layer.in_features)
    runs = {"read": read, "layers": lambda: [nn.functional.linear(x, each) for each in copies]}
    times = timing.interleaved(runs, 15)
    return timing.speedup(times["read"], times["layers"]) * len(copies) * weight.numel() / size


class Several(nn.Module):
    """So that the layers take more of the time than the call does. Each has an input of its own."""

    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(k, n) for _ in range(_COPIES))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [layer(x).relu() for layer, x in zip(self.layers, inputs, strict=True)]


def small(options: argparse.Namespace) -> str:
    rows = []
    for k, n in _SMALL:
        torch._dynamo.reset()
        model, cells = Several(k, n), []
        rivals = {"plain": torch.compile(model), "ours": torch.compile(model, backend=int8_backend)}
        for m in _SMALL_ROWS:
            inputs, calls = [torch.randn(m, k) for _ in range(_COPIES)], range(max(200 // m, 2))
            runs = {name: functools.partial(_repeated, run, inputs, calls) for name, run in rivals.items()}
            times = timing.interleaved(runs, 8 * options.rounds)
            cells.append(f"{timing.speedup(times['plain'], times['ours']):.2f}x")
        rows.append([f"{k} to {n}", "int8" if explain(model, inputs).coverage else "float", *cells])
    return tabulate(rows, ["layer", "runs in", *(f"{m} rows" for m in _SMALL_ROWS)], "github")


def _repeated(run: Callable[..., Any], inputs: list[Tensor], calls: range) -> None:
    for _ in calls:
        run(inputs)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--only", choices=("large", "small", "formats", "lora"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-onnx", action="store_true", help="for runs with AVX2 forced, which it cannot follow")
    options = parser.parse_args(argv)
    torch.set_num_threads(options.threads)
    for part in (large, small, formats, lora):
        if options.only in (None, part.__name__):
            print(part(options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
