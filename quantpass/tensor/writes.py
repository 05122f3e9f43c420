"""Writes to a stored weight. Its values are changed in fp32, and how they changed decides how they are stored.

No write is refused for its size, because a library merges one weight at a time and cannot stop halfway.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.tensor import edits, rerounding
from quantpass.tensor.contents import Contents

aten = torch.ops.aten
# In-place ops whose result does not depend on the values that were there.
_OVERWRITES = {aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_}
_OVERWRITES |= {aten.index_put_, aten._index_put_impl_, aten.index_copy_, aten.index_fill_}
_LEAST_COSINE = 0.25  # between the old values and new ones that were made from them


def write_in_place(contents: Contents, op: Any, target: Tensor, apply: Callable[[Tensor], Any], arguments: Any) -> None:
    """`apply` runs the in-place `op` on a plain view of the values that `target` shows. `arguments` are by name."""
    before = contents.matrix()
    values = contents.layout.parameter(before, contents.shape).clone(memory_format=torch.contiguous_format)
    apply(values.as_strided(target.shape, target.stride(), target.storage_offset()))
    overwrites = op.overloadpacket in _OVERWRITES and not arguments.get("accumulate")
    changed = _changed(contents, before, values, target.dtype if overwrites else None)
    if changed is not contents:
        # Nothing undoes `load_state_dict`, so the old codes can go. peft merges by copying into `.data`.
        is_loaded = op is aten.copy_.default and isinstance(target, nn.Parameter) and target.numel() == values.numel()
        contents.replace(changed.parts, None if is_loaded else changed.edits, changed.scheme)


def assigned(weight: Any, values: Tensor) -> Contents:
    """The new contents after `weight.data = values`. If rows are added or dropped, the others keep their codes."""
    old, values = weight._contents, values.detach()
    rerounding.check(values, old.layout)
    after = old.layout.matrix(values)
    has_same_rows = after.shape[1] == old.k if old.layout.is_matrix else values.shape == old.shape
    if old.deferred is not None or not has_same_rows or values.device != weight.device:
        return rerounding.requantized(old, values)
    before = old.matrix()
    if len(before) == len(after):
        coarsest = max(weight.dtype, values.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        changed = _changed(old, before, values, coarsest)
        return changed.with_parts(changed.parts, edits=changed.edits)
    rows, common = torch.ones(len(after), dtype=torch.bool, device=after.device), min(len(before), len(after))
    rows[:common] = (after[:common] != before[:common].to(after.dtype)).any(1)
    return rerounding.with_new_rows(old, values, rows)


def _changed(old: Contents, before: Tensor, values: Tensor, read_as: torch.dtype | None) -> Contents:
    """`read_as` is None for arithmetic in place. Other values may come from a read in that dtype."""
    rerounding.check(values, old.layout)
    if old.deferred is not None:
        return rerounding.requantized(old, values)
    after = old.layout.matrix(values).float()
    is_new = (after != before) & (after != before.to(read_as or before.dtype))
    if not (rows := is_new.any(1)).any():
        return old
    record = edits.recorded(old, before, after, read_as)
    if record.is_undone:
        return old.with_parts(record.base.each(lambda part: part.to(after.device)), scheme=record.scheme)
    # A head's rows share a mean, which no row's scale reaches.
    factors = rerounding.row_factors(before, after) if old.parts.mean is None else torch.ones_like(before[:, 0])
    scaled = rows & _is_scaled(before, after, factors, read_as or before.dtype) & (old.parts.mean is None)
    changed, rows = rerounding.with_scaled_rows(old, factors, scaled), rows & ~scaled
    if not rows.any():
        return changed.with_parts(changed.parts, edits=record)
    is_replaced = read_as is not None and bool(is_new[rows].float().mean() > 0.5)
    if not after[rows].any() or (is_replaced and not _are_related(before[rows], after[rows])):
        changed = rerounding.with_new_rows(changed, values, rows)
        # Undoing the earlier changes must not undo this one.
        return changed.with_parts(changed.parts, edits=record if old.edits and not rows.all() else None)
    changed = rerounding.with_changed_rows(changed, values, rows, before, factors, record.changes, is_replaced)
    return changed.with_parts(changed.parts, edits=None if changed.parts is old.parts else record)


def _is_scaled(before: Tensor, after: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row: whether its factor explains every value, to within two roundings in `dtype`."""
    limits = torch.finfo(dtype)
    slack = 2 * max(limits.eps, 2.0**-21) * (after.abs() + limits.smallest_normal)
    return (factors > 0) & ((after - factors[:, None] * before).abs() <= slack).all(1)


def _are_related(before: Tensor, after: Tensor) -> bool:
    return bool((before * after).sum().abs() > _LEAST_COSINE * before.norm() * after.norm())


def can_take_codes(target: Contents, source: Contents) -> bool:
    """Whether both began with one scheme. Either may have been widened since."""
    began_with = target.edits.scheme if target.edits else target.scheme
    return source.scheme in (target.scheme, began_with, rerounding.wider(began_with))
