"""A matmul operand that is a fixed matrix cut from a graph input."""

import dataclasses
from typing import Any

import torch
from torch import fx

from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.patterns.nodes import aten, constant, equal, is_call, is_float_cast, is_view, source, value


@dataclasses.dataclass(frozen=True)
class WeightView:
    """A weight as a strided view of a tensor. Any chain of views and casts comes down to one.

    This class is a linear layer's [N, K] matrix. `Experts` and `Filters` have more axes.
    """

    view: tuple[int, ...]  # the sizes, the strides and the offset
    layout: WeightLayout = WeightLayout.PLAIN
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view[: len(self.view) // 2]

    @property
    def sizes(self) -> tuple[int, int]:
        """N and K of the matrix that a row of the input meets."""
        return self.layout.sizes(self.shape)

    def is_all_of(self, stored: torch.Tensor) -> bool:
        """Whether it is all of a stored weight's dequantized matrix. The stride of a size of one means nothing."""
        n, k, down, across, offset = self.view
        return (n, k, offset) == (*stored.shape, 0) and (n == 1 or down == k) and (k == 1 or across == 1)

    def layout_in(self, parameter: torch.Tensor) -> WeightLayout | None:
        """The parameter's layout, if this view takes whole rows of it."""
        n, k, down, across, _ = self.view
        for layout in MATRICES if parameter.dim() == 2 else ():
            (_, width), strides = layout.ordered(parameter.shape), layout.ordered(parameter.stride())
            if equal(width, k) and equal(strides[1], across) and (n == 1 or equal(strides[0], down)):
                return layout
        return None

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        """The layer's input, with the axis that meets a row of weights last."""
        return x

    @property
    def rows_key(self) -> Any:
        """Equal for layers that find the same rows in one input. It is None for a linear layer."""
        return None

    @property
    def uses(self) -> int:
        """The multiply-adds for each element of `rows`."""
        return self.sizes[0]


def view_chain(operand: fx.Node) -> list[fx.Node]:
    """The nodes from the tensor whose values the operand holds, down to the operand."""
    chain = [operand]
    while is_view(chain[0]) or _is_copy(chain[0]):
        chain.insert(0, source(chain[0]))
    return chain


def match_matrix(chain: list[fx.Node], k_axis: int) -> WeightView | str:
    """The matrix whose columns run along `k_axis` of the operand, or why there is none."""
    if (matrix := without_copies(chain)) is None:
        return "the weight is rearranged by a copy"
    if matrix.dim() == 3 and not (equal(matrix.shape[0], 1) or equal(matrix.stride(0), 0)):
        return "a batch of different weights"
    n_axis, offset = -3 - k_axis, matrix.storage_offset() - value(chain[0]).storage_offset()
    sizes = (matrix.shape[n_axis], matrix.shape[k_axis], matrix.stride(n_axis), matrix.stride(k_axis), offset)
    numbers: Any = tuple(map(constant, sizes))
    return "the slice of the weight depends on the input" if None in numbers else WeightView(numbers)


def view_of(view: torch.Tensor, root: torch.Tensor) -> tuple[int, ...] | None:
    """A view's sizes, strides and offset, if they are constants. The stride of a size of one is given as 0."""
    strides = [0 if equal(size, 1) else step for size, step in zip(view.shape, view.stride(), strict=True)]
    numbers: Any = tuple(map(constant, (*view.shape, *strides, view.storage_offset() - root.storage_offset())))
    return None if None in numbers else numbers


def _is_copy(node: fx.Node) -> bool:
    return is_float_cast(node) or is_call(node, aten.clone.default)


def without_copies(chain: list[fx.Node]) -> torch.Tensor | None:
    """The operand as a view of the root. Casts drop out, so codes come from the most precise values."""
    if not any(map(_is_copy, chain)):
        return value(chain[-1])
    result, copied = value(chain[0]), False
    for node in chain[1:]:
        if _is_copy(node):
            copied = True
        elif not copied:
            result = value(node)
        elif node.target is aten.as_strided.default:
            return None
        else:
            args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), value)
            view: Any = aten.view.default if node.target is aten.reshape.default else node.target
            try:
                result = view(result, *args, **kwargs)
            except (RuntimeError, ValueError):  # The view was possible only on the copy's strides.
                return None
    return result
