"""Layer 5: `explain` traces a model as the backend does, runs it in float, and measures each decision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from quantpass.compiler import names
from quantpass.compiler.tracing import traced
from quantpass.core.layouts import WeightLayout
from quantpass.core.report import Report
from quantpass.errors import ModelError
from quantpass.offloading.forecast import offload_plan
from quantpass.recipe import Recipe, as_recipe, check_patterns


def explain(model: Callable[..., Any], *args: Any, recipe: Recipe | None = None, **kwargs: Any) -> Report:
    """Reports what the backend does to each matmul with a weight in `model(*args, **kwargs)`.

    The model runs once, in float and without gradients. On the CPU no kernel is built. A GPU
    checks and times its kernels as it would for a compilation, and the report names those that it chose.

    Example:
        print(explain(model, x, recipe=Recipe("fp8")))
    """
    recipe = as_recipe(recipe)
    model = getattr(model, "_orig_mod", model)
    if not callable(model):
        raise ModelError(f"explain() got a {type(model).__name__}. Pass the model first, then its inputs.")
    if isinstance(model, nn.Module):
        check_patterns(recipe, names.model_names(model))
    recorder = _record(model, args, kwargs, recipe, names_kernels=True)
    layers, notes = recorder.layers(), tuple(dict.fromkeys(recorder.notes))
    return Report(layers, offload_plan(model, layers) if isinstance(model, nn.Module) else None, notes)


def layouts_in_use(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, WeightLayout]:
    """The layout of each parameter that this call uses as a layer, by the parameter's id."""
    return _record(model, args, kwargs, Recipe(skip="*"), names_kernels=False).layouts


def _record(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], recipe: Recipe, names_kernels: bool
) -> Any:
    from quantpass.explaining.recorder import Recorder  # It needs Inductor, which is slow to import.

    recorder = Recorder(model, names_kernels)
    with recorder, traced(model, recipe, recorder.interpret, dynamic=False) as run:
        run(*args, **kwargs)
    return recorder
