"""Does for an ExportedProgram what `quantize_` does for a model."""

import collections

from torch.export import ExportedProgram

from quantpass import compat, names, stored
from quantpass.choices import choose_among
from quantpass.exporting.tracing import to_aten
from quantpass.patterns.linear import match_linears
from quantpass.patterns.nodes import aten, source, value
from quantpass.recipe import Recipe, check_patterns


def with_stored_weights(exported: ExportedProgram, recipe: Recipe) -> ExportedProgram:
    """A program has no modules to ask, so its graph tells which matrices are layers and which are tables."""
    traced = to_aten(exported)
    targets = traced.graph_signature.inputs_to_parameters
    weights = {node: targets[node.name] for node in traced.graph.find_nodes(op="placeholder") if node.name in targets}
    orientations: dict[str, bool] = {}
    for linear in match_linears(traced.graph, weights):
        if linear.window is not None and (transposed := linear.window.orientation(value(linear.root))) is not None:
            orientations.setdefault(weights[linear.root], transposed)
    tables = {
        weights.get(source(node), "")
        for node in traced.graph.find_nodes(op="call_function", target=aten.embedding.default)
    }

    model, holders = exported.module(), collections.defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        holders[weight.device, names.graph_input(weight).data_ptr(), weight.shape, weight.stride()].append(name)
    for tie in holders.values():
        stored.assign(model, tie, model.get_parameter(tie[0]))
    check_patterns(recipe, names.model_names(model))
    uses = dict.fromkeys(tables, False) | orientations  # A stored weight's parts have other names, and drop out.
    found = {id(model.get_parameter(name)): flag for name, flag in uses.items() if name in exported.state_dict}
    stored.store(model, choose_among(model, recipe, found, is_table=lambda name: name in tables - orientations.keys()))
    state = {**exported.state_dict, **dict(model.named_parameters(remove_duplicate=False))}
    return compat.changed_program(exported, state=state)
