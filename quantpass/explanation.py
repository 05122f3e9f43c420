"""`explain`: traces a model as the backend does, runs it in float, and measures each decision."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from quantpass import compat, names
from quantpass.backend import compile_graph
from quantpass.errors import ModelError
from quantpass.offload_report import offload_plan
from quantpass.recipe import Recipe, as_recipe, check_patterns
from quantpass.report import Report

_PAST_LIMIT = "its code is compiled more often than torch._dynamo.config.recompile_limit allows"


def explain(model: Callable[..., Any], *args: Any, recipe: Recipe | None = None, **kwargs: Any) -> Report:
    """Reports what the backend does to each matmul with a weight in `model(*args, **kwargs)`.

    The model runs once, in float and without gradients. No kernel is built.
    """
    recipe = as_recipe(recipe)
    model = getattr(model, "_orig_mod", model)
    if not callable(model):
        raise ModelError(f"explain() got a {type(model).__name__}. Pass the model first, then its inputs.")
    if isinstance(model, nn.Module):
        check_patterns(recipe, names.model_names(model))
    layers = _record(model, args, kwargs, recipe).layers()
    return Report(layers, offload_plan(model, layers) if isinstance(model, nn.Module) else None)


def layer_orientations(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, bool]:
    """The parameters that this call uses as layers, by id, and whether each is laid out as [K, N]."""
    return _record(model, args, kwargs, Recipe(skip="*")).orientations


def _record(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], recipe: Recipe) -> Any:
    from quantpass.recorder import Recorder  # It needs Inductor, which is slow to import.

    recorder, limit = Recorder(model), torch._dynamo.config.recompile_limit
    compiled: collections.Counter[CodeType] = collections.Counter()

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled[code := compat.code_being_compiled()] += 1
        # The backend would never see this graph: Dynamo would run the function uncompiled.
        obstacle = _PAST_LIMIT if compiled[code] > limit else None
        finish = functools.partial(recorder.interpret, obstacle=obstacle)
        return compile_graph(module, inputs, names.find_origins(module, inputs, recipe), recipe, {}, finish)

    try:
        with torch.no_grad(), recorder, torch._dynamo.config.patch(recompile_limit=max(limit, 256)):
            torch.compile(model, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        # Left in Dynamo's cache, these graphs would count towards the user's recompile limit.
        for code, count in compiled.items():
            if compat.compilations_of(code) <= count:
                compat.forget_compilations(code)
    return recorder
