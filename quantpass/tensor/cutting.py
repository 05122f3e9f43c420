"""Cuts a stored weight along an axis into weights of their own, and joins those again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantpass.core.formats import Format, Grouped
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import BLOCK, padded
from quantpass.errors import ShardingError
from quantpass.tensor import rerounding
from quantpass.tensor.contents import Contents

# For each axis of the float weight, the indices that a piece has, or None for all.
Places = Sequence[Tensor | None]


def check(name: str, whole: Contents, places: Places) -> None:
    """Raises unless `cut` can make that piece."""
    if any(each is not None and not len(each) for each in places):
        raise ShardingError(f"{name} is too small to give every rank a part. Use fewer ranks, or skip this layer.")
    if (columns := _columns(whole, places)) is None:
        return
    unit = max(BLOCK, getattr(whole.scheme.format, "group", 0))
    if not (whole.layout.is_matrix or whole.layout.is_stack) or whole.parts.order is not None:
        raise ShardingError(f"The inputs of {name} cannot be split. Split its outputs, or leave it out of the plan.")
    runs = (columns[::unit, None] // unit * unit + torch.arange(unit)).flatten()
    if not torch.equal(runs[runs < whole.k], columns):
        raise ShardingError(
            f"A rank would get {len(columns)} of the {whole.k} inputs of {name}, and they can be split only at "
            f"multiples of {unit}. Use a number of ranks that divides them so, or add the layer to the recipe's skip."
        )


def cut(whole: Contents, places: Places) -> Contents:
    """It shares no memory with `whole`, and reads only its own rows."""
    rows, columns, parts = _rows(whole, places), _columns(whole, places), whole.parts
    parts = parts._replace(codes=parts.codes[rows], scales=parts.scales[rows])
    if columns is not None:
        format = whole.scheme.format
        pieces = [piece[:, _spots(columns, unit)] for piece, unit in _by_column(parts.codes, format)]
        pre_scale, mean = (None if vector is None else vector[columns] for vector in (parts.pre_scale, parts.mean))
        parts = parts._replace(codes=_from_columns(pieces, format), pre_scale=pre_scale, mean=mean)
    shape = [size if each is None else len(each) for size, each in zip(whole.shape, places, strict=True)]
    return Contents.of(parts.each(Tensor.clone), shape, whole.scheme, whole.layout)


def joined(pieces: Sequence[tuple[Contents, Places]], shape: Sequence[int]) -> Contents:
    """The inverse of `cut`, given pieces that cover the weight. Pieces that were changed since are rounded again."""
    if len({piece.scheme for piece, _ in pieces}) > 1:
        pieces = [(rerounding.widened(piece), places) for piece, places in pieces]
    whole = _joined_codes(pieces, shape)
    pairs = (
        pair for piece, places in pieces for pair in zip(cut(whole, places).parts[1:], piece.parts[1:], strict=True)
    )
    if all(own is None or shared is None or torch.equal(shared, own) for shared, own in pairs):
        return whole
    values = torch.empty(tuple(shape), dtype=torch.float32)
    for piece, places in pieces:
        values[torch.meshgrid(_indices(shape, places), indexing="ij")] = piece.values()
    return rerounding.requantized(whole, values, rerounding.wider(whole.scheme))


def _joined_codes(pieces: Sequence[tuple[Contents, Places]], shape: Sequence[int]) -> Contents:
    first, format = pieces[0][0], pieces[0][0].scheme.format
    n, k = first.layout.sizes(shape)
    pre_scale, mean = (None if vector is None else vector.new_empty(k) for vector in first.parts[2:4])
    codes, scales = first.parts.codes.new_zeros(n, format.width(padded(k))), first.parts.scales.new_empty(n)
    parts = first.parts._replace(codes=codes, scales=scales, pre_scale=pre_scale, mean=mean)
    whole, targets = Contents.of(parts, shape, first.scheme, first.layout), _by_column(codes, format)
    for piece, places in pieces:
        rows, columns = _rows(whole, places), _columns(whole, places)
        columns = torch.arange(k) if columns is None else columns
        scales[rows] = piece.parts.scales
        for (target, unit), (source, _) in zip(targets, _by_column(piece.parts.codes, format), strict=True):
            target[rows[:, None], _spots(columns, unit)] = source
        for vector, own in zip((pre_scale, mean), piece.parts[2:4], strict=True):
            if vector is not None and own is not None:
                vector[columns] = own
    return whole.with_parts(parts._replace(codes=_from_columns([target for target, _ in targets], format)))


def _indices(shape: Sequence[int], places: Places) -> list[Tensor]:
    return [torch.arange(size) if each is None else each for size, each in zip(shape, places, strict=True)]


def _rows(whole: Contents, places: Places) -> Tensor:
    every = _indices(whole.shape, places)
    if not whole.layout.is_stack:
        return every[whole.layout.is_transposed]
    axis = 1 + whole.layout.is_transposed
    return (every[0][:, None] * whole.shape[axis] + every[axis]).flatten()


def _columns(whole: Contents, places: Places) -> Tensor | None:
    if whole.layout in (WeightLayout.FILTERS, WeightLayout.PATCHES):
        return next((each for each in places[1:] if each is not None), None)
    return whole.layout.ordered(places[-2:])[1]


def _spots(columns: Tensor, unit: int) -> Tensor:
    """Where these columns, with the padding of their last block, lie in a matrix with one column for each `unit`."""
    columns = torch.cat([columns, columns[-1] + torch.arange(1, padded(len(columns)) - len(columns) + 1)])
    return columns[::unit] // unit


def _by_column(codes: Tensor, format: Format) -> list[tuple[Tensor, int]]:
    """The codes as matrices, each with the number of inputs that one of its columns stands for."""
    if not isinstance(format, Grouped):
        return [(codes, 1)]
    codes, *sides = format.unpack(codes)
    return [(codes, 1), *((side, format.group) for side in sides)]


def _from_columns(pieces: list[Tensor], format: Format) -> Tensor:
    return format.pack(*pieces) if isinstance(format, Grouped) else pieces[0]
