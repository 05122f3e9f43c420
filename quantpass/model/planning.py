"""Describes a model's weights to the plan."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import nn

from quantpass.choices import Choice
from quantpass.compiler import names
from quantpass.core.batches import as_batch
from quantpass.core.layouts import WeightLayout
from quantpass.core.libraries import is_conv1d
from quantpass.explaining import layouts_in_use
from quantpass.plan import Weight, layer_of, plan_weight
from quantpass.recipe import Recipe, check_patterns


def plan_model(
    model: nn.Module, recipe: Recipe, example_inputs: Any = None, tied: Mapping[str, str] | None = None
) -> dict[str, Choice]:
    """The entry of each weight that is to be quantized, under each of its names."""
    check_patterns(recipe, names.model_names(model))
    layouts = {} if example_inputs is None else layouts_in_use(model, *as_batch(example_inputs))
    layouts |= known_layouts(model)
    for name, weight in model.named_parameters() if recipe.calibration else ():
        if statistics := recipe.calibration.layers.get(layer_of(name)):  # type: ignore[union-attr]
            layouts[id(weight)] = statistics.layout
    return plan_weights(recipe, describe_weights(model, layouts, tied))


def plan_weights(recipe: Recipe, weights: Mapping[str, Weight]) -> dict[str, Choice]:
    """The entries of those that are to be quantized, with their statistics."""
    choices = {name: plan_weight(recipe, weight) for name, weight in weights.items()}
    return {name: choice.with_statistics(recipe) for name, choice in choices.items() if choice.scheme}


def describe_weights(
    model: nn.Module, layouts: Mapping[int, WeightLayout], tied: Mapping[str, str] | None = None
) -> dict[str, Weight]:
    """The matrices whose ids are in `layouts`, under each of their names.

    `tied` maps names to the parameters that they will be tied to, for a model that is still being loaded.
    """
    groups = collections.defaultdict(list)
    for name, _ in model.named_parameters(remove_duplicate=False):
        groups[id(model.get_parameter((tied or {}).get(name, name)))].append(name)
    weights: dict[str, Weight] = {}
    for key, tie in groups.items():
        if key in layouts and (weight := model.get_parameter(tie[0])).dim() == 2:
            readers = [
                name for name in tie if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            ]
            layers = [tuple(map(layer_of, some)) for some in (tie, readers)]
            n, k = layouts[key].ordered(weight.shape)
            weights |= dict.fromkeys(tie, Weight(layers[0], layers[1], n, k, weight.dtype, layouts[key]))
    return weights


def known_layouts(model: nn.Module) -> dict[int, WeightLayout]:
    """The layout of each weight of a linear layer or an embedding, by the weight's id."""
    found: dict[int, WeightLayout] = {}
    for module in model.modules():
        layout = WeightLayout.TRANSPOSED if is_conv1d(module) else WeightLayout.PLAIN
        is_table = isinstance(module, nn.Embedding) and module.max_norm is None  # max_norm writes to the table.
        members = ["weight"] if is_conv1d(module) or is_table or isinstance(module, nn.Linear) else []
        if isinstance(module, nn.MultiheadAttention):
            members = ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
        # Under the older weight_norm and under pruning, `weight` is not a parameter at all.
        found |= {id(module._parameters[name]): layout for name in members if module._parameters.get(name) is not None}
    return found
