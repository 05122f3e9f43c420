"""On the CPU, gives our kernels the convolutions that stay in float beside quantized ones, so that one chain has them all."""

from typing import Any

import torch
from torch import fx

from quantpass.core.formats import FLOATS
from quantpass.graph.convolutions import last_order
from quantpass.graph.unit import Unit
from quantpass.patterns.convolution import Filters
from quantpass.patterns.images import has_channels_last
from quantpass.patterns.nodes import aten, value
from quantpass.plan import FEW_CHANNELS, TOO_SMALL
from quantpass.runtime.image_ops import CONVOLVE, FLOAT, filter_padding

# A group with fewer filters than this would leave most of a tile empty.
_LEAST_FILTERS = 16


def adopt_convolutions(unit: Unit) -> None:
    for linear, choice in unit.decisions if unit.calls(CONVOLVE) else ():
        node, filters = linear.node, linear.filters
        if filters is None or choice.reason not in (FEW_CHANNELS, TOO_SMALL) or not node.users:
            continue
        n = filters.shape[0] // filters.groups
        suits = filters.groups == 1 or n >= _LEAST_FILTERS or (n, filters.shape[1]) == (1, 1)
        if suits and value(node).is_cpu and value(node).dtype in FLOATS:
            with unit.graph.inserting_before(node):
                node.replace_all_uses_with(_adopted(unit, node, filters))


def _adopted(unit: Unit, node: Any, filters: Filters) -> fx.Node:
    (x, weight, bias), n, result = node.args[:3], filters.shape[0], value(node)
    matrix = unit.emit(aten.permute.default, unit.cast(weight, torch.float32), last_order(result.dim()))
    matrix = unit.emit(aten.reshape.default, matrix, [n, -1])
    matrix = unit.emit(aten.constant_pad_nd.default, matrix, filter_padding(value(matrix).shape[1]))
    with result.fake_mode:
        scales = unit.emit(aten.full.default, [n], 1, dtype=torch.float32, device=result.device)
    layer = matrix, scales, bias and unit.cast(bias, torch.float32), None, None
    settings = n, filters.groups, filters.geometry.encode(), FLOAT, FLOAT, False, "none"
    return unit.emit(CONVOLVE, x, *layer, *settings, result.dtype, bool(has_channels_last(node)))
