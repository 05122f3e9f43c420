"""Finds the model's tensors among a Dynamo graph's inputs.

Dynamo reuses one graph for blocks that look alike to it. So each fact that the passes rely on gets a guard here.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from quantpass.choices import SKIPPED
from quantpass.compiler import names
from quantpass.core import dynamo
from quantpass.errors import OptionError
from quantpass.graph.origins import Origin
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, needed_settings, scheme_for, uses_gptq
from quantpass.sharding.fsdp import is_managed, is_sharded, local
from quantpass.statistics import LayerStatistics
from quantpass.tensor import QuantizedTensor

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\[['\"](.*?)['\"]\]")


def describe_inputs(module: fx.GraphModule, inputs: Sequence[Any], recipe: Recipe) -> dict[int, Origin]:
    """The origin of each input that belongs to the model, by position."""
    if any(parameter.dim() >= 2 for parameter in module.parameters()):
        raise OptionError(
            "Dynamo made the weights constants of the graph, which hides them from quantpass. Turn off Inductor's "
            "freezing (or unset TORCHINDUCTOR_FREEZING), and leave Dynamo's inline_inbuilt_nn_modules on."
        )
    names.forget_names()
    nodes, origins, is_rooted = module.graph.find_nodes(op="placeholder"), {}, False
    for position, (node, tensor) in enumerate(zip(nodes, inputs, strict=True)):
        source = dynamo.input_source(node)
        expression = source.name if source is not None else node.name
        is_parameter = isinstance(tensor, nn.Parameter | QuantizedTensor | OffloadedTensor)
        if not is_parameter and not (isinstance(tensor, Tensor) and "._buffers[" in expression):
            continue
        path = ".".join(_MEMBER.findall(expression)) or re.findall(r"\w+", expression)[-1]
        kind: Any = _parameter_kind(source, expression, tensor) if is_parameter else "buffer"
        is_split = is_sharded(tensor) and type(local(tensor)) is Tensor
        origin = origins[position] = Origin(kind, path, names.full_names(tensor), is_split=is_split)
        if (recipe.skip or recipe.overrides or recipe.calibration) and is_parameter and origin.names:
            if path not in origin.names:
                _guard_treatment(source, origin.names, recipe)
            elif not is_rooted:
                _guard_root(source, origin.names)
                is_rooted = True
    return _with_shared_scaling(origins, [dynamo.input_source(node) for node in nodes], inputs, recipe)


def _parameter_kind(source: Any, expression: str, weight: Tensor) -> Any:
    owner, found, member = expression.rpartition("._parameters[")
    layer = dynamo.source_value(owner) if found else None
    if isinstance(layer, nn.Module) and weight.dim() >= 2 and not isinstance(weight, QuantizedTensor):
        _guard_skips(dynamo.source_named(source, owner), layer)
    if member[1:-2] in getattr(layer, SKIPPED, ()):
        return "skipped"
    return "sharded" if is_managed(layer) and type(local(weight)) in (nn.Parameter, Tensor) else "parameter"


def _with_shared_scaling(
    origins: dict[int, Origin], sources: Sequence[Any], inputs: Sequence[Any], recipe: Recipe
) -> dict[int, Origin]:
    """Marks the weights that have the same calibrated vectors, so that their input is quantized once for all."""

    def key(weight: Any) -> Hashable:
        if isinstance(weight, QuantizedTensor):
            return weight.input_key()
        return (found := names.calibrated_layer(weight, recipe)) and found[1].input

    def alike(*weights: Any) -> bool:
        return len(set(map(key, weights))) == 1

    groups = collections.defaultdict(list)
    for position, origin in origins.items():
        if origin.kind == "parameter" and sources[position] is not None:
            groups[key(inputs[position])].append(position)
    for found, positions in groups.items():
        if found is None or len(positions) < 2:
            continue
        # A graph of the whole model needs no guard for float weights: their names give their statistics.
        if isinstance(found, bytes) or not all(origins[each].path in origins[each].names for each in positions):
            dynamo.add_joint_guard(
                [sources[each] for each in positions], alike, "quantpass: these layers scale their input alike"
            )
        for position in positions:
            origins[position] = dataclasses.replace(origins[position], scales_input_like=positions[0])
    return origins


def _guard_skips(source: Any, layer: nn.Module) -> None:
    """To Dynamo, a float weight that `quantize_` skipped looks like any other."""
    if (skipped := vars(layer).get(SKIPPED)) is None:
        dynamo.guard_absence(source, SKIPPED)
    else:
        dynamo.add_guard(source, lambda other: vars(other).get(SKIPPED) == skipped, "quantpass: the same are skipped")


def _guard_root(source: Any, known: tuple[str, ...]) -> None:
    """A block that was compiled alone needs another graph inside a model, where its weights have other names."""
    dynamo.add_guard(source, lambda weight: names.full_names(weight) in (known, ()), f"quantpass: it is {known[0]}")


def _guard_treatment(source: Any, known: tuple[str, ...], recipe: Recipe) -> None:
    """Two instances of a submodule may share a graph only if the recipe treats their weights alike."""

    @functools.cache
    def treatments(tied: tuple[str, ...]) -> list[Any]:
        return [_treatment(recipe, layer_of(name)) for name in tied]

    def holds(weight: Tensor) -> bool:
        return treatments(names.full_names(weight) or known) == treatments(known)

    dynamo.add_guard(source, holds, f"quantpass: the recipe treats {source.name} like {known[0]}")


def _treatment(recipe: Recipe, layer: str) -> Any:
    """All that a graph takes from the recipe for a layer."""
    needed = needed_settings(recipe, layer)
    found = recipe.calibration.layers.get(layer, "unknown") if needed and recipe.calibration else None
    has = (found.input.pre_scale is None, found.input.settings) if isinstance(found, LayerStatistics) else found
    return scheme_for(recipe, layer), needed, has, uses_gptq(recipe, layer)
