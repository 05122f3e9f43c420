"""The options of each command."""

import argparse
import contextlib
from importlib import metadata
from pathlib import Path
from typing import Any

from quantpass.checkpoints.saving import FORMATS
from quantpass.core.sizes import parse_size
from quantpass.errors import OptionError
from quantpass.exporting.package import CPU_TARGETS
from quantpass.recipe import CHOICES

# As in quantpass.testing, which is too slow to import for --help.
TARGETS = ("cpu", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "cuda")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
RECIPE_FIELDS = (
    "dtype",
    "activations",
    "weight_scale",
    "activation_scale",
    "rounding",
    "group_size",
    "rotate",
    "smooth",
    "skip",
    "kv_cache",
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "quantpass", description="Convert, run, measure and inspect models in int8, FP8 or int4."
    )
    with contextlib.suppress(metadata.PackageNotFoundError):
        top.add_argument("--version", action="version", version=metadata.version("quantpass"))
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, inputs: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or package.module:factory")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("--threads", type=_positive, help="CPU threads (default: torch's)")
        if inputs:
            _add_inputs(sub)
        _add_recipe(sub)
        return sub

    bench = command("bench", "Time a model beside plain torch.compile, and give the error of each.")
    bench.add_argument("--rounds", type=_positive, default=15, help="timed calls of each (default: 15)")
    evaluate = command("eval", "Compare the answers with the float model's: SQNR, and KL and perplexity for text.")
    evaluate.add_argument("--batches", type=_positive, help="use this many, spread over the input (default: all)")
    export = command("export", "Write an AOTInductor package, and check it against the float model in a new process.")
    export.add_argument("out", metavar="OUT.pt2", type=Path)
    export.add_argument(
        "--cpu-target", choices=CPU_TARGETS, default="native", help="what it must run on (default: native)"
    )
    export.add_argument(
        "--static", action="store_true", help="fix the batch size and length, as a factory's always are"
    )
    export.add_argument(
        "--min-sqnr", type=float, default=10, metavar="DB", help="what the check asks for (default: 10)"
    )
    for sub in (bench, evaluate, export):
        sub.add_argument("--reference", metavar="MODEL", help="the float model that a converted MODEL was made from")

    explain = command("explain", "List each matmul with its scheme and error, or the reason it stays float.")

    explain.add_argument("--html", type=Path, metavar="FILE", help="also chart each layer's error, time and outliers")
    for sub in (bench, explain):
        sub.add_argument("--budget", type=_size, metavar="SIZE", help="offload, with this much on the device: 2GB")
        sub.add_argument("--offload-folder", type=Path, metavar="FOLDER", help="to disk, in place of host memory")

    kernels = command("kernels", "Print the kernels that a model launches on a target. It needs no GPU.")
    kernels.add_argument("--target", choices=TARGETS, default="cpu", help="cuda is what this machine's card chooses")
    kernels.add_argument(
        "--show", default="calls", metavar="WHAT", help="calls (default), source, ptx, or a pass: the graph after it"
    )

    convert = command("convert", "Write a model's weights in few bits, holding one shard at a time.", inputs=False)
    convert.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    convert.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    convert.add_argument("--max-shard-size", default="256MB", metavar="SIZE", help="(default: 256MB)")
    convert.add_argument("--no-head", action="store_true", help="write the base model alone")
    _add_texts(convert, "for int4, a sample of what the model will read (default: it makes its own)")

    generate = command("generate", "Continue a prompt with a quantized language model.", inputs=False)
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-tokens", type=_positive, default=64, help="new tokens at most (default: 64)")
    generate.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    generate.add_argument("--compile", action="store_true", help="start later and write faster, for long answers")

    serve = command("serve", "Answer OpenAI's chat API with a compiled language model.", inputs=False)
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_positive, default=8000, help="(default: 8000)")
    serve.add_argument(
        "--cache-tokens", type=_positive, default=16384, help="tokens kept for all requests together (default: 16384)"
    )

    calibrate = command("calibrate", "Write a recipe with SmoothQuant's vectors or static scales, from sample data.")
    tune = command("tune", "Write a recipe that keeps the error within a budget, from sample data.")
    tune.add_argument("--max-kl", type=float, metavar="KL", help="the most mean KL from the float model")
    tune.add_argument("--min-sqnr", type=float, metavar="DB", help="the least SQNR of the output")
    tune.add_argument("--max-bytes", type=_size, metavar="SIZE", help="the most that the stored model may take: 2GB")
    for sub in (calibrate, tune):
        sub.add_argument("out", metavar="OUT", type=Path, help="the recipe file to write, such as recipe.json")
        sub.add_argument(
            "--batches", type=_positive, default=16, help="use this many, spread over the input (default: 16)"
        )
        sub.add_argument(
            "--smooth",
            type=_smooth,
            default=argparse.SUPPRESS,
            metavar="ALPHA",
            help="0 to 1, none, or auto (the default)",
        )

    for sub in (convert, generate, evaluate, calibrate, tune):
        sub.add_argument(
            "--kv-cache", choices=["int8"], default=argparse.SUPPRESS, help="cache keys and values in 8 bits"
        )

    summary = "Show the versions, the compiler and the kernels that will be used, and test them."
    doctor = commands.add_parser("doctor", help=summary, description=summary, allow_abbrev=False)
    doctor.add_argument("--json", action="store_true", help="print the result as JSON")

    for sub in (bench, evaluate, explain, generate, serve, calibrate, tune, export):
        sub.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return top


def _add_inputs(sub: argparse.ArgumentParser) -> None:
    group = sub.add_argument_group("model and input")
    group.add_argument("--batch", type=_positive, help="batch size (default: 4 texts or 8 pictures)")
    group.add_argument("--tokens", type=_positive, help="sequence length (default: 128)")
    _add_texts(group, "text, CSV, JSON or JSON Lines; repeat it for more files (default: a built-in sample)")
    group.add_argument(
        "--image", type=Path, nargs="+", action="extend", metavar="FILE", help="pictures (default: generated ones)"
    )
    group.add_argument("--no-head", action="store_true", help="drop the task head, and compare the last hidden state")
    group.add_argument("--model-dtype", choices=DTYPES, help="the float type (default: fp32, or the factory's)")


def _add_texts(group: Any, summary: str) -> None:
    group.add_argument("--text", type=Path, action="append", metavar="FILE", help=summary)
    group.add_argument(
        "--text-field",
        action="append",
        metavar="NAME",
        help="the field or column that holds the text; repeat it to join several",
    )


def _add_recipe(sub: argparse.ArgumentParser) -> None:
    group = sub.add_argument_group("recipe")
    group.add_argument("--recipe", type=Path, metavar="FILE", help="a saved recipe, in place of the options below")
    for field in RECIPE_FIELDS[:5]:
        group.add_argument(f"--{field.replace('_', '-')}", choices=CHOICES[field], default=argparse.SUPPRESS)
    group.add_argument("--group-size", type=int, choices=CHOICES["group_size"], default=argparse.SUPPRESS)
    group.add_argument(
        "--rotate",
        action=argparse.BooleanOptionalAction,
        default=argparse.SUPPRESS,
        help="the Hadamard rotation (default: on for int8, and for fp8's output heads)",
    )
    group.add_argument(
        "--skip", action="append", default=argparse.SUPPRESS, metavar="GLOB", help="leave these modules in float"
    )


def _smooth(text: str) -> float | str | None:
    try:
        return None if text == "none" else text if text == "auto" else float(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, auto or none") from error


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)
