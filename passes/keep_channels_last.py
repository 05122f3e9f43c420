"""Does the pointwise work between convolutions with the channels last, so that it fuses and nothing is transposed."""

from typing import Any

import torch
from torch import fx
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantpass.graph.convolutions import CHANNELS_LAST, last_order, to_first, to_last
from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import CAST, aten, equal, is_call, same_shape, source, value


def keep_channels_last(unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        if not any(CHANNELS_LAST in given.meta for given in node.all_input_nodes):
            continue
        if _puts_channels_last(node):
            for copy in [user for user in node.users if user.kwargs.get("memory_format") is torch.contiguous_format]:
                copy.replace_input_with(node, source(node).meta[CHANNELS_LAST])
        elif CHANNELS_LAST not in node.meta and _can_move(node):
            with unit.graph.inserting_before(node):
                node.replace_all_uses_with(to_first(unit, _moved(unit, node), like=node))


def _puts_channels_last(node: Any) -> bool:
    return node.target is aten.permute.default and list(node.args[1]) == last_order(value(node).dim())


def _can_move(node: Any) -> bool:
    if node.target is aten.cat.default:
        is_alike = all(value(part).dim() == value(node).dim() for part in node.args[0])
        return is_alike and _has_usual_strides(value(node))
    if not (torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is CAST):
        return False
    if not isinstance(result := value(node), torch.Tensor) or node.target._schema.is_mutable:
        return False
    images = [value(given) for given in node.all_input_nodes if CHANNELS_LAST in given.meta]
    return any(same_shape(each.shape, result.shape) for each in images) and _has_usual_strides(result)


def _has_usual_strides(tensor: torch.Tensor) -> bool:
    """Whether `to_first` can give them back."""
    usual = torch.empty_like(tensor, memory_format=suggest_memory_format(tensor)).stride()
    steps = zip(tensor.shape, tensor.stride(), usual, strict=True)
    return all(equal(size, 1) or statically_known_true(own == other) for size, own, other in steps)


def _moved(unit: Unit, node: Any) -> fx.Node:
    axes = value(node).dim()

    def moved(given: fx.Node) -> fx.Node:
        if not isinstance(value(given), torch.Tensor) or not value(given).dim():
            return given
        if CHANNELS_LAST in given.meta and value(given).dim() == axes:
            return given.meta[CHANNELS_LAST]
        while value(given).dim() < axes:
            given = unit.emit(aten.unsqueeze.default, given, 0)
        return to_last(unit, given)

    args, kwargs = fx.node.map_arg(node.args, moved), fx.node.map_arg(node.kwargs, moved)
    if node.target is aten.cat.default:
        return unit.emit(node.target, args[0], last_order(axes).index((*args, 0)[1] % axes))
    return args[0] if is_call(node, aten.clone.default) else unit.emit(node.target, *args, **kwargs)
