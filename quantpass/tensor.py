"""A weight that looks like a float tensor and holds 8-bit codes."""

import dataclasses
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from quantpass import compat, forks, numerics, ops
from quantpass.cuts import Cut, find_cut
from quantpass.edits import Edits
from quantpass.errors import WeightError
from quantpass.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.staging.tensor import READ_ONLY, OffloadedTensor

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
    flat: Any = None
    deferred: "Callable[[Tensor], QuantizedTensor] | None" = None  # how to quantize values that are still to come
    borrowed: bool = False  # FSDP frees and refills the codes, so a copy cannot share them.
    edits: Edits | None = None

    def replace(self, parts: QuantizedWeight, edits: Edits | None = None) -> None:
        self.parts, self.edits, self.last_call = parts, edits, (None, None)
        self.input_key = self.flat = self.deferred = None

    @property
    def shape(self) -> tuple[int, int]:
        n = self.parts.codes.shape[0]
        return (self.k, n) if self.transposed else (n, self.k)


class QuantizedTensor(Tensor):
    """What `quantize_` and `load` put in a float weight's place.

    It has the float weight's shape and dtype. Views, copies and `index_select` stay quantized, a
    matmul uses our kernels, and any other read sees `dequantize()`. An in-place write to the
    whole tensor quantizes it again, and one to a part raises, as does one that rounding would take away.
    """

    _contents: Contents
    _placing: tuple[torch.dtype, Any]  # the dtype and the storage offset, which are slow to ask torch for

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
        self.__dict__.update(_contents=contents, _placing=(dtype or torch.get_default_dtype(), offset))
        return self

    codes = property(operator.attrgetter("_contents.parts.codes"))
    scales = property(operator.attrgetter("_contents.parts.scales"))
    pre_scale = property(lambda self: self._contents.parts.pre_scale)
    mean_row = property(lambda self: self._contents.parts.mean)  # `mean` is a method of every tensor.
    input_scale = property(lambda self: self._contents.parts.input_scale)
    parts = property(lambda self: self._contents.parts)
    scheme = property(lambda self: self._contents.scheme)
    _PARTS = ("codes", "scales", "pre_scale", "mean_row", "input_scale")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """Dynamo's guards ask for this on every compiled call, so the answer is kept."""
        held = self._contents
        if held.flat is None:
            present = [name for name, part in zip(self._PARTS, held.parts, strict=True) if part is not None]
            held.flat = present, (held.k, held.scheme.encode(), held.transposed)
        return held.flat[0], held.flat[1] + self._placing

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
        is_part = parts.codes is not held.parts.codes
        if is_part or held.borrowed:  # A slice would keep the whole alive.
            parts = parts.each(lambda part: part.clone(memory_format=torch.contiguous_format))
        inherited: dict[str, Any] = {} if is_part else {"deferred": held.deferred, "edits": held.edits}
        return Contents(parts, len(cut.columns), held.scheme, cut.transposed, **inherited)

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
            new = _rules().assigned(self, new)
        super().__setattr__(name, new)
        if name == "data":  # torch swaps only the wrapper.
            self._contents, self._placing = new._contents, new._placing

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.detach().clone()
        return memo.setdefault(
            id(self), torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy
        )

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
                result = _rules().linear(*args)
                if result is not NotImplemented:
                    return result
            return function(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _rules().dispatch(op, args, kwargs or {})


compat.never_compile_alone(QuantizedTensor.__torch_function__)


def from_float(
    weight: Tensor,
    scheme: Scheme,
    transposed: bool = False,
    pre_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> QuantizedTensor:
    matrix = weight.detach().t() if transposed else weight.detach()
    pre_scale, input_scale = (None if given is None else given.to(weight.device) for given in (pre_scale, input_scale))
    codes = numerics.CODE_TYPES[scheme.dtype]
    parts = numerics.quantize_weight(matrix, scheme.rotate, scheme.weight_scale == "row", pre_scale, codes)
    parts = parts._replace(input_scale=input_scale)
    return QuantizedTensor(Contents(parts, matrix.shape[1], scheme, transposed), weight.dtype)


def unfilled(part: Tensor, device: Any) -> Tensor:
    """A part of a deferred weight, off the meta device. NaN scales make any use before it is filled show."""
    return torch.full(part.shape, torch.nan if part.is_floating_point() else 0, dtype=part.dtype, device=device)


def fingerprint(held: Contents) -> str:
    """Tells weights apart by their settings, scales and vectors, which are far quicker to read than the codes."""
    digest = hashlib.sha256(repr((held.shape, held.scheme)).encode())
    for part in held.parts[1:]:
        digest.update(b"|" if part is None or part.is_meta else part.cpu().numpy().tobytes())
    return digest.hexdigest()


def is_finite(weight: Tensor) -> bool:
    """With no temporary of the weight's size."""
    return weight.numel() == 0 or all(math.isfinite(end.item()) for end in weight.detach().aminmax())


def _rebuild(parts: Any, k: int, scheme: str, transposed: bool, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    tensor = QuantizedTensor(Contents(QuantizedWeight(*parts), k, Scheme.decode(scheme), transposed), dtype)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_rebuild])  # It only wraps tensors, so torch.load may call it.


@functools.cache
def _rules() -> Any:
    with forks.building():
        from quantpass import tensor_rules  # It builds on this module.

    return tensor_rules
