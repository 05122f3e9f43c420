"""A weight that looks like a float tensor and holds int8 codes."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from quantpass import compat, numerics, ops, wrappers
from quantpass.cuts import Cut, find_cut
from quantpass.errors import WeightError
from quantpass.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.staging.tensor import READ_ONLY, OffloadedTensor

aten = torch.ops.aten
USE_OFFLOAD = "To keep quantized weights in host memory or on disk, use quantpass.offload."


@dataclasses.dataclass
class Contents:
    """What a tensor and its views share. A write replaces `parts`, and never changes the old ones.

    So a copy can share them too, and a memory-mapped checkpoint is never written to.
    """

    parts: QuantizedWeight
    k: int
    scheme: Scheme
    transposed: bool = False  # The float weight was [K, N], as in GPT-2's Conv1D.
    last_call: tuple[Any, Any] = (None, None)  # eager.py's memory of how it ran these parts
    input_key: bytes | None = None

    def replace(self, parts: QuantizedWeight) -> None:
        self.parts, self.last_call, self.input_key = parts, (None, None), None

    @property
    def shape(self) -> tuple[int, int]:
        n = self.parts.codes.shape[0]
        return (self.k, n) if self.transposed else (n, self.k)


class QuantizedTensor(Tensor):
    """What `quantize_` and `load` put in a float weight's place.

    It has the float weight's shape and dtype. Views, copies and row selections stay quantized, a
    matmul uses the int8 kernels, and any other read sees `dequantize()`. An in-place write to the
    whole tensor quantizes it again, and one to a part raises.
    """

    _contents: Contents

    @staticmethod
    def __new__(cls: Any, contents: Any, dtype: Any = None, view: Sequence[Any] | None = None, **settings: Any) -> Any:
        if isinstance(contents, QuantizedTensor):  # accelerate rebuilds a parameter as type(old)(new, ...).
            return torch.nn.Parameter(contents, requires_grad=False)
        if not isinstance(contents, Contents):
            raise WeightError(f"A quantized weight cannot be rebuilt from a {type(contents).__name__}. {USE_OFFLOAD}")
        shape, stride, offset = view or (contents.shape, (contents.shape[1], 1), 0)
        self = Tensor._make_wrapper_subclass(
            cls, shape, stride, offset, dtype=dtype, device=contents.parts.codes.device
        )
        self.__dict__["_contents"] = contents
        return self

    codes = property(lambda self: self._contents.parts.codes)
    scales = property(lambda self: self._contents.parts.scales)
    pre_scale = property(lambda self: self._contents.parts.pre_scale)
    mean_row = property(lambda self: self._contents.parts.mean)  # `mean` is a method of every tensor.
    input_scale = property(lambda self: self._contents.parts.input_scale)
    parts = property(lambda self: self._contents.parts)
    scheme = property(lambda self: self._contents.scheme)
    _PARTS = ("codes", "scales", "pre_scale", "mean_row", "input_scale")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        held = self._contents
        present = [name for name, part in zip(self._PARTS, held.parts, strict=True) if part is not None]
        return present, (held.k, held.scheme.encode(), held.transposed, self.dtype, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], context: Any, shape: Any, stride: Any) -> "QuantizedTensor":
        k, scheme, transposed, dtype, offset = context
        contents = Contents(QuantizedWeight(*map(inner.get, cls._PARTS)), k, Scheme.decode(scheme), transposed)  # type: ignore[arg-type]
        return cls(contents, dtype, None if shape is None else (shape, stride, offset))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.scheme}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def dequantize(self) -> Tensor:
        """The values as a plain tensor."""
        held, cut = self._contents, self._cut()
        if cut is not None:
            matrix = self._floats(cut.of(held.parts, held.k), len(cut.columns))
            matrix = matrix.t() if cut.transposed else matrix
            matrix = matrix if self.dim() == 2 else matrix.expand(self.shape)
            return matrix.contiguous() if self.is_contiguous() else matrix
        if not self.numel():
            return self.codes.new_empty(self.shape, dtype=self.dtype)
        if self.dim() == 1 and not held.transposed and self.stride(0) == 1:
            row, column = divmod(int(self.storage_offset()), held.k)
            if column + len(self) <= held.k:  # One row of a large table should not cost all of it.
                one = Cut(range(row, row + 1), range(held.k), False).of(held.parts, held.k)
                return self._floats(one, held.k)[0, column : column + len(self)]
        whole = self._floats(held.parts, held.k)
        whole = whole.t().contiguous() if held.transposed else whole
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def as_layer(self, transposed: bool) -> QuantizedWeight | None:
        """The parts, if this is a layer's weight as [N, K], or as [K, N] with `transposed`."""
        cut = self._cut()
        if cut is None or cut.transposed != transposed:
            return None
        return cut.of(self._contents.parts, self._contents.k)

    def _floats(self, parts: QuantizedWeight, k: int) -> Tensor:
        return ops.DEQUANTIZE(*parts, k, self.dtype, self.scheme.encode())

    def _cut(self) -> Cut | None:
        held = self._contents
        n = held.parts.codes.shape[0]
        return find_cut(self.shape, self.stride(), self.storage_offset(), n, held.k, held.transposed) if n else None

    def compact(self) -> Contents | None:
        """New contents that hold just what this view shows, if that can stay quantized."""
        held, cut = self._contents, self._cut()
        if cut is None or self.dim() != 2:
            return None
        parts = cut.of(held.parts, held.k)
        if parts.codes is not held.parts.codes:  # A slice would keep the whole alive.
            parts = parts.each(lambda part: part.clone(memory_format=torch.contiguous_format))
        return Contents(parts, len(cut.columns), held.scheme, cut.transposed)

    def with_parts(self, parts: QuantizedWeight) -> "QuantizedTensor":
        """The same view of other parts, which have the same sizes."""
        held, view = self._contents, (self.shape, self.stride(), self.storage_offset())
        return QuantizedTensor(Contents(parts, held.k, held.scheme, held.transposed), self.dtype, view)

    def input_key(self) -> bytes | None:
        """Equal for weights that scale their input alike. None when there is no such scaling to share."""
        held = self._contents
        vectors = [part for part in (held.parts.pre_scale, held.parts.input_scale) if part is not None]
        if held.input_key is None and vectors and held.parts.mean is None and not self.is_meta:
            with _disable_current_modes():
                held.input_key = hashlib.sha256(b"|".join(part.cpu().numpy().tobytes() for part in vectors)).digest()
        return held.input_key

    def storage(self) -> Any:
        """safetensors asks for this when it is about to write a tensor's bytes."""
        raise WeightError(
            f"A quantized weight has no float bytes to write. To save it, use quantpass.save. {USE_OFFLOAD} "
            "diffusers' offload_to_disk_path works after import quantpass.integrations.diffusers."
        )

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # A write could not reach the codes.
        return array

    def __setattr__(self, name: str, new: Any) -> None:
        if name == "data" and isinstance(self.codes, OffloadedTensor) and not isinstance(new, QuantizedTensor):
            raise WeightError(READ_ONLY)
        if name == "data" and not isinstance(new, QuantizedTensor):
            new = _requantized(self._contents, new)
        super().__setattr__(name, new)
        if name == "data":  # torch swaps only the wrapper.
            self._contents = new._contents

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(2)
        return memo.setdefault(id(self), rebuild(*arguments))

    def __reduce_ex__(self, protocol: Any) -> Any:
        held = self.compact()
        if held is None:
            return self.dequantize().clone().__reduce_ex__(protocol)
        layout = (held.k, held.scheme.encode(), held.transposed)
        return _rebuild, (tuple(held.parts), *layout, self.dtype, isinstance(self, torch.nn.Parameter))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_compiling() and function is F.linear and not kwargs:
                result = _linear(*args)
                if result is not NotImplemented:
                    return result
            return function(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := _RULES.get(op)) is not None and (result := rule(op, *args, **kwargs)) is not NotImplemented:
            return result
        if op._can_decompose():  # Under inference_mode, composite ops arrive whole.
            return op.decompose(*args, **kwargs)
        if op is aten.view.dtype:
            raise WeightError("A quantized weight has no float bits to view as another dtype. Use dequantize() first.")
        if op.is_view:
            alias = functools.partial(_alias, args[0])
            return wrappers.view(op, args[0], args[0]._contents.shape, alias, *args[1:], **kwargs)
        if wrappers.writes_to(cls, op, args, kwargs):
            return _write(op, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def from_float(
    weight: Tensor,
    scheme: Scheme,
    transposed: bool = False,
    pre_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> QuantizedTensor:
    matrix = weight.detach().t() if transposed else weight.detach()
    pre_scale, input_scale = (None if given is None else given.to(weight.device) for given in (pre_scale, input_scale))
    parts = numerics.quantize_weight(matrix, scheme.rotate, scheme.weight_scale == "row", pre_scale)
    parts = parts._replace(input_scale=input_scale)
    return QuantizedTensor(Contents(parts, matrix.shape[1], scheme, transposed), weight.dtype)


def is_finite(weight: Tensor) -> bool:
    """With no temporary of the weight's size."""
    return weight.numel() == 0 or all(math.isfinite(end.item()) for end in weight.detach().aminmax())


def _rebuild(parts: Any, k: int, scheme: str, transposed: bool, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    tensor = QuantizedTensor(Contents(QuantizedWeight(*parts), k, Scheme.decode(scheme), transposed), dtype)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_rebuild])  # It only wraps tensors, so torch.load may call it.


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


def _pin(op: Any, source: QuantizedTensor, *args: Any) -> QuantizedTensor:
    return source.with_parts(source.parts.each(lambda part: op(part, *args)))


def _record_stream(op: Any, source: QuantizedTensor, stream: Any) -> None:
    for part in source.parts:
        if part is not None:
            op(part, stream)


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
    *skipped, index = indices
    if index is None or any(other is not None for other in skipped):
        return NotImplemented
    return _gather(source, len(skipped), index, lambda part: part[index])


def _embedding(op: Any, table: Any, ids: Tensor, *settings: Any) -> Any:
    parts = table.as_layer(transposed=False) if isinstance(table, QuantizedTensor) else None
    if parts is None:
        return NotImplemented
    flat = ids.reshape(-1)
    parts = parts._replace(codes=parts.codes.index_select(0, flat), scales=parts.scales.index_select(0, flat))
    return table._floats(parts, table.shape[1]).view(*ids.shape, table.shape[1])


def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    """In traced code a matmul is left as dequantize and a float matmul, for the passes to rewrite."""
    if any(type(arg.scales) is not Tensor for arg in args if isinstance(arg, QuantizedTensor)):
        return NotImplemented
    return _eager().compute(op, args, kwargs)


@functools.cache
def _eager() -> Any:
    from quantpass import eager  # It needs Inductor, which is slow to import.

    return eager


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Going through the dispatcher takes longer than a small layer does, so this goes round it when it can."""
    tracked = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if tracked or compat.dispatcher_has_work():
        return NotImplemented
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
    source = args[0] if op is aten.copy_.default and isinstance(args[0], QuantizedTensor) else None
    if source is not None and (source.shape, source.scheme) == (target.shape, held.scheme):
        parts = source.as_layer(cut.transposed)
        if parts is not None:
            held.replace(parts.each(lambda part: part.to(target.device).contiguous()))
            return target
    # In fp32, so that a 16-bit weight is not rounded twice.
    values = numerics.dequantize_weight(held.parts, held.k, held.scheme.rotate, torch.float32)
    args, kwargs = pytree.tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
    op(values.t() if cut.transposed else values, *args, **kwargs)
    held.replace(_requantized(held, values.t() if held.transposed else values)._contents.parts)
    return target


def _requantized(like: Contents, values: Tensor) -> QuantizedTensor:
    if values.dim() != 2 or not values.is_floating_point() or not is_finite(values):
        raise WeightError("A quantized weight can hold only a matrix of finite floats. It was left as it was.")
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
    aten._pin_memory.default: _pin,
    aten.is_pinned.default: lambda op, source, *args: op(source.codes, *args),
    aten.record_stream.default: _record_stream,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.embedding.default: _embedding,
    aten._has_compatible_shallow_copy_type.default: lambda op, *pair: all(type(t) is QuantizedTensor for t in pair),
    **{getattr(aten, name).default: _compute for name in _MATMULS},
}
