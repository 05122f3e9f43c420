"""Compiles a model part by part, in place. `blocks` picks the parts, and a `Part` takes the place of each `forward`."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from quantpass.compiler import names
from quantpass.compiler.backend import Backend
from quantpass.compiler.in_place import blocks, caches
from quantpass.compiler.in_place.graphs import Graphs, call_forward
from quantpass.compiler.in_place.parts import ModelState, Part
from quantpass.compiler.options import read_options
from quantpass.core import call_stack
from quantpass.recipe import Recipe, check_patterns


def compile_parts(root: nn.Module, models: list[nn.Module], recipe: Recipe, options: Mapping[str, Any]) -> ModelState:
    """Compiles `models`, each of which is `root` or a module within it. The recipe's patterns start at `root`."""
    options = dict(options)
    recipe, autotune, inductor = read_options(recipe, options.pop("mode", None), options)
    check_patterns(recipe, names.model_names(root))
    caches.check_has_cache(root, recipe)
    state, shared = ModelState(root, recipe), dict[Any, Graphs]()
    for model in models:
        restore(model)
        parts = []
        for module in blocks.parts_of(model):
            if (kind := blocks.kind_of(module)) not in shared:
                shared[kind] = Graphs(Backend(recipe), inductor | {"autotune": autotune}, type(module).__name__)
            module.forward = Part(module, module.forward, state, shared[kind])
            parts.append(module.forward)
        for _, run in itertools.groupby(parts, operator.attrgetter("graphs")):
            for place, part in enumerate(alike := list(run)):
                part.same_kind, part.ahead = alike, range(place, len(alike))
    return state


def restore(model: nn.Module) -> None:
    """Gives each compiled module its original `forward` back."""
    for module in model.modules():
        if isinstance(part := vars(module).get("forward"), Part):
            del module.forward
            if module.forward != part.__wrapped__:
                module.forward = part.__wrapped__


def parts_in(model: nn.Module) -> dict[str, Part]:
    """The model's parts, by the names of their modules."""
    found = {name: vars(module).get("forward") for name, module in model.named_modules(remove_duplicate=False)}
    return {name: part for name, part in found.items() if isinstance(part, Part)}


def as_one_graph(
    model: nn.Module, mode: str | None, options: Mapping[str, Any] | None, **settings: Any
) -> Callable[..., Any]:
    """torch.compile of a whole model that was compiled in place, with the recipe and the options of its parts."""
    part = next(iter(parts_in(model).values()))
    options = read_options(part.state.recipe, mode, options)[2] | part.graphs.options
    compiled = torch.compile(call_forward, backend=part.graphs.backend, options=options, **settings)
    return lambda *args, **kwargs: call_stack.call_as(part.state.root, compiled, model, args, kwargs)
