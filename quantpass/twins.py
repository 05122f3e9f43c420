"""Finds the weights of a graph that scale their input alike, so that it can be quantized once for all."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from torch import fx

from quantpass import compat, names
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor


def with_twins(module: fx.GraphModule, given: Mapping[int, names.Origin], recipe: Recipe) -> dict[int, names.Origin]:
    """Each weight brings its own vectors, and blocks can share a graph. So a guard keeps twins equal."""

    def key(weight: Any) -> Hashable:
        if isinstance(weight, QuantizedTensor):
            return weight.input_key()
        layers = {} if recipe.calibration is None else recipe.calibration.layers
        found = [layers.get(names.layer_of(name)) for name in names.full_names(weight)] if layers else []
        return next((statistics.input for statistics in found if statistics is not None), None)

    def alike(*weights: Any) -> bool:
        return len(set(map(key, weights))) == 1

    origins, classes = dict(given), collections.defaultdict(list)
    inputs = [compat.input_source(node) for node in module.graph.find_nodes(op="placeholder")]
    for position, origin in origins.items():
        if origin.kind == "parameter" and inputs[position] is not None:
            classes[key(compat.source_value(inputs[position].name))].append(position)
    for found, positions in classes.items():
        if found is None or len(positions) < 2:
            continue
        # In the whole model's graph, names alone decide a float weight's statistics, and cannot change.
        if isinstance(found, bytes) or not all(origins[each].path in origins[each].names for each in positions):
            sources = [inputs[position] for position in positions]
            compat.add_joint_guard(sources, alike, "quantpass: these layers scale their input alike")
        for position in positions:
            origins[position] = dataclasses.replace(origins[position], twin=positions[0])
    return origins
