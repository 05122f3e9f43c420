"""On the CPU, gives our kernels the float convolutions beside quantized ones, so that one chain has them all."""

import math
from typing import Any

import torch
from torch import fx

from quantpass.core.formats import BY_NAME, FLOATS
from quantpass.graph.unit import Unit
from quantpass.lowering import cpu
from quantpass.patterns.convolution import Filters
from quantpass.patterns.images import has_channels_last, match_step
from quantpass.patterns.nodes import aten, equal, value
from quantpass.plan import FEW_CHANNELS, TOO_SMALL, Weight, plan_weight
from quantpass.runtime.image_ops import BF16, CONVOLVE, FP32, filter_matrix

# A group with fewer filters than this would leave most of a tile empty.
_LEAST_FILTERS = 16


def adopt_convolutions(unit: Unit) -> None:
    quantized = [match_step(node).arguments for node in unit.calls(CONVOLVE)]  # type: ignore[union-attr]
    if not quantized:
        return
    # Beside layers that round their inputs to eight bits, the error of bf16 is small.
    may_round = all(BY_NAME[given["rows"]].has_scales for given in quantized) and cpu.multiplies_bf16()
    for linear, choice in unit.decisions:
        node, filters = linear.node, linear.weight
        if not isinstance(filters, Filters) or choice.scheme is not None or not node.users:
            continue
        if unit.exported_by is not None:  # There the passes take every float weight as skipped.
            names, shape = [choice.layer], filters.shape
            weight = Weight.of(names, names, shape, value(node).dtype, filters.layout, filters.groups)
            choice = plan_weight(unit.exported_by, weight)
        n = filters.shape[0] // filters.groups
        suits = filters.groups == 1 or n >= _LEAST_FILTERS or (n, filters.shape[1]) == (1, 1)
        if suits and choice.reason in (FEW_CHANNELS, TOO_SMALL) and value(node).is_cpu and value(node).dtype in FLOATS:
            with unit.graph.inserting_before(node):
                node.replace_all_uses_with(_adopted(unit, node, filters, may_round))


def _adopted(unit: Unit, node: Any, filters: Filters, may_round: bool) -> fx.Node:
    (x, weight, bias), n, result = node.args[:3], filters.shape[0], value(node)
    is_heavy = filters.groups == 1 and filters.shape[1] > 1 and not equal(math.prod(result.shape[2:]), 1)
    format = BF16 if may_round and is_heavy else FP32
    matrix = filter_matrix(unit.cast(weight, BY_NAME[format].storage), filters.shape, format, unit.emit)
    with result.fake_mode:
        scales = unit.emit(aten.full.default, [n], 1, dtype=torch.float32, device=result.device)
    layer = matrix, scales, bias and unit.cast(bias, torch.float32), None, None
    settings = n, filters.groups, filters.geometry.encode(), format, format, False, "none"
    return unit.emit(CONVOLVE, x, *layer, *settings, result.dtype, bool(has_channels_last(node)))
