"""What each op does with a `QuantizedTensor`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass import compat, edits, forks, numerics, wrappers
from quantpass.errors import WeightError
from quantpass.sharding import fsdp
from quantpass.staging.tensor import READ_ONLY, OffloadedTensor
from quantpass.tensor import Contents, QuantizedTensor, from_float, is_finite, unfilled

aten = torch.ops.aten
# In-place ops whose result does not depend on the values that were there.
_OVERWRITES = (aten.copy_, aten.zero_, aten.fill_, aten.normal_, aten.uniform_)


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (rule := _RULES.get(op)) is not None and (result := rule(op, *args, **kwargs)) is not NotImplemented:
        return result
    if op._can_decompose():  # Under inference_mode, composite ops arrive whole.
        return op.decompose(*args, **kwargs)
    if op is aten.view.dtype:
        raise WeightError("A quantized weight has no float bits to view as another dtype. Use dequantize() first.")
    if op.is_view:
        alias = functools.partial(_alias, args[0])
        return wrappers.view(op, args[0], args[0]._contents.shape, alias, *args[1:], **kwargs)
    if wrappers.writes_to(QuantizedTensor, op, args, kwargs):
        return _write(op, *args, **kwargs)
    args, kwargs = pytree.tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
    return op(*args, **kwargs)


def _alias(base: QuantizedTensor, shape: Any, stride: Any, offset: Any) -> QuantizedTensor:
    with wrappers.making_view_of(base):
        return QuantizedTensor(base._contents, base.dtype, (shape, stride, offset))


def _transpose(op: Any, base: QuantizedTensor) -> QuantizedTensor:
    """Every call of a linear layer asks for this view, so it skips the general way."""
    return _alias(base, base.shape[::-1], base.stride()[::-1], base.storage_offset())


def _copy(op: Any, source: QuantizedTensor, dtype: Any = None, device: Any = None, **settings: Any) -> Any:
    dtype = dtype or source.dtype
    contents = source.compact() if dtype.is_floating_point and dtype.itemsize > 1 else None
    if contents is None:
        return NotImplemented
    if device is not None:
        contents.parts = contents.parts.each(lambda part: part.to(device, None, settings.get("non_blocking", False)))
    return QuantizedTensor(contents, dtype)


def _to_empty(op: Any, source: QuantizedTensor, dtype: Any = None, device: Any = None, **settings: Any) -> Any:
    """`module.to_empty` leaves a deferred weight quantized, and ready for its values."""
    contents = source.compact() if source._contents.deferred is not None and device is not None else None
    if contents is None:
        return NotImplemented
    contents.parts = contents.parts.each(lambda part: unfilled(part, device))
    return QuantizedTensor(contents, dtype or source.dtype)


def _gather(source: Any, axis: int, index: Tensor, take: Callable[[Tensor], Tensor]) -> Any:
    """The rows that `take` picks from the codes, if `axis` of the source runs over those."""
    cut = source._cut() if isinstance(source, QuantizedTensor) and source.dim() == 2 else None
    if cut is None or axis % 2 != cut.transposed or index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    parts = cut.of(source._contents.parts, source._contents.k)
    parts = parts._replace(codes=take(parts.codes), scales=take(parts.scales))
    return QuantizedTensor(Contents(parts, len(cut.columns), source.scheme, cut.transposed), source.dtype)


def _index_select(op: Any, source: Any, axis: int, index: Tensor) -> Any:
    return _gather(source, axis, index, lambda part: part.index_select(0, index))


def _index(op: Any, source: Any, indices: Sequence[Tensor | None]) -> Any:
    """Floats, since `table[ids]` is usually an activation. Only the chosen rows are dequantized."""
    *skipped, index = indices
    if index is None or any(other is not None for other in skipped):
        return NotImplemented
    rows = _gather(source, len(skipped), index, lambda part: part[index])
    return rows if rows is NotImplemented else rows.dequantize()


def _embedding(op: Any, table: Any, ids: Tensor, *settings: Any) -> Any:
    parts = table.as_layer(transposed=False) if isinstance(table, QuantizedTensor) else None
    if parts is None:
        return NotImplemented
    flat = ids.reshape(-1)  # Compiled, `index_select` would count a negative id from the end, and not refuse it.
    parts = parts._replace(codes=op(parts.codes, flat), scales=op(parts.scales[:, None], flat)[:, 0])
    return table._floats(parts, table.shape[1]).view(*ids.shape, table.shape[1])


def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    """In traced code a matmul is left as dequantize and a float matmul, for the passes to rewrite."""
    if any(type(arg.scales) is not Tensor for arg in args if isinstance(arg, QuantizedTensor)):
        return NotImplemented
    return _eager().compute(op, args, kwargs)


@functools.cache
def _eager() -> Any:
    with forks.building():
        from quantpass import eager  # It needs Inductor, which is slow to import.

    return eager


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Going through the dispatcher takes longer than a small layer does, so this goes round it when it can."""
    tracked = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if compat.dispatcher_has_work() or (tracked and weight.requires_grad):
        return NotImplemented
    if tracked:  # While autograd holds the parameter itself, `module.to()` cannot swap it.
        return torch.nn.functional.linear(x, weight.detach(), bias)
    return _compute(aten.linear.default, x, weight, bias)


