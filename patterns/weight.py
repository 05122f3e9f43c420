"""A matmul operand that is a fixed matrix cut from a graph input."""

from typing import Any, NamedTuple

import torch
from torch import fx

from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.patterns.nodes import aten, constant, equal, is_call, is_float_cast, is_view, source, value


class Window(NamedTuple):
    """An [n, k] matrix within a tensor. Any chain of views comes down to one of these."""

    n: int
    k: int
    row_stride: int
    column_stride: int
    offset: int

    def is_whole(self, n: int, k: int) -> bool:
        """Whether this is all of a row-major [n, k] tensor. The stride of a size of one means nothing."""
        along_rows = (n == 1 or self.row_stride == k) and (k == 1 or self.column_stride == 1)
        return (self.n, self.k, self.offset) == (n, k, 0) and along_rows

    def layout_in(self, parameter: torch.Tensor) -> WeightLayout | None:
        """The parameter's layout, if this window takes whole rows of it."""
        for layout in MATRICES if parameter.dim() == 2 else ():
            (_, k), (down, across) = layout.ordered(parameter.shape), layout.ordered(parameter.stride())
            if equal(k, self.k) and equal(across, self.column_stride) and (self.n == 1 or equal(down, self.row_stride)):
                return layout
        return None


def view_chain(operand: fx.Node) -> list[fx.Node]:
    """The nodes from the tensor whose values the operand holds, down to the operand."""
    chain = [operand]
    while is_view(chain[0]) or _is_copy(chain[0]):
        chain.insert(0, source(chain[0]))
    return chain


def match_window(chain: list[fx.Node], k_axis: int) -> Window | str:
    """The window whose columns run along `k_axis` of the operand, or why there is none."""
    if (matrix := without_copies(chain)) is None:
        return "the weight is rearranged by a copy"
    if matrix.dim() == 3 and not (equal(matrix.shape[0], 1) or equal(matrix.stride(0), 0)):
        return "a batch of different weights"
    return window_of(matrix, value(chain[0]), k_axis) or "the slice of the weight depends on the input"


def window_of(matrix: torch.Tensor, root: torch.Tensor, k_axis: int) -> Window | None:
    """Of a view's last two axes, if their sizes are constants."""
    n_axis = -3 - k_axis
    sizes = (matrix.shape[n_axis], matrix.shape[k_axis], matrix.stride(n_axis), matrix.stride(k_axis))
    numbers: list[Any] = [constant(size) for size in (*sizes, matrix.storage_offset() - root.storage_offset())]
    return None if None in numbers else Window(*numbers)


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
