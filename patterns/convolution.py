"""A convolution by filters that are a fixed view of a weight."""

from typing import Any, NamedTuple

from torch import fx

from quantpass.core.geometry import Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.patterns.nodes import is_call, same_shape, value
from quantpass.patterns.weight import view_of, without_copies
from quantpass.runtime import ops


class Filters(NamedTuple):
    geometry: Geometry
    groups: int
    layout: WeightLayout
    view: tuple[int, ...]  # within their base

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view[: len(self.view) // 2]


def match_filters(node: Any, chain: list[fx.Node]) -> Filters | str:
    """The filters at the end of `chain`, or why the kernels cannot take them."""
    *settings, transposed, _, groups = node.args[3:]
    if transposed:
        return "a transposed convolution"
    if (filters := without_copies(chain)) is None:
        return "the weight is rearranged by a copy"
    base, is_fixed = value(chain[0]), not any(isinstance(n, fx.Node) for each in (*settings, [groups]) for n in each)
    if (view := view_of(filters, base)) is None or not is_fixed:
        return "the convolution's settings depend on the input"
    shape = view[: filters.dim()]
    geometry = Geometry.of(shape[2:], *settings)
    if not is_call(chain[0], ops.DEQUANTIZE):
        return Filters(geometry, groups, geometry.layout, view)
    for layout in (geometry.layout, WeightLayout.FILTERS):
        if same_shape(layout.sizes(shape), base.shape) and view_of(layout.parameter(base, shape), base) == view:
            return Filters(geometry, groups, layout, view)
    return "the weight is stored for another kind of layer"
