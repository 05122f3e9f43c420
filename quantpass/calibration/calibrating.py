"""`calibrate`."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantpass import names, numerics
from quantpass.batches import each_batch
from quantpass.calibration.fitting import Problem, fit
from quantpass.calibration.observing import Observations, observe
from quantpass.choices import is_conv1d, layer_shape, ties
from quantpass.recipe import Recipe, Scheme, as_recipe, check_patterns, needed_settings, scheme_for
from quantpass.sharding.fsdp import refuse_sharded
from quantpass.staging.tensor import in_memory
from quantpass.statistics import Calibration, LayerStatistics, Settings, sample_of
from quantpass.stored import as_module, check_finite


def calibrate(model: nn.Module, batches: Iterable[Any], recipe: Recipe | None = None) -> Recipe:
    """Runs the float model on the batches, and returns `recipe` with the statistics that it needs.

    A batch is a tensor, a tuple of arguments or a dict of keywords. They are read once, so a
    generator will do. The default recipe is `Recipe(smooth="auto")`. The model is not changed.
    """
    model, recipe = as_module(model, "calibrate"), default_recipe(recipe)
    check_patterns(recipe, names.model_names(model))
    with evaluating(model):
        return settle(model, observe(model, each_batch(batches)), recipe)


def default_recipe(recipe: Recipe | None) -> Recipe:
    return Recipe(smooth="auto") if recipe is None else as_recipe(recipe)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, dropout would distort the statistics, and batch norms would change."""
    refuse_sharded(model, "Calibrate the whole model in one process, and give each rank the saved recipe.")
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def settle(model: nn.Module, observations: Observations, recipe: Recipe) -> Recipe:
    """One run's observations serve any recipe."""
    recipe = dataclasses.replace(recipe, calibration=None)
    all_names = {tie[0]: list(map(names.layer_of, tie)) for tie in ties(model).values()}
    matrices = [name for name in all_names if model.get_parameter(name).dim() >= 2]
    layers: dict[str, LayerStatistics | None] = {layer: None for name in matrices for layer in all_names[name]}
    unseen = [name for name in matrices if name not in observations.transposed and not names.is_adapter(name)]
    unreached = [
        names.layer_of(name) for name in unseen if name in observations.multiply_adds or _is_layer(model, name)
    ]
    for group in observations.groups:
        alike: dict[tuple[Scheme, Settings, Any], list[str]] = collections.defaultdict(list)
        for name in group.weights:
            layer = reading_layer(model, all_names[name])
            is_head = numerics.is_head(*layer_shape(model.get_parameter(name), observations.transposed[name]))
            if (scheme := scheme_for(recipe, layer, is_head)) and (settings := needed_settings(recipe, layer)):
                alike[scheme, settings, is_head and name].append(name)
        for (scheme, settings, _), members in alike.items():
            weights = {name: checked_values(model, name) for name in members}
            oriented = [weight.t() if observations.transposed[name] else weight for name, weight in weights.items()]
            # A layer beside the producer that no batch reached may read it too.
            parents = [name.rpartition(".")[0].rpartition(".")[0] for name in group.producers]
            is_sure = not any(not parent or layer.startswith(f"{parent}.") for parent in parents for layer in unreached)
            producers = group.producers if members == group.weights and is_sure else ()
            with torch.autocast(oriented[0].device.type, enabled=False):
                shared = fit(Problem(oriented, group.summary, scheme), settings, producers)
            for name, weight in weights.items():
                statistics = LayerStatistics(
                    tuple(weight.shape), observations.transposed[name], sample_of(weight), shared
                )
                layers |= dict.fromkeys(all_names[name], statistics)
    small = {names.layer_of(name) for name in unseen if name in observations.too_small}
    _warn_of([layer for layer in unreached if layer not in small and needed_settings(recipe, layer)])
    return dataclasses.replace(recipe, calibration=Calibration(layers))


def reading_layer(model: nn.Module, layers: list[str]) -> str:
    """Of a tied weight's layers, one that multiplies by it."""
    modules = dict(model.named_modules(remove_duplicate=False)) if len(layers) > 1 else {}
    return next((layer for layer in layers if not isinstance(modules.get(layer), nn.Embedding)), layers[0])


def checked_values(model: nn.Module, name: str) -> Tensor:
    parameter = model.get_parameter(name)
    weight = in_memory(parameter).detach().to(parameter.device)
    check_finite(name, weight)
    return weight


def _is_layer(model: nn.Module, name: str) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    return isinstance(owner, nn.Linear) or is_conv1d(owner)


def _warn_of(layers: list[str]) -> None:
    if layers:
        listed = ", ".join(layers[:5]) + (f" and {len(layers) - 5} more" if len(layers) > 5 else "")
        warnings.warn(
            f"No batch reached whole rows of {listed}. They get dynamic scales and no smoothing. "
            "Add batches that use them, or skip them.",
            stacklevel=4,
        )
