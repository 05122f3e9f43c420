"""The `quantpass` command. Results go to standard output, and progress and errors to standard error."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from quantpass import Recipe, explain
from quantpass.errors import QuantpassError
from quantpass.names import model_names
from quantpass.recipe import CHOICES, check_patterns
from quantpass.tools.bench import bench, format_bench
from quantpass.tools.evaluate import evaluate, format_evaluation
from quantpass.tools.kernels import check_view, kernels
from quantpass.tools.workload import Request, Workload, load_workload

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# A command returns its result for scripts, and for people.
Result = tuple[dict[str, Any], str]


def _bench(workload: Workload, recipe: Recipe, options: argparse.Namespace) -> Result:
    result = bench(workload, recipe, options.rounds)
    return result, format_bench(result)


def _eval(workload: Workload, recipe: Recipe, options: argparse.Namespace) -> Result:
    result = evaluate(workload, recipe, options.batches)
    return result, format_evaluation(result)


def _explain(workload: Workload, recipe: Recipe, options: argparse.Namespace) -> Result:
    print("Tracing the model and measuring each layer", file=sys.stderr)
    args, kwargs = workload.batches[0]
    report = explain(workload.model, *args, recipe=recipe, **kwargs)
    return {"coverage": report.coverage, "layers": [dataclasses.asdict(layer) for layer in report.layers]}, str(report)


def _kernels(workload: Workload, recipe: Recipe, options: argparse.Namespace) -> Result:
    print(f"Generating code for {options.target}", file=sys.stderr)
    result = kernels(workload, recipe, options.target, options.show)
    return result, result[options.show].rstrip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("quantpass", description="Measure and inspect models compiled to int8.")
    with contextlib.suppress(metadata.PackageNotFoundError):
        parser.add_argument("--version", action="version", version=metadata.version("quantpass"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Result], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        _add_shared_options(sub)
        return sub

    sub = command("bench", _bench, "Time a model beside plain torch.compile, and give the error of each.")
    sub.add_argument("--rounds", type=_positive, default=15, help="timed calls of each (default: 15)")
    sub = command("eval", _eval, "Compare the answers with the float model's: SQNR, and KL and perplexity for text.")
    sub.add_argument("--batches", type=_positive, help="use this many batches, spread over the input (default: all)")
    command("explain", _explain, "List each matmul with its scheme and error, or the reason it stays float.")
    sub = command("kernels", _kernels, "Print the kernels that a model launches on a target. It needs no GPU.")
    sub.add_argument("--target", choices=("cpu", "sm_80", "sm_89", "sm_90"), default="cpu")
    sub.add_argument(
        "--show", default="calls", metavar="WHAT", help="calls (default), source, ptx, or a pass: the graph after it"
    )
    return parser


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or package.module:factory")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    group = parser.add_argument_group("model and input")
    group.add_argument("--batch", type=_positive, help="batch size (default: 4 texts or 8 pictures)")
    group.add_argument("--tokens", type=_positive, help="sequence length (default: 128)")
    group.add_argument("--text", type=Path, metavar="FILE", help="text to read (default: a built-in sample)")
    group.add_argument(
        "--image", type=Path, nargs="+", action="extend", metavar="FILE", help="pictures (default: generated ones)"
    )
    group.add_argument("--no-head", action="store_true", help="drop the task head, and compare the last hidden state")
    group.add_argument("--model-dtype", choices=_DTYPES, help="the float type (default: fp32, or the factory's)")
    group.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    group.add_argument("--threads", type=_positive, help="CPU threads (default: torch's)")
    group = parser.add_argument_group("recipe")
    for field in ("activations", "weight_scale", "activation_scale"):
        group.add_argument(f"--{field.replace('_', '-')}", choices=CHOICES[field], default=CHOICES[field][0])
    group.add_argument("--rotate", action=argparse.BooleanOptionalAction, help="the Hadamard rotation (default: on)")
    group.add_argument("--skip", action="append", default=[], metavar="GLOB", help="leave these modules in float")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _run(options: argparse.Namespace) -> Result:
    fields = ("activations", "weight_scale", "activation_scale", "rotate", "skip")
    recipe = Recipe(**{field: getattr(options, field) for field in fields})
    if options.run is _kernels:
        check_view(options.show, options.target)
    if options.threads:
        torch.set_num_threads(options.threads)
    print(f"Loading {options.model}", file=sys.stderr)
    workload = load_workload(
        Request(
            options.model,
            options.batch,
            options.tokens,
            options.text,
            options.image or (),
            head=not options.no_head,
            dtype=_DTYPES.get(options.model_dtype),
            device=options.device,
        )
    )
    check_patterns(recipe, model_names(workload.model))
    result, text = options.run(workload, recipe, options)
    if options.run is _kernels:
        return {"model": options.model, "input": workload.input_shape} | result, text
    device = torch.cuda.get_device_name() if options.device == "cuda" else torch.backends.cpu.get_cpu_capability()
    setting = {"model": options.model, "input": workload.input_shape, "device": device}
    setting |= {"threads": torch.get_num_threads(), "torch": torch.__version__}
    heading = "{model}, input {input}, {device}, {threads} thread(s), torch {torch}".format(**setting)
    return setting | result, f"{heading}\n\n{text}"


def _finite(item: Any) -> Any:
    """JSON has no infinity or NaN, so those become null."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Whatever a model prints must not spoil the JSON.
            result, text = _run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
        if not isinstance(cause, QuantpassError):
            raise
        print(f"quantpass: error: {cause}", file=sys.stderr)
        return 2
    print(json.dumps(_finite(result), indent=2) if options.json else text)
    return 0
