"""Layer 5: `explain` traces a model as the backend does, runs it in float, and measures each decision."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import nn

from quantpass.compiler import names
from quantpass.compiler.in_place import parts_in
from quantpass.compiler.tracing import Interruptions, traced
from quantpass.core.layouts import WeightLayout
from quantpass.core.report import Layer, Report
from quantpass.errors import ModelError
from quantpass.offloading.forecast import offload_plan
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, as_recipe, check_patterns
from quantpass.tensor import QuantizedTensor


def explain(model: Callable[..., Any], *args: Any, recipe: Recipe | None = None, **kwargs: Any) -> Report:
    """Reports what the backend does to each matmul with a weight in `model(*args, **kwargs)`.

    The model runs once, in float and without gradients. On the CPU no kernel is built. A GPU
    checks and times its kernels as it would for a compilation, and the report names those that it chose.

    Example:
        print(explain(model, x, recipe=Recipe("fp8")))
    """
    model = getattr(model, "_orig_mod", model)
    if not callable(model):
        raise ModelError(f"explain() got a {type(model).__name__}. Pass the model first, then its inputs.")
    parts = parts_in(model) if isinstance(model, nn.Module) else {}
    state = next((part.state for part in parts.values() if part.state.root is model), None)
    recipe, found = state.recipe if state and recipe is None else as_recipe(recipe), Interruptions()
    if isinstance(model, nn.Module):
        check_patterns(recipe, names.model_names(model))
    recorder = _record(model, args, kwargs, recipe, True, found)
    layers, notes = recorder.layers(), tuple(dict.fromkeys(recorder.notes))
    layers = tuple(_within(layer, parts, model) for layer in layers) if parts else layers
    offload = offload_plan(model, layers) if isinstance(model, nn.Module) else None
    counts = {key: count for part in parts.values() for key, count in part.state.without_graph.items()}
    uncompiled = tuple(
        f"Calls of {block} with no graph: {count}, since {why}" for (block, why), count in counts.items()
    )
    return Report(layers, offload, notes, tuple(dict.fromkeys(found.graph_breaks)), tuple(found.recompiles), uncompiled)


def _within(layer: Layer, parts: Collection[str], model: Any) -> Layer:
    """In a model that was compiled in place, a float weight outside the parts stays in float."""
    if layer.scheme is None or any(not part or f"{layer.name}.".startswith(f"{part}.") for part in parts):
        return layer
    weights = {layer_of(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    if isinstance(weights.get(layer.name), QuantizedTensor):
        return layer
    return dataclasses.replace(layer, scheme=None, error=None, kernel=None, reason="it is outside the repeated blocks")


def layouts_in_use(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, WeightLayout]:
    """The layout of each parameter that this call uses as a layer, by the parameter's id."""
    return _record(model, args, kwargs, Recipe(skip="*"), names_kernels=False).layouts


def _record(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    recipe: Recipe,
    names_kernels: bool,
    found: Interruptions | None = None,
) -> Any:
    from quantpass.explaining.recorder import Recorder  # It needs Inductor, which is slow to import.

    recorder = Recorder(model, names_kernels)
    with recorder, traced(model, recipe, recorder.interpret, False, found) as run:
        run(*args, **kwargs)
    return recorder
