"""A parameter with no memory, which collects what a library's loader copies into it.

vLLM joins q, k and v, and cuts weights among ranks, by copying a view of each file's tensor into a view of a parameter.
A slot reads the strides of both, and keeps just those codes. So it needs to know nothing about the model.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from quantpass.core.layouts import WeightLayout
from quantpass.errors import CheckpointError, ShardingError, WeightError
from quantpass.runtime import subclasses
from quantpass.tensor import QuantizedTensor, cutting, rules
from quantpass.tensor.contents import Contents
from quantpass.tensor.slicing import find_slice

aten = torch.ops.aten


@dataclasses.dataclass
class Filling:
    """What has arrived in a matrix [N, K], or a stack of experts [E, N, K]. All views of a slot share it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    name: str = ""
    # Gets some rows of floats and the number of the first, and returns what is to be kept.
    convert: Callable[[Tensor, int], Tensor] = lambda floats, first: floats
    pieces: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # by their first row
    zeros: dict[int, int] = dataclasses.field(default_factory=dict)  # how many rows of padding start there

    def put(self, first: int, rows: Tensor) -> None:
        if isinstance(rows, QuantizedTensor):
            self.pieces[first] = QuantizedTensor(_cut_out(self.name, rows), self.dtype).to(self.device)
        else:
            self.pieces[first] = self.convert(rows.to(self.device, self.dtype, copy=True), first)

    def take(self) -> list[Tensor]:
        """The rows in order, joined into as few weights as their schemes allow. A stack must come to one."""
        runs: list[list[Tensor]] = []
        row, count = 0, math.prod(self.shape[:-1])
        while row < count:
            if row in self.pieces:
                piece = self.pieces.pop(row)
            elif row in self.zeros and runs:
                piece = _zeros_like(runs[-1][-1], self.zeros[row])
            else:
                raise CheckpointError(f"The checkpoint lacks part of {self.name}. Load it with its own config.")
            if not runs or not _can_join(runs[-1][0], piece):
                runs.append([])
            runs[-1].append(piece)
            row += len(piece)
        if len(self.shape) == 3 and len(runs) > 1:
            raise WeightError(f"The experts of {self.name} are not all quantized alike. Give them one scheme.")
        return [_joined(run, self.shape if len(runs) == 1 else (sum(map(len, run)), self.shape[-1])) for run in runs]


class Slot(Tensor):
    filling: Filling

    @staticmethod
    def __new__(cls: Any, filling: Filling, view: Sequence[Any] | None = None) -> Any:
        shape, stride, offset = view or (filling.shape, make_contiguous_strides_for(filling.shape), 0)
        self = Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=filling.dtype, device=filling.device)
        self.filling = filling
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Slot({list(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (slot, *rest), kwargs = args, kwargs or {}
        if op._can_decompose():
            return op.decompose(*args, **kwargs)
        if isinstance(slot, Slot):
            if op.is_view:
                return subclasses.view(op, slot, slot.filling.shape, slot._view, *rest, **kwargs)
            if op is aten._to_copy.default and str(kwargs.get("device")) == "meta":
                return torch.empty(slot.shape, dtype=slot.dtype, device="meta")
            if op is aten.zero_.default or (op is aten.fill_.Scalar and rest[0] == 0):
                slot.filling.zeros.update((first, slot.shape[-2]) for first in slot._first_rows())
                return slot
            if op is aten.copy_.default:
                return slot._copy(rest[0])
        raise WeightError(f"This model's code in vLLM applies {op} to a weight while it loads. {_USE_OTHER}")

    def _view(self, *view: Any) -> "Slot":
        with subclasses.making_view_of(self):
            return Slot(self.filling, view)

    def _copy(self, source: Tensor) -> "Slot":
        if source.shape != self.shape:
            raise CheckpointError(
                f"{self.filling.name} needs {list(self.shape)} values, and the checkpoint has {list(source.shape)}. "
                "Load it with its own config."
            )
        for first, rows in zip(self._first_rows(), source if source.dim() == 3 else [source], strict=False):
            self.filling.put(first, rows)
        return self

    def _first_rows(self) -> list[int]:
        """Of each matrix that this view shows."""
        if not self.numel():
            return []
        k, offset = self.filling.shape[-1], int(self.storage_offset())
        if self.dim() < 2 or (self.shape[-1], *self.stride()[-2:]) != (k, k, 1):
            raise WeightError(f"vLLM pads or reorders the inputs of {self.filling.name}. {_USE_OTHER}")
        return [(offset + i * self.stride(0)) // k for i in range(math.prod(self.shape[:-2]))]


_USE_OTHER = "quantpass cannot follow that. Convert it with --format compressed-tensors, or use quantpass serve."


def _cut_out(name: str, view: QuantizedTensor) -> Contents:
    """The matrix that a view shows, in memory of its own."""
    whole = view._contents
    shown = find_slice(view.shape, view.stride(), view.storage_offset(), whole.shape, whole.layout)
    if shown is None or shown.layout is not WeightLayout.PLAIN:
        raise ShardingError(
            f"vLLM wants {view.shape[1]} of the {whole.k} inputs of {name}, and they can be split only at multiples "
            "of 64. Use a --tensor-parallel-size that divides them so, or serve the float model with "
            "--quantization quantpass."
        )
    matrix = Contents(whole.parts, whole.k, whole.scheme)
    places = [torch.tensor(shown.rows), None if len(shown.columns) == whole.k else torch.tensor(shown.columns)]
    cutting.check(name, matrix, places)
    return cutting.cut(matrix, places)


def _zeros_like(piece: Tensor, count: int) -> Tensor:
    if not isinstance(piece, QuantizedTensor):
        return piece.new_zeros(count, piece.shape[1])
    codes, scales = (part.new_zeros(count, *part.shape[1:]) for part in piece.parts[:2])
    return QuantizedTensor(piece._contents.with_parts(piece.parts._replace(codes=codes, scales=scales)), piece.dtype)


def _can_join(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, QuantizedTensor) and isinstance(other, QuantizedTensor):
        return one.scheme == other.scheme and rules.share_vectors(one._contents, other._contents)
    return type(one) is type(other)


def _joined(pieces: list[Any], shape: Sequence[int]) -> Tensor:
    if not isinstance(first := pieces[0], QuantizedTensor):
        return torch.cat(pieces).view(shape)
    codes, scales = (torch.cat([piece.parts[i] for piece in pieces]) for i in (0, 1))
    layout = WeightLayout.EXPERTS if len(shape) == 3 else WeightLayout.PLAIN
    parts, scheme = first.parts._replace(codes=codes, scales=scales), first.scheme._replace(weight_scale="row")
    return QuantizedTensor(Contents.of(parts, shape, scheme, layout), first.dtype)
