"""Does for an ExportedProgram what `quantize_` does for a model."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from quantpass import stored
from quantpass.core import compat
from quantpass.core.layouts import WeightLayout
from quantpass.exporting.tracing import to_aten
from quantpass.graph.origins import Origin
from quantpass.model.planning import plan_weights
from quantpass.offloading.tensor import graph_input
from quantpass.patterns.linear import match_linears
from quantpass.patterns.nodes import aten, source, value
from quantpass.plan import Weight, layer_of
from quantpass.recipe import Recipe
from quantpass.tensor import from_float


def with_stored_weights(exported: ExportedProgram, recipe: Recipe, settled: Collection[str]) -> ExportedProgram:
    """A program whose float weights are quantized by the plan, except for those named in `settled`."""
    state: dict[str, Any] = dict(exported.state_dict)
    ties = collections.defaultdict(list)
    for name in exported.graph_signature.parameters:
        if (weight := state[name]).dim() >= 2 and name not in settled:
            ties[weight.device, graph_input(weight).data_ptr(), weight.shape, weight.stride()].append(name)
    weights = _used_weights(to_aten(exported), state, ties.values()) if ties else {}
    for name, choice in plan_weights(recipe, weights).items():
        stored.check_weight(name, state[name], choice)
        quantized = nn.Parameter(from_float(state[name], choice), requires_grad=False)
        state |= next(dict.fromkeys(tie, quantized) for tie in ties.values() if name in tie)
    return compat.changed_program(exported, state=state)


def _used_weights(
    program: ExportedProgram, state: Mapping[str, Tensor], ties: Iterable[list[str]]
) -> dict[str, Weight]:
    """By their first names. A program has no modules to ask, so its graph tells layers from embedding tables."""
    by_name, targets = {name: tuple(tie) for tie in ties for name in tie}, program.graph_signature.inputs_to_parameters
    inputs = {node: targets.get(node.name) for node in program.graph.find_nodes(op="placeholder")}
    written = {spec.target for spec in program.graph_signature.output_specs}  # such as a table under max_norm
    tied = {node: by_name[name] for node, name in inputs.items() if name in by_name and name not in written}
    layouts, readers = dict[tuple[str, ...], WeightLayout](), collections.defaultdict(list)
    groups: dict[tuple[str, ...], int] = collections.defaultdict(lambda: 1)
    for linear in match_linears(program.graph, tied):
        if linear.weight and (layout := linear.layout_in(value(linear.root))):
            layouts.setdefault(tie := tied[linear.root], layout)
            groups[tie] = linear.weight.groups
            readers[tie].append(Origin("parameter", tie[0], tie).layer(linear.node))
    for node in program.graph.find_nodes(op="call_function", target=aten.embedding.default):
        if source(node) in tied:
            layouts.setdefault(tied[source(node)], WeightLayout.PLAIN)
    weights = {}
    for tie, layout in layouts.items():
        weight = state[tie[0]]
        weights[tie[0]] = Weight.of(map(layer_of, tie), readers[tie], weight.shape, weight.dtype, layout, groups[tie])
    return weights
