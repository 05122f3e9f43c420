"""`calibrate`: observes a model's inputs, and fits each layer's smoothing and static scale."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.calibration import gptq
from quantpass.calibration.fitting import GroupSample, fit
from quantpass.calibration.observing import Observations, observe, second_moments
from quantpass.compiler import names
from quantpass.core.batches import Batch, each_batch
from quantpass.model.members import as_module
from quantpass.model.planning import describe_weights, known_layouts
from quantpass.offloading.tensor import in_memory
from quantpass.plan import Weight, is_adapter, layer_of, plan_weight
from quantpass.recipe import Recipe, as_recipe, check_patterns, has_gptq, needed_settings
from quantpass.sharding.fsdp import refuse_sharded
from quantpass.statistics import Calibration, LayerStatistics, Rounded, checksum_of, sample_of
from quantpass.stored import check_finite


def calibrate(model: nn.Module, batches: Iterable[Any], recipe: Recipe | None = None) -> Recipe:
    """Runs the float model on the batches, and returns `recipe` with the statistics that it needs.

    A batch is a tensor, a tuple of arguments or a dict of keywords. They are read once, so a
    generator will do. The default recipe is `Recipe(smooth="auto")`, and an int4 one gets that too.
    The model is not changed.

    Example:
        quantize_(model, calibrate(model, batches, Recipe(activations="static")))
    """
    model, recipe = as_module(model, "calibrate"), default_recipe(recipe)
    check_patterns(recipe, names.model_names(model))
    given: Any = list(each_batch(batches)) if has_gptq(recipe) else each_batch(batches)
    with evaluating(model):
        observations = observe(model, given)
        return with_rounded_weights(model, given, observations, fitted_recipe(model, observations, recipe))


def default_recipe(recipe: Recipe | None) -> Recipe:
    recipe = Recipe(smooth="auto") if recipe is None else as_recipe(recipe)
    is_bare = recipe.dtype == "int4" and recipe.smooth is None and recipe.calibration is None
    return dataclasses.replace(recipe, smooth="auto") if is_bare else recipe  # 4 bits are poor without a pre-scale.


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. In training mode, dropout would distort the statistics, and batch norms would change."""
    refuse_sharded(model, "Calibrate the whole model in one process, and give each rank the saved recipe.")
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def fitted_recipe(model: nn.Module, observations: Observations, recipe: Recipe) -> Recipe:
    """`recipe` with the statistics that it needs. One run's observations serve any recipe."""
    recipe, weights = dataclasses.replace(recipe, calibration=None), observed_weights(model, observations)
    plan = {name: plan_weight(recipe, weight) for name, weight in weights.items()}
    matrices = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight.dim() >= 2]
    layers: dict[str, LayerStatistics | None] = dict.fromkeys(map(layer_of, matrices))
    unreached = [
        name
        for name, _ in model.named_parameters()
        if name not in observations.layouts and not is_adapter(name)
        if name in observations.multiply_adds or (name in weights and weights[name].readers)
    ]
    for group in observations.groups:
        alike: dict[tuple[Any, ...], list[str]] = collections.defaultdict(list)
        for name in group.weights:
            if (choice := plan[name]).scheme and (settings := needed_settings(recipe, choice.layer)):
                alike[settings, choice.scheme, choice.centred and name].append(name)  # A head is fitted alone.
        # A layer beside the producer that no batch reached may read its output too.
        parents = [name.rpartition(".")[0].rpartition(".")[0] for name in group.producers]
        is_sure = not any(not parent or name.startswith(f"{parent}.") for parent in parents for name in unreached)
        for (settings, *_), members in alike.items():
            values = {name: checked_values(model, name) for name in members}
            oriented = [plan[name].layout.lines(weight) for name, weight in values.items()]
            producers = group.producers if members == group.weights and is_sure else ()
            with torch.autocast(oriented[0].device.type, enabled=False):
                shared = fit(GroupSample(oriented, group.summary, plan[members[0]]), settings, producers)
            for name, weight in values.items():
                statistics = LayerStatistics(tuple(weight.shape), plan[name].layout.in_files, sample_of(weight), shared)
                layers |= dict.fromkeys(weights[name].layers, statistics)
    quantized = [layer_of(name) for name in unreached if name not in plan or plan[name].scheme]
    _warn_of([layer for layer in quantized if needed_settings(recipe, layer)])
    return dataclasses.replace(recipe, calibration=Calibration(layers))


def with_rounded_weights(
    model: nn.Module, batches: Sequence[Batch], observations: Observations, recipe: Recipe
) -> Recipe:
    """The calibrated `recipe`, with the codes that GPTQ chooses for the layers that ask for it."""
    assert recipe.calibration is not None
    weights, layers = observed_weights(model, observations), dict(recipe.calibration.layers)
    plan = {
        name: choice for name, weight in weights.items() if (choice := plan_weight(recipe, weight)).takes_gptq(recipe)
    }
    groups = [group for group in observations.groups if not plan.keys().isdisjoint(group.weights)]
    if not groups:
        return recipe
    passes = list(gptq.passes(groups))
    for sums, some in zip(second_moments(model, batches, passes), passes, strict=True):
        for name, total in [
            (name, total) for group, total in zip(some, sums, strict=True) for name in group.weights if name in plan
        ]:
            choice, weight = plan[name]._replace(statistics=layers[plan[name].layer]), checked_values(model, name)
            assert choice.scheme is not None
            assert choice.statistics is not None
            with torch.autocast(weight.device.type, enabled=False):
                codes, scales = gptq.rounded(choice.layout.matrix(weight), total, choice)
            rounded = Rounded(codes, scales, choice.scheme.code_settings, checksum_of(weight))
            layers |= dict.fromkeys(weights[name].layers, dataclasses.replace(choice.statistics, rounded=rounded))
    return dataclasses.replace(recipe, calibration=Calibration(layers))


def observed_weights(model: nn.Module, observations: Observations) -> dict[str, Weight]:
    """The weights of the model's known layers, and the other weights that the batches used as layers."""
    seen = {id(model.get_parameter(name)): layout for name, layout in observations.layouts.items()}
    return describe_weights(model, known_layouts(model) | seen)


def checked_values(model: nn.Module, name: str) -> Tensor:
    parameter = model.get_parameter(name)
    weight = in_memory(parameter).detach().to(parameter.device)
    check_finite(name, weight)
    return weight


def _warn_of(layers: list[str]) -> None:
    if layers:
        listed = ", ".join(layers[:5]) + (f" and {len(layers) - 5} more" if len(layers) > 5 else "")
        warnings.warn(
            f"No batch reached whole rows of {listed}. They get dynamic scales and no smoothing. "
            "Add batches that use them, or skip them.",
            stacklevel=4,
        )
