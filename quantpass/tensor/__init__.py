"""Layer 2: `QuantizedTensor`, a weight that looks like a float tensor and holds codes."""

import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from quantpass.choices import Choice
from quantpass.core import compat, dynamo
from quantpass.core.formats import Grouped
from quantpass.core.layouts import STACKS, WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.core.sources import source_digest
from quantpass.errors import WeightError
from quantpass.runtime import ops, subclasses
from quantpass.tensor import writes
from quantpass.tensor.contents import Contents
from quantpass.tensor.slicing import Slice, find_slice

aten = torch.ops.aten
_USE_OFFLOAD = "To keep quantized weights in host memory or on disk, use quantpass.offload."

# The hook through which other modules say what an op does with a QuantizedTensor. A rule gets the op and its
# arguments. If there is none, or it returns NotImplemented, the op reads dequantized values.
RULES: dict[Any, Callable[..., Any]] = {}


class QuantizedTensor(Tensor):
    """What `quantize_` and `load` put in a float weight's place.

    It has the float weight's shape and dtype. Views, copies and `index_select` stay quantized, a
    matmul uses our kernels, and any other read sees `dequantize()`. A write quantizes the rows that it
    changes, in 8 bits.
    """

    _contents: Contents
    _placing: tuple[torch.dtype, Any]  # the dtype and the storage offset, which are slow to ask torch for
    _written: tuple[QuantizedWeight, Tensor] | None = None  # the floats that `storage` gave out, with their source
    _is_copy = False  # whether it is a parameter that `deepcopy` made
    _had_gradient = False  # whether it is the `.data` of a parameter that had one

    @staticmethod
    def __new__(cls: Any, contents: Any, dtype: Any = None, view: Sequence[Any] | None = None, **settings: Any) -> Any:
        if isinstance(contents, QuantizedTensor):  # accelerate rebuilds a parameter as type(old)(new, ...).
            return torch.nn.Parameter(contents, requires_grad=False)
        if not isinstance(contents, Contents):
            raise WeightError(f"A quantized weight cannot be rebuilt from a {type(contents).__name__}. {_USE_OFFLOAD}")
        shape, stride, offset = view or (contents.shape, make_contiguous_strides_for(contents.shape), 0)
        self = Tensor._make_wrapper_subclass(
            cls, shape, stride, offset, dtype=dtype, device=contents.parts.codes.device
        )
        self.__dict__.update(_contents=contents, _placing=(dtype or torch.get_default_dtype(), offset))
        return self

    codes = property(operator.attrgetter("_contents.parts.codes"))
    scales = property(operator.attrgetter("_contents.parts.scales"))
    pre_scale = property(lambda self: self._contents.parts.pre_scale)
    mean_row = property(lambda self: self._contents.parts.mean)  # `mean` is a method of every tensor.
    input_scale = property(lambda self: self._contents.parts.input_scale)
    input_order = property(lambda self: self._contents.parts.order)
    parts = property(lambda self: self._contents.parts)
    scheme = property(lambda self: self._contents.scheme)
    _PARTS = ("codes", "scales", "pre_scale", "mean_row", "input_scale", "input_order")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """Dynamo's guards call this on every compiled call, so the answer is cached."""
        contents = self._contents
        if contents.flattened is None:
            present = [name for name, part in zip(self._PARTS, contents.parts, strict=True) if part is not None]
            contents.flattened = present, contents.description()
        return contents.flattened[0], contents.flattened[1] + self._placing

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], context: Any, shape: Any, stride: Any) -> "QuantizedTensor":
        *description, dtype, offset = context
        contents = Contents.from_description(map(inner.get, cls._PARTS), *description)
        return cls(contents, dtype, None if shape is None else (shape, stride, offset))

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache. What is traced from a stored weight depends on our sources, not on its values."""
        parts = [
            part is not None and (part.shape, part.stride(), part.dtype, part.storage_offset()) for part in self.parts
        ]
        view = (self.shape, self.stride(), self.device, self.requires_grad, self.is_inference())
        return hashlib.sha256(repr((source_digest(), self.__tensor_flatten__(), view, parts)).encode()).hexdigest()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.scheme}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def dequantize(self) -> Tensor:
        """The values as a plain tensor."""
        contents, shown = self._contents, self._slice()
        if (layout := self.whole_layout()) is not None:
            values = layout.parameter(self._floats(contents.parts, contents.k), self.shape)
            return values.contiguous() if self.is_contiguous() else values
        if shown is not None:
            matrix = shown.layout.matrix(self._floats(shown.of(contents.parts, contents.k), len(shown.columns)))
            matrix = matrix if self.dim() == 2 else matrix.expand(self.shape)
            return matrix.contiguous() if self.is_contiguous() else matrix
        if not self.numel():
            return self.codes.new_empty(self.shape, dtype=self.dtype)
        if self.dim() == 1 and contents.layout is WeightLayout.PLAIN and self.stride(0) == 1:
            row, column = divmod(int(self.storage_offset()), contents.k)
            if column + len(self) <= contents.k:  # Reading one row of a large table should not dequantize the rest.
                one = Slice(range(row, row + 1), range(contents.k), contents.layout).of(contents.parts, contents.k)
                return self._floats(one, contents.k)[0, column : column + len(self)]
        whole = contents.layout.parameter(self._floats(contents.parts, contents.k), contents.shape).contiguous()
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def as_layer(self, layout: WeightLayout) -> QuantizedWeight | None:
        """The parts that this view shows, if it shows them in this layout."""
        if not layout.is_matrix:
            return self.parts if self.whole_layout() is layout else None
        shown = self._slice()
        return shown.of(self.parts, self._contents.k) if shown is not None and shown.layout is layout else None

    def whole_layout(self) -> WeightLayout | None:
        """The layout in which this view shows all of a stack of experts or of some filters, if it does."""
        contents = self._contents
        if not contents.sizes or self.dim() != len(contents.sizes) or self.storage_offset():
            return None
        axes = list(zip(contents.sizes, make_contiguous_strides_for(contents.sizes), strict=True))
        views = {contents.layout: axes}
        if contents.layout.is_stack:
            views[STACKS[not contents.layout.is_transposed]] = [axes[0], axes[2], axes[1]]
        for layout, wanted in views.items():
            own = zip(self.shape, self.stride(), wanted, strict=True)
            if all(size == length and (size == 1 or step == gap) for size, step, (length, gap) in own):
                return layout
        return None

    def _floats(self, parts: QuantizedWeight, k: int) -> Tensor:
        return ops.DEQUANTIZE(*parts, k, self.dtype, self.scheme.encode())

    def _slice(self) -> Slice | None:
        contents = self._contents
        found = find_slice(self.shape, self.stride(), self.storage_offset(), contents.shape, contents.layout)
        is_cut = found is not None and len(found.columns) != contents.k
        return None if is_cut and isinstance(contents.scheme.format, Grouped) else found  # Its scales end each row.

    def _view(self, shape: Any, stride: Any, offset: Any) -> "QuantizedTensor":
        with subclasses.making_view_of(self):
            return QuantizedTensor(self._contents, self.dtype, (shape, stride, offset))

    def compact(self) -> Contents | None:
        """New contents that hold just what this view shows, if that can stay quantized."""
        contents, parts = self._contents, self.parts
        if (layout := self.whole_layout()) is None:
            if (shown := self._slice()) is None or self.dim() != 2:
                return None
            parts, layout = shown.of(parts, contents.k), shown.layout
        is_part = parts.codes is not contents.parts.codes
        if is_part or contents.borrowed:  # A slice would keep the whole weight alive.
            parts = parts.each(lambda part: part.clone(memory_format=torch.contiguous_format))
        inherited: dict[str, Any] = {} if is_part else {"deferred": contents.deferred, "edits": contents.edits}
        return Contents.of(parts, tuple(map(int, self.shape)), contents.scheme, layout, **inherited)

    def with_parts(self, parts: QuantizedWeight) -> "QuantizedTensor":
        """The same view of other parts, which have the same sizes."""
        view = (self.shape, self.stride(), self.storage_offset())
        return QuantizedTensor(self._contents.with_parts(parts), self.dtype, view)

    def input_key(self) -> bytes | None:
        """Equal for weights with the same pre-scale and static scale. None for a head, or a weight with neither."""
        contents = self._contents
        vectors = [part for part in (contents.parts.pre_scale, contents.parts.input_scale) if part is not None]
        if contents.input_key is None and vectors and contents.parts.mean is None and not self.is_meta:
            with _disable_current_modes():
                contents.input_key = hashlib.sha256(
                    b"|".join(part.cpu().numpy().tobytes() for part in vectors)
                ).digest()
        return contents.input_key

    def is_being_trained(self) -> bool:
        return self._had_gradient or (self.requires_grad and self.is_leaf and self.grad is not None)

    def pin_memory(self, device: Any = None) -> "QuantizedTensor":
        return self.with_parts(self.parts.each(lambda part: part.pin_memory()))

    def is_pinned(self, device: Any = None) -> bool:
        return self.codes.is_pinned()

    def share_memory_(self) -> "QuantizedTensor":
        self.parts.each(lambda part: part.share_memory_())
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def record_stream(self, stream: Any) -> None:
        self.parts.each(lambda part: part.record_stream(stream))

    def storage(self) -> Any:
        """safetensors reads a tensor's bytes through this and `data_ptr`, so any library's writer saves the floats.

        They stay in host memory for as long as this object lives. A state dict's tensors are objects of their own.
        """
        if isinstance(self, torch.nn.Parameter):
            raise WeightError("A quantized parameter has no float bytes. Save state_dict(), or use quantpass.save.")
        if self._written is None or self._written[0] is not self.parts:
            self._written = self.parts, self.dequantize().detach().cpu().contiguous()
        return self._written[1].untyped_storage()

    def data_ptr(self) -> int:
        return 0 if self._written is None else self.storage().data_ptr()

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """A deep copy that is made trainable becomes a float parameter. peft's `modules_to_save` are such copies."""
        if requires_grad and self._is_copy and type(self.codes) is Tensor and not self.is_meta:
            with torch.inference_mode(False):
                torch.utils.swap_tensors(self, torch.nn.Parameter(self.detach().dequantize().contiguous()))
            return self
        return super().requires_grad_(requires_grad)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # A write could not reach the codes.
        return array

    def __setattr__(self, name: str, new: Any) -> None:
        if name == "data" and not isinstance(new, QuantizedTensor):
            subclasses.check_writable(self.codes)
            _refuse_training(self)
            new = QuantizedTensor(writes.assigned(self, new), new.dtype)
        if name == "requires_grad" and new and self._is_copy:
            self.requires_grad_()
            return
        super().__setattr__(name, new)
        if name == "data":  # torch swaps only the wrapper.
            self._contents, self._placing = new._contents, new._placing

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, False)
            copy._is_copy = True  # type: ignore[attr-defined]
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        contents = self.compact()
        if contents is None:
            return self.dequantize().clone().__reduce_ex__(protocol)
        return _rebuild, (
            tuple(contents.parts),
            *contents.description(),
            self.dtype,
            isinstance(self, torch.nn.Parameter),
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_compiling() and function is F.linear and not kwargs:
                result = RULES[F.linear](*args)  # a shortcut round the dispatcher
                if result is not NotImplemented:
                    return result
            return function(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := RULES.get(op)) is not None and (result := rule(op, *args, **kwargs)) is not NotImplemented:
            return result
        if op._can_decompose():  # Under inference_mode, composite ops arrive whole.
            return op.decompose(*args, **kwargs)
        if op is aten.view.dtype:
            raise WeightError("A quantized weight has no float bits to view as another dtype. Use dequantize() first.")
        if op.is_view:
            return subclasses.view(op, args[0], args[0]._contents.shape, args[0]._view, *args[1:], **kwargs)
        if subclasses.writes_to(cls, op, args, kwargs):
            return _write(op, *args, **kwargs)
        return _on_floats(op, *args, **kwargs)


dynamo.never_compile_alone(QuantizedTensor.__torch_function__)


def is_stored_stack(tensor: Any) -> bool:
    """Whether it is a whole stack of experts, as codes."""
    return isinstance(tensor, QuantizedTensor) and tensor.whole_layout() in STACKS


def with_row_scales(weight: Tensor) -> Tensor:
    """The same weight. If it is stored and quantizes its input, each row of that gets a dynamic scale."""
    if not isinstance(weight, QuantizedTensor) or weight.scheme.activations == "float":
        return weight
    scheme = weight.scheme._replace(activations="dynamic", activation_scale="row")
    return QuantizedTensor(
        weight._contents.with_parts(weight.parts._replace(input_scale=None), None, scheme), weight.dtype
    )


def from_float(weight: Tensor, choice: Choice, vectors: Sequence[Tensor | None] | None = None) -> QuantizedTensor:
    """`Contents.quantized`, as a tensor."""
    return QuantizedTensor(Contents.quantized(weight, choice, vectors), weight.dtype)


def _on_floats(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
    return op(*args, **kwargs)


def _write(op: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    is_in_place = op._schema.arguments[0].is_write and torch.Tag.inplace_view not in op.tags
    if not isinstance(target, QuantizedTensor) or not is_in_place:
        raise WeightError(
            f"{op} cannot write to a quantized weight in this way. Change a copy from dequantize(), "
            "and assign all of it with weight.copy_(changed)."
        )
    contents = target._contents
    subclasses.check_writable(target.codes)
    if type(target.codes) is not Tensor:
        raise WeightError("Compiled code cannot write to a quantized weight. Skip that layer in the recipe.")
    if contents.borrowed:
        raise WeightError("A write to a gathered weight would be lost. Give the sharded model values with load().")
    if target.is_meta:
        return target
    if op is aten.copy_.default and isinstance(source := args[0], QuantizedTensor):
        if source._contents.deferred is not None:
            raise WeightError("The source was quantized on the meta device, and has no values yet. Load them first.")
        is_alike = source.shape == target.shape and writes.can_take_codes(contents, source._contents)
        shown = target._slice() if target.numel() == math.prod(contents.shape) and target.dim() == 2 else None
        layout = shown.layout if shown else target.whole_layout()
        if is_alike and layout and (parts := source.as_layer(layout)) is not None:  # Its codes are copied.
            history = source._contents.edits if parts.codes is source.codes else None
            contents.replace(parts.each(lambda part: part.to(target.device).contiguous()), history, source.scheme)
            return target
    _refuse_training(target)
    named = compat.arguments_by_name(op, (target, *args), kwargs)
    args, kwargs = pytree.tree_map_only(Tensor, _in_fp32, (args, kwargs))
    writes.write_in_place(contents, op, target, lambda values: op(values, *args, **kwargs), named)
    return target


def _in_fp32(operand: Tensor) -> Tensor:
    """A weight is changed in fp32, and some ops want their operands to match."""
    operand = operand.dequantize() if isinstance(operand, QuantizedTensor) else operand
    return operand.float() if operand.is_floating_point() else operand


def _refuse_training(weight: QuantizedTensor) -> None:
    if weight.is_being_trained():
        raise WeightError(
            "A quantized weight cannot be trained, since its rounding is larger than a step. Train an adapter, or "
            "skip this layer in the recipe. It was left as it was."
        )


def _rebuild(parts: Any, k: int, scheme: str, transposed: Any, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    """Users' pickles call this, so its module, name and arguments must not change."""
    tensor = QuantizedTensor(Contents.from_description(parts, k, scheme, transposed), dtype)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_rebuild])  # It only wraps tensors, so torch.load may call it.
