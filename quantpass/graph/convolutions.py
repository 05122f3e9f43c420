"""Writes a convolution with our ops. The CPU has one for the whole layer, and a GEMM takes the channels last."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format

from quantpass.core.formats import Format
from quantpass.core.numerics import QuantizedWeight
from quantpass.graph.unit import Unit
from quantpass.lowering import DEVICES
from quantpass.patterns.convolution import Filters
from quantpass.patterns.images import has_channels_last
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import aten, value
from quantpass.recipe import Scheme
from quantpass.runtime import image_ops, layers

# The key in a node's `meta` for the node that has the same values with the channels last.
CHANNELS_LAST = "channels_last"


def convolved(unit: Unit, linear: Linear, weight: Sequence[Any], bias: Any, scheme: Scheme, rows: Format) -> fx.Node:
    assert isinstance(linear.weight, Filters)
    geometry, groups, layout, result = (
        linear.weight.geometry,
        linear.weight.groups,
        linear.weight.layout,
        value(linear.node),
    )
    if DEVICES[result.device.type].convolves and image_ops.takes(geometry, layout):
        layer = QuantizedWeight(*weight), bias and unit.cast(bias, torch.float32), result.shape[1], groups
        given = image_ops.layer_arguments(*layer, scheme, rows, geometry, layout).values()
        return unit.emit(image_ops.CONVOLVE, linear.input, *given, result.dtype, bool(has_channels_last(linear.node)))
    multiply = functools.partial(layers.linear, scheme=scheme, rows=rows)

    def convolve(images: Tensor, bias: Tensor | None, *parts: Any) -> Tensor:
        return layers.convolution(images, QuantizedWeight(*parts), bias, geometry, groups, layout, multiply)

    images = unit.emit(aten.clone.default, to_last(unit, linear.input), memory_format=torch.contiguous_format)
    return to_first(unit, unit.inline(convolve, images, bias, *weight), like=linear.node)


def last_order(axes: int) -> list[int]:
    return [0, *range(2, axes), 1]


def to_last(unit: Unit, node: fx.Node) -> fx.Node:
    return unit.emit(aten.permute.default, node, last_order(value(node).dim()))


def to_first(unit: Unit, node: fx.Node, like: fx.Node) -> fx.Node:
    """With the strides of `like`, which later views count on. Inductor makes the copy only where one is needed."""
    last = value(node).dim() - 1
    result = unit.emit(aten.permute.default, node, [0, last, *range(1, last)])
    result = unit.emit(aten.clone.default, result, memory_format=suggest_memory_format(value(like)))
    result.meta[CHANNELS_LAST] = node
    return result
