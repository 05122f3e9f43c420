"""Describes a model's weights to the plan."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import nn

from quantpass.choices import Choice
from quantpass.compiler import names
from quantpass.core.batches import as_batch
from quantpass.core.geometry import Geometry
from quantpass.core.layouts import MATRICES, STACKS, WeightLayout
from quantpass.core.libraries import is_conv1d, is_experts
from quantpass.explaining import layouts_in_use
from quantpass.plan import Weight, layer_of, plan_weight
from quantpass.recipe import Recipe, check_patterns

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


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
    """The weights whose ids are in `layouts`, under each of their names.

    `tied` maps names to the parameters that they will be tied to, for a model that is still being loaded.
    """
    ties = collections.defaultdict(list)
    for name, _ in model.named_parameters(remove_duplicate=False):
        ties[id(model.get_parameter((tied or {}).get(name, name)))].append(name)
    weights: dict[str, Weight] = {}
    for key, tie in ties.items():
        if key in layouts and layouts[key].fits((weight := model.get_parameter(tie[0])).shape):
            readers = [
                name for name in tie if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            ]
            layers = map(layer_of, tie), map(layer_of, readers)
            owner = model.get_submodule(tie[0].rpartition(".")[0])
            groups = owner.groups if isinstance(owner, _CONVOLUTIONS) else 1
            weights |= dict.fromkeys(tie, Weight.of(*layers, weight.shape, weight.dtype, layouts[key], groups))
    return weights


def known_layouts(model: nn.Module) -> dict[int, WeightLayout]:
    """The layout of each weight of a module that we know, by the weight's id."""
    found: dict[int, WeightLayout] = {}
    for module in model.modules():
        layout, members = _members(module)
        # Under the older weight_norm and under pruning, `weight` is not a parameter at all.
        found |= {id(module._parameters[name]): layout for name in members if module._parameters.get(name) is not None}
    return found


def _members(module: Any) -> tuple[WeightLayout, list[str]]:
    if isinstance(module, _CONVOLUTIONS):
        # torch pads the input first in any other mode. "same" pads just where windows overlap anyway.
        padding: Any = module.padding if module.padding_mode == "zeros" and not isinstance(module.padding, str) else [0]
        return Geometry.of(module.kernel_size, module.stride, padding, module.dilation).layout, ["weight"]
    if is_experts(module):
        return STACKS[module.is_transposed], [
            name for name, stack in module.named_parameters(recurse=False) if stack.dim() == 3
        ]
    if isinstance(module, nn.MultiheadAttention):
        return WeightLayout.PLAIN, ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
    is_table = isinstance(module, nn.Embedding) and module.max_norm is None  # max_norm writes to the table.
    return MATRICES[is_conv1d(module)], ["weight"] * (is_conv1d(module) or is_table or isinstance(module, nn.Linear))
