"""The `quantpass` command. Results go to standard output, and progress and errors to standard error."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from quantpass import Recipe
from quantpass.calibration.calibrating import default_recipe
from quantpass.errors import ModelError, OptionError, QuantpassError
from quantpass.tools import arguments
from quantpass.tools.commands import COMMANDS, Result
from quantpass.tools.doctor import doctor, format_doctor


def _recipe(options: Namespace) -> Recipe:
    given = {field: getattr(options, field) for field in arguments.RECIPE_FIELDS if field in options}
    if given.get("dtype") == "int4" and given.get("smooth", "auto") is None:
        raise OptionError("int4 is always calibrated with smoothing. Leave out --smooth none, or give 0 to 1.")
    if options.recipe is None:
        return dataclasses.replace(
            default_recipe(None) if options.command in ("calibrate", "tune") else Recipe(), **given
        )
    if given:
        raise OptionError(f"--recipe cannot go with --{next(iter(given)).replace('_', '-')}. Set that in the file.")
    recipe = Recipe.load(options.recipe)
    has_no_cache = options.command in ("bench", "explain", "kernels", "export")  # Each makes one call, without one.
    return dataclasses.replace(recipe, kv_cache=None) if has_no_cache else recipe


def _refuse_writing_over_inputs(options: Namespace) -> None:
    given = vars(options)
    inputs = [*(given.get("text") or ()), *(given.get("image") or ()), Path(options.model, "config.json")]
    inputs += [] if options.command in ("calibrate", "tune") else [options.recipe]  # Those may refine one in place.
    if (out := given.get("out") or given.get("html")) and out.exists():
        for path in filter(None, inputs):
            if os.path.exists(path) and out.samefile(path):
                raise OptionError(f"Writing {out} would replace {path}, which this command reads. Choose another path.")


def _run(options: Namespace) -> Result:
    if options.command == "doctor":
        return (findings := doctor()), format_doctor(findings)
    _refuse_writing_over_inputs(options)
    recipe = _recipe(options)
    if getattr(options, "device", "cpu") == "cuda" and not torch.cuda.is_available():
        raise ModelError("torch sees no CUDA GPU. Use --device cpu, or install a driver and a CUDA build of torch.")
    if getattr(options, "offload_folder", None) and options.budget is None:
        raise OptionError("--offload-folder needs --budget, such as --budget 256MB.")
    if options.threads:
        torch.set_num_threads(options.threads)
    print(f"Loading {options.model}", file=sys.stderr)
    result, text = COMMANDS[options.command](options, recipe)
    return {"model": options.model} | result, text


def _finite(item: Any) -> Any:
    """JSON has no infinity or NaN, so those become null."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parser().parse_args(argv)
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
    return 1 if result.get("faults") else 0
