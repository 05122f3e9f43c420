"""Which part of a stored weight a strided view shows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.core.numerics import BLOCK, QuantizedWeight, padded


class Slice(NamedTuple):
    """Rows of the codes, and a run of their columns that splits no rotation block."""

    rows: range
    columns: range
    layout: WeightLayout  # how the view shows them

    def of(self, weight: QuantizedWeight, k: int) -> QuantizedWeight:
        codes, scales, pre_scale, mean, *others = weight
        if self.rows != range(codes.shape[0]):
            rows = slice(self.rows.start, self.rows.stop, self.rows.step)
            codes, scales = codes[rows], scales[rows]
        if self.columns != range(k):
            start, stop = self.columns.start, self.columns.stop
            codes = codes[:, start : padded(stop)]
            pre_scale, mean = (None if vector is None else vector[start:stop] for vector in (pre_scale, mean))
        return QuantizedWeight(codes, scales, pre_scale, mean, *others)


def find_slice(
    shape: Sequence[Any], stride: Sequence[Any], offset: Any, whole: Sequence[int], layout: WeightLayout
) -> Slice | None:
    """The slice behind a view of a contiguous weight of the shape `whole`, if the view is one.

    Leading axes that only repeat the matrix are ignored.
    """
    if len(shape) < 2 or any(step != 0 and size != 1 for size, step in zip(shape[:-2], stride, strict=False)):
        return None
    numbers, (n, k) = (*shape[-2:], *stride[-2:]), layout.sizes(whole)
    if layout is WeightLayout.FILTERS or not all(type(number) is int for number in (*numbers, offset, n)) or not n:
        return None
    if layout is not WeightLayout.TRANSPOSED_EXPERTS:
        return _find(*numbers, offset, n, k, layout.is_transposed)
    n = whole[2]
    expert, offset = divmod(offset, n * k)
    if (found := _find(*numbers, offset, n, k, True)) is None or found.columns.stop > k:
        return None
    return found._replace(rows=range(expert * n + found.rows.start, expert * n + found.rows.stop, found.rows.step))


@functools.lru_cache(maxsize=4096)
def _find(
    height: int, width: int, down: int, across: int, offset: int, n: int, k: int, transposed: bool
) -> Slice | None:
    line = n if transposed else k
    top, left = divmod(offset, line)
    for swapped, (lines, length, step, unit) in enumerate(
        [(height, width, down, across), (width, height, across, down)]
    ):
        step, unit = step if lines != 1 else line, unit if length != 1 else 1
        if min(lines, length, step, unit) < 1 or step % line or left + (length - 1) * unit >= line:
            continue
        outer = range(top, top + (lines - 1) * (step // line) + 1, step // line)
        inner = range(left, left + (length - 1) * unit + 1, unit)
        rows, columns = (inner, outer) if transposed else (outer, inner)
        if columns.step == 1 and columns.start % BLOCK == 0 and (columns.stop == k or columns.stop % BLOCK == 0):
            return Slice(rows, columns, MATRICES[swapped != transposed])
    return None
