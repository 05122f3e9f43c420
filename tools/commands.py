"""What each command that takes a model does with its options."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quantpass import Recipe, calibrate, explain, offload, quantize_, tune
from quantpass.calibration.judging import Budget
from quantpass.compiler.names import model_names
from quantpass.core.sizes import megabytes
from quantpass.errors import OptionError
from quantpass.recipe import check_patterns
from quantpass.tools import arguments, page, samples
from quantpass.tools.bench import bench, format_bench, slower_layers
from quantpass.tools.convert import convert
from quantpass.tools.evaluate import evaluate, format_evaluation
from quantpass.tools.export import export_checked
from quantpass.tools.generate import generate
from quantpass.tools.kernels import check_view, kernels
from quantpass.tools.layer_measurements import measure_layers
from quantpass.tools.models import is_factory, load_workload
from quantpass.tools.serve import serve
from quantpass.tools.workload import Request, Workload, check_recipe_applies, is_stored

# A command returns its result for scripts, and for people.
Result = tuple[dict[str, Any], str]
_OWN_WEIGHTS = "its own dequantized weights, so their rounding does not count"


def _bench(options: Namespace, recipe: Recipe) -> Result:
    workload = _workload(options, recipe)
    reference, about = _reference(options, workload)
    offloaded = None
    if options.budget is not None:  # The rival that offloading is judged by is the same stored model, resident.
        stored = workload.model if is_stored(workload.model) else quantize_(copy.deepcopy(workload.model), recipe)
        workload, offloaded = dataclasses.replace(workload, model=stored), _offloaded(options, copy.deepcopy(stored))
    result = bench(workload, reference, recipe, options.rounds, offloaded)
    if options.device == "cuda":  # The plan's size limit was measured on the CPU, and a card may need more.
        result["slower_than_float"] = slower_layers(workload, recipe)
    return _with_setting(options, workload, about | result, format_bench(result))


def _eval(options: Namespace, recipe: Recipe) -> Result:
    workload = _workload(options, recipe)
    reference, about = _reference(options, workload)
    result = evaluate(workload, reference, recipe, options.batches)
    return _with_setting(options, workload, about | result, format_evaluation(result))


def _explain(options: Namespace, recipe: Recipe) -> Result:
    workload = _workload(options, recipe)
    print("Tracing the model and measuring each layer", file=sys.stderr)
    args, kwargs = workload.batches[0]
    measured = (
        measure_layers(workload.model, workload.float_model(), workload.batches[0], recipe) if options.html else {}
    )
    model = workload.model if options.budget is None else _offloaded(options, workload.model)
    report = explain(model, *args, recipe=recipe, **kwargs)
    if options.html:
        page.write_page(options.html, f"{options.model}, input {workload.input_shape}", report, measured)
    result = {"coverage": report.coverage, "layers": [dataclasses.asdict(layer) for layer in report.layers]}
    result |= {"notes": list(report.notes)} if report.notes else {}
    result |= {"offload": dataclasses.asdict(report.offload)} if report.offload else {}
    result |= {"reference": _OWN_WEIGHTS} if is_stored(workload.model) else {}
    return _with_setting(options, workload, result, str(report))


def _kernels(options: Namespace, recipe: Recipe) -> Result:
    check_view(options.show, options.target)
    workload = _workload(options, recipe)
    print(f"Generating code for {options.target}", file=sys.stderr)
    result = kernels(workload, recipe, options.target, options.show)
    choices = "\n\nChosen kernels:\n" + "\n".join(result["choices"]) if result["choices"] else ""
    return {"input": workload.input_shape} | result, result[options.show].rstrip() + choices * (options.show == "calls")


def _convert(options: Namespace, recipe: Recipe) -> Result:
    texts = samples.Texts(tuple(options.text or ()), tuple(options.text_field or ()))
    result = convert(
        options.model, options.out, recipe, options.format, options.max_shard_size, not options.no_head, texts
    )
    share = result["bytes"] / result["float_bytes"]
    summary = f"Wrote {megabytes(result['bytes'])} to {options.out}: {share:.3f} of the float weights."
    return result, f"{summary} To open it:\n\n{result['usage']}"


def _export(options: Namespace, recipe: Recipe) -> Result:
    workload = _workload(options, recipe)
    reference, about = _reference(options, workload)
    dynamic = not options.static and not is_factory(options.model)
    result = export_checked(workload, reference, recipe, options.out, options.cpu_target, dynamic, options.min_sqnr)
    share = result["bytes"] / max(result["fp32_bytes"], 1)
    text = (
        f"Wrote {megabytes(result['bytes'])} to {options.out}: {share:.3f} of the fp32 weights.\n"
        f"It takes {', '.join(f'{name} ({dtype})' for name, dtype in result['inputs'].items())}, in this order.\n"
        f"In a new process without quantpass, it is at {result['sqnr_db']:.1f} dB from the float model."
    )
    return _with_setting(options, workload, about | result, text)


def _generate(options: Namespace, recipe: Recipe) -> Result:
    settings = options.max_tokens, not options.raw, options.device, options.compile
    result = generate(options.model, options.prompt, recipe, *settings)
    return result, result["text"]


def _serve(options: Namespace, recipe: Recipe) -> Result:
    serve(options.model, recipe, options.device, options.threads, options.host, options.port, options.cache_tokens)
    return {}, "The server has stopped."


def _calibrate(options: Namespace, recipe: Recipe) -> Result:
    workload, batches = _sample_data(options, recipe)
    return _written(options, workload, calibrate(workload.model, batches, recipe), len(batches))


def _tune(options: Namespace, recipe: Recipe) -> Result:
    limits = {name: getattr(options, name) for name in ("max_kl", "min_sqnr", "max_bytes")}
    if options.max_bytes is None:
        Budget(options.max_kl, options.min_sqnr)  # It refuses a bad one before the model loads.
    elif "dtype" not in options and options.recipe is None:
        recipe = dataclasses.replace(recipe, dtype="int4")
    workload, batches = _sample_data(options, recipe)
    recipe = tune(workload.model, batches, recipe=recipe, **limits)
    return _written(options, workload, recipe, len(batches))


def _sample_data(options: Namespace, recipe: Recipe) -> tuple[Workload, list[Any]]:
    if not (options.text or options.image or is_factory(options.model)):
        raise OptionError(f"{options.command} needs your data. Give it --text or --image.")
    workload = _workload(options, recipe)
    print("Running the batches", file=sys.stderr)
    return workload, samples.spread(workload.batches, options.batches)


def _written(options: Namespace, workload: Workload, recipe: Recipe, batches: int) -> Result:
    recipe.save(options.out)
    weight_only = [pattern for pattern, fields in recipe.overrides.items() if fields.get("activations") == "float"]
    int8 = [pattern for pattern, fields in recipe.overrides.items() if fields.get("dtype") == "int8"]
    result = {
        "recipe": str(options.out),
        "batches": batches,
        "int8": int8,
        "weight_only": weight_only,
        "float": list(recipe.skip),
    }
    lines = [
        f"{title}: {', '.join(some)}"
        for title, some in (("int8", int8), ("Weight-only", weight_only), ("Float", recipe.skip))
        if some
    ]
    lines.append(f"Wrote {options.out}, from {batches} batch(es). Use it with --recipe, or Recipe.load.")
    return _with_setting(options, workload, result, "\n".join(lines))


COMMANDS: dict[str, Callable[[Namespace, Recipe], Result]] = {
    run.__name__.lstrip("_"): run
    for run in (_bench, _eval, _explain, _kernels, _convert, _generate, _serve, _calibrate, _tune, _export)
}


def _request(options: Namespace, model: str) -> Request:
    dtype = options.model_dtype and getattr(torch, arguments.DTYPES[options.model_dtype])
    inputs = (
        options.batch,
        options.tokens,
        samples.Texts(tuple(options.text or ()), tuple(options.text_field or ())),
        options.image or (),
    )
    return Request(model, *inputs, not options.no_head, dtype, getattr(options, "device", "cpu"))


def _workload(options: Namespace, recipe: Recipe) -> Workload:
    workload = load_workload(_request(options, options.model))
    check_recipe_applies(workload.model, recipe)
    check_patterns(recipe, model_names(workload.model))
    return workload


def _offloaded(options: Namespace, model: nn.Module) -> nn.Module:
    return offload(model, options.budget, options.device, options.offload_folder)


def _reference(options: Namespace, workload: Workload) -> tuple[nn.Module, dict[str, str]]:
    """The float model to compare with, and what to say of it."""
    if options.reference is None:
        about = f"{_OWN_WEIGHTS} (see --reference)"
        return workload.float_model(), {"reference": about} if is_stored(workload.model) else {}
    reference = load_workload(_request(options, options.reference)).model
    shapes = [[weight.shape for weight in model.parameters()] for model in (reference, workload.model)]
    if is_stored(reference) or shapes[0] != shapes[1]:
        raise OptionError(f"{options.reference} is not a float form of {options.model}. Give --reference the original.")
    return reference, {"reference": options.reference}


def _with_setting(options: Namespace, workload: Workload, result: dict[str, Any], text: str) -> Result:
    device = torch.cuda.get_device_name() if options.device == "cuda" else torch.backends.cpu.get_cpu_capability()
    threads = torch.get_num_threads()
    heading = f"{options.model}, input {workload.input_shape}, {device}, {threads} thread(s), torch {torch.__version__}"
    heading += f"\nCompared with {result['reference']}" if "reference" in result else ""
    setting = {"input": workload.input_shape, "device": device, "threads": threads, "torch": torch.__version__}
    return setting | result, f"{heading}\n\n{text}"
