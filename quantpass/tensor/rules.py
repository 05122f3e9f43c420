"""The ops whose result stays quantized, or that dequantize only the rows that they read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.core.layouts import MATRICES, STACKS, WeightLayout
from quantpass.tensor import RULES, QuantizedTensor
from quantpass.tensor.contents import Contents, unfilled

aten = torch.ops.aten


def _detach(op: Any, source: QuantizedTensor) -> QuantizedTensor:
    view = source._view(source.shape, source.stride(), source.storage_offset())
    if source.is_being_trained():
        view._had_gradient = True
    return view


def _copy(op: Any, source: QuantizedTensor, dtype: Any = None, device: Any = None, **settings: Any) -> Any:
    dtype = dtype or source.dtype
    contents = source.compact() if dtype.is_floating_point and dtype.itemsize > 1 else None
    if contents is None:
        return NotImplemented
    if device is not None:
        contents.parts = contents.parts.each(lambda part: part.to(device, None, settings.get("non_blocking", False)))
    copy = QuantizedTensor(contents, dtype)
    if source._written is not None and not source.is_cpu and copy.is_cpu:  # safetensors moves a tensor last of all.
        copy._written = copy.parts, source._written[1].to(dtype)
    return copy


def _cat(op: Any, tensors: Sequence[Any], axis: int = 0) -> Any:
    """Weights that are quantized alike stay quantized when their rows are joined, or are stacked as experts."""
    if not all(
        isinstance(each, QuantizedTensor) and type(each.codes) is Tensor and not each.is_meta for each in tensors
    ):
        return NotImplemented
    pieces, first, stacks = [each.compact() for each in tensors], tensors[0], op is aten.stack.default
    if any(piece is None for piece in pieces) or not all(share_vectors(piece, pieces[0]) for piece in pieces):
        return NotImplemented
    layout, shape = pieces[0].layout, op([torch.empty(each.shape, device="meta") for each in tensors], axis).shape
    is_alike = (
        len({(piece.k, piece.scheme, piece.layout, each.dtype) for piece, each in zip(pieces, tensors, strict=True)})
        == 1
    )
    if stacks:
        is_alike, layout = is_alike and layout.is_matrix and axis % 3 == 0, STACKS[layout.is_transposed]
    else:
        is_alike &= layout in (*MATRICES, *STACKS) and axis % first.dim() == first.dim() - 2 + layout.is_transposed
    if (
        not is_alike
        or (first.scheme.weight_scale != "row" and layout.is_matrix)
        or (layout.is_stack and first.input_order is not None)
    ):
        return NotImplemented
    experts = len(first) if first.dim() == 3 else 1
    codes, scales = (
        torch.cat([piece.parts[i].unflatten(0, (experts, -1)) for piece in pieces], 1).flatten(0, 1) for i in (0, 1)
    )
    parts, scheme = pieces[0].parts._replace(codes=codes, scales=scales), first.scheme._replace(weight_scale="row")
    return (
        NotImplemented
        if layout.is_stack and parts.mean is not None
        else QuantizedTensor(Contents.of(parts, shape, scheme, layout), first.dtype)
    )


def share_vectors(one: Contents, other: Contents) -> bool:
    """Whether the parts that belong to no row are equal."""
    pairs = zip(one.parts[2:], other.parts[2:], strict=True)
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def _to_empty(op: Any, source: QuantizedTensor, dtype: Any = None, device: Any = None, **settings: Any) -> Any:
    """`module.to_empty` leaves a deferred weight quantized, and ready for its values."""
    contents = source.compact() if source._contents.deferred is not None and device is not None else None
    if contents is None:
        return NotImplemented
    contents.parts = contents.parts.each(lambda part: unfilled(part, device))
    return QuantizedTensor(contents, dtype or source.dtype)


def _gather(source: Any, axis: int, index: Tensor, take: Callable[[Tensor], Tensor]) -> Any:
    """The rows that `take` picks from the codes, if `axis` of the source is the axis of those rows."""
    shown = source._slice() if isinstance(source, QuantizedTensor) and source.dim() == 2 else None
    if (
        shown is None
        or axis % 2 != shown.layout.ordered((0, 1))[0]
        or index.dim() != 1
        or index.dtype not in (torch.int32, torch.int64)
    ):
        return NotImplemented
    parts = shown.of(source._contents.parts, source._contents.k)
    parts = parts._replace(codes=take(parts.codes), scales=take(parts.scales))
    return QuantizedTensor(Contents(parts, len(shown.columns), source.scheme, shown.layout), source.dtype)


def _index_select(op: Any, source: Any, axis: int, index: Tensor) -> Any:
    return _gather(source, axis, index, lambda part: part.index_select(0, index))


def index(op: Any, source: Any, indices: Sequence[Tensor | None]) -> Any:
    """For compiler/stored_matmuls.py. It dequantizes the chosen rows, since `table[ids]` is usually an activation."""
    *skipped, ids = indices
    if ids is None or any(other is not None for other in skipped):
        return NotImplemented
    rows = _gather(source, len(skipped), ids, lambda part: part[ids])
    return rows if rows is NotImplemented else rows.dequantize()


def embedding(op: Any, table: Any, ids: Tensor, *settings: Any) -> Any:
    """For compiler/stored_matmuls.py, where its kernel cannot run."""
    parts = table.as_layer(WeightLayout.PLAIN) if isinstance(table, QuantizedTensor) else None
    if parts is None:
        return NotImplemented
    flat = ids.reshape(-1)  # Compiled, `index_select` would count a negative id from the end, and not refuse it.
    parts = parts._replace(codes=op(parts.codes, flat), scales=op(parts.scales[:, None], flat)[:, 0])
    return table._floats(parts, table.shape[1]).view(*ids.shape, table.shape[1])


RULES.update(
    {
        # Every call of a linear layer makes these two views, and the general way is slow.
        aten.t.default: lambda op, x: x._view(x.shape[::-1], x.stride()[::-1], x.storage_offset()),
        aten.detach.default: _detach,
        aten.resize_.default: lambda op, x, size, **settings: x if tuple(size) == x.shape else NotImplemented,
        aten.clone.default: _copy,
        aten._to_copy.default: _copy,
        aten.cat.default: _cat,
        aten.stack.default: _cat,
        aten.empty_like.default: _to_empty,
        aten.index_select.default: _index_select,
        aten._has_compatible_shallow_copy_type.default: lambda op, *pair: all(type(t) is QuantizedTensor for t in pair),
    }
)
