"""A convolution by filters that are a fixed view of a weight."""

import dataclasses
import math
from typing import Any

from torch import Tensor, fx

from quantpass.core.geometry import Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.patterns.nodes import is_call, same_shape, value
from quantpass.patterns.weight import WeightView, view_of, without_copies
from quantpass.runtime import ops


@dataclasses.dataclass(frozen=True)
class Filters(WeightView):
    geometry: Geometry = dataclasses.field(kw_only=True)

    @property
    def overlap(self) -> bool:
        """If windows overlap, a row is a pixel. Otherwise it is a whole window."""
        return self.layout is WeightLayout.FILTERS

    def is_all_of(self, stored: Tensor) -> bool:
        is_sized = same_shape(self.sizes, stored.shape)
        return is_sized and view_of(self.layout.parameter(stored, self.shape), stored) == self.view

    def layout_in(self, parameter: Tensor) -> WeightLayout | None:
        return self.layout if view_of(parameter, parameter) == self.view else None

    def rows(self, x: Tensor) -> Tensor:
        images = x.unflatten(1, (self.groups, -1)).flatten(0, 1).movedim(1, -1)
        return images if self.overlap else self.geometry.patches(images)

    @property
    def rows_key(self) -> Any:
        return self.groups, self.overlap or self.geometry

    @property
    def uses(self) -> int:
        windows = math.prod(axis.taps / axis.stride for axis in self.geometry.axes) if self.overlap else 1
        return math.ceil(windows * self.shape[0] / self.groups)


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
    geometry = Geometry.of(view[2 : filters.dim()], *settings)
    for layout in (geometry.layout, WeightLayout.FILTERS):
        found = Filters(view, layout, groups, geometry=geometry)
        if not is_call(chain[0], ops.DEQUANTIZE) or found.is_all_of(base):
            return found
    return "the weight is stored for another kind of layer"