def _write(op: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    cut = target._cut() if isinstance(target, QuantizedTensor) and target.dim() == 2 else None
    whole = cut is not None and target.numel() == target.codes.shape[0] * target._contents.k
    if not whole or not op._schema.arguments[0].is_write or torch.Tag.inplace_view in op.tags:
        raise WeightError(
            f"{op} cannot write to a quantized weight in this way. Change a copy from dequantize(), "
            "and assign all of it with weight.copy_(changed)."
        )
    assert cut is not None
    if isinstance(target.codes, OffloadedTensor):
        raise WeightError(READ_ONLY)
    if type(target.codes) is not Tensor:
        raise WeightError("Compiled code cannot write to a quantized weight. Skip that layer in the recipe.")
    held = target._contents
    if held.borrowed:
        raise WeightError("A write to a gathered weight would be lost. Give the sharded model values with load().")
    if target.is_meta:
        return target
    source = args[0] if op is aten.copy_.default and isinstance(args[0], QuantizedTensor) else None
    if source is not None and source._contents.deferred is not None:
        raise WeightError("The source was quantized on the meta device, and has no values yet. Load them first.")
    if source is not None and (source.shape, source.scheme) == (target.shape, held.scheme):
        parts = source.as_layer(cut.transposed)
        if parts is not None:
            is_whole = parts.codes is source.codes
            held.replace(
                parts.each(lambda part: part.to(target.device).contiguous()),
                source._contents.edits if is_whole else None,
            )
            return target
    edits.refuse_training(target)
    # In fp32, so that a 16-bit weight is not rounded twice.
    values = _values(held)
    before = values.clone()
    args, kwargs = pytree.tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
    op(values.t() if cut.transposed else values, *args, **kwargs)
    changed = requantized(held, values.t() if held.transposed else values)._contents
    if op.overloadpacket not in _OVERWRITES:
        if torch.equal(before, values):
            return target
        _record(held, changed, before, values)
        if changed.edits is not None:
            changed.edits = edits.counted(changed.edits, before, values, _values(changed))
    elif not isinstance(
        target, torch.nn.Parameter
    ):  # peft copies into `.data`, and load_state_dict into the parameter.
        _record_if_near(held, changed, before, values)
    held.replace(changed.parts, changed.edits)
    return target


def assigned(weight: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    """What `weight.data = values` stores."""
    edits.refuse_training(weight)
    held = weight._contents
    result = requantized(held, values)
    if held.deferred is None and (values.shape, values.device) == (held.shape, held.parts.codes.device):
        after = (values.t() if held.transposed else values).detach().float()
        _record_if_near(held, result._contents, _values(held), after)
    return result


def _values(held: Contents) -> Tensor:
    return numerics.dequantize_weight(held.parts, held.k, held.scheme.rotate, torch.float32)


def _record_if_near(held: Contents, changed: Contents, before: Tensor, after: Tensor) -> None:
    """Assigned values that are near the old ones were probably made from them, and may be undone."""
    if held.deferred is None and (after - before).norm() < before.norm():
        _record(held, changed, before, after)


def _record(held: Contents, changed: Contents, before: Tensor, after: Tensor) -> None:
    """Gives `changed` the record of this change, or the first codes if it undoes all since."""
    record, is_undone = edits.recorded(held.edits, held.parts, before, after)
    if is_undone:
        changed.replace(record.base.each(lambda part: part.to(after.device)))
    else:
        changed.edits = record


def requantized(like: Contents, values: Tensor) -> QuantizedTensor:
    if values.is_floating_point() and values.itemsize == 1:
        raise WeightError("A quantized weight has 8 bits already, and cannot be cast to FP8. Drop layerwise casting.")
    if values.dim() != 2 or not values.is_floating_point() or not is_finite(values):
        raise WeightError("A quantized weight can hold only a matrix of finite floats. It was left as it was.")
    if like.deferred is not None:
        return like.deferred(values)
    _, _, pre_scale, mean, input_scale = like.parts
    # What calibration gave stays. A head's pre-scale comes from its weights, unless a static scale rests on it.
    keeps = mean is None or input_scale is not None
    return from_float(values, like.scheme, like.transposed, pre_scale if keeps else None, input_scale)


_MATMULS = ("linear", "mm", "addmm", "bmm", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_RULES: dict[Any, Callable[..., Any]] = {
    aten.t.default: _transpose,
    aten.detach.default: lambda op, base: _alias(base, base.shape, base.stride(), base.storage_offset()),
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.empty_like.default: _to_empty,
    aten.new_zeros.default: fsdp.new_shard,
    aten.split.Tensor: fsdp.refuse_scatter,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.embedding.default: _embedding,
    aten._has_compatible_shallow_copy_type.default: lambda op, *pair: all(type(t) is QuantizedTensor for t in pair),
    **{getattr(aten, name).default: _compute for name in _MATMULS},
}
