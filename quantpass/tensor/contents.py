"""The codes behind a `QuantizedTensor`, which its views share."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.tensor.edits import Edits


@dataclasses.dataclass
class Contents:
    """A write replaces `parts`, and never changes the old tensors. So copies and mapped files can share them."""

    parts: QuantizedWeight
    k: int
    scheme: Scheme
    layout: WeightLayout = WeightLayout.PLAIN
    sizes: tuple[int, ...] = ()  # the float weight's shape, unless that is a matrix
    deferred: Choice | None = None  # for a weight with no values yet: how to quantize them when they come
    borrowed: bool = False  # FSDP frees and refills these codes, so a copy must not share them.
    edits: Edits | None = None
    # Caches, which `replace` clears.
    last_call: tuple[Any, Any] = (None, None)  # the last uncompiled matmul's shapes, and the function that ran it
    input_key: bytes | None = None
    flattened: Any = None

    @staticmethod
    def quantized(weight: Tensor, choice: Choice, vectors: Sequence[Tensor | None] | None = None) -> "Contents":
        """Quantizes a float weight. `vectors` are a pre-scale and a static scale to use in place of the choice's."""
        assert choice.scheme is not None
        if vectors is None and choice.statistics is not None:
            choice.statistics.check(choice.layer, weight)
        pre_scale, input_scale = (None if v is None else v.to(weight.device) for v in vectors or choice.vectors)
        matrix, pre_scale = choice.layout.matrix(weight.detach()), choice.layout.for_columns(pre_scale, weight.shape)
        if choice.rounded is not None:
            parts = QuantizedWeight(*choice.rounded[:2], pre_scale).each(lambda part: part.to(weight.device))
        else:
            parts = numerics.quantize_weight(matrix, *choice.scheme.weight_settings, pre_scale, choice.centred)
        return Contents.of(parts._replace(input_scale=input_scale), weight.shape, choice.scheme, choice.layout)

    @staticmethod
    def of(
        parts: QuantizedWeight, shape: Sequence[int], scheme: Scheme, layout: WeightLayout, **more: Any
    ) -> "Contents":
        return Contents(parts, layout.sizes(shape)[1], scheme, layout, () if layout.is_matrix else tuple(shape), **more)

    @staticmethod
    def waiting(shape: Sequence[int], choice: Choice) -> "Contents":
        """Contents on the meta device, for a weight that gets its values later."""
        assert choice.scheme is not None
        (n, k), (pre_scale, input_scale) = choice.layout.sizes(shape), choice.vectors
        sizes = (k * (choice.centred or pre_scale is not None), k * choice.centred, int(input_scale is not None))
        vectors = [torch.empty(size, dtype=torch.float32, device="meta") if size else None for size in sizes]
        blanks = numerics.blank_weight(torch.empty(0, device="meta"), choice.scheme.format, n, k)
        # Statistics are checked against the whole weight. Without them, a rank can quantize just its own rows.
        choice = choice if any(sizes) or choice.rounded else choice._replace(statistics=None)
        return Contents.of(QuantizedWeight(*blanks, *vectors), shape, choice.scheme, choice.layout, deferred=choice)  # type: ignore[arg-type]

    @classmethod
    def from_description(cls, parts: Iterable[Any], k: int, scheme: str, layout: Any) -> Self:
        layout, sizes = layout if isinstance(layout, tuple) else (layout, ())
        return cls(QuantizedWeight(*parts), k, Scheme.decode(scheme), WeightLayout(layout), sizes)

    def description(self) -> tuple[int, str, Any]:
        """Everything but the parts, as plain values. Users' pickles hold these, so they must not change."""
        return self.k, self.scheme.encode(), (self.layout.in_files, self.sizes) if self.sizes else self.layout.in_files

    def with_parts(
        self, parts: QuantizedWeight, edits: Edits | None = None, scheme: Scheme | None = None
    ) -> "Contents":
        return Contents(parts, self.k, scheme or self.scheme, self.layout, self.sizes, edits=edits)

    def replace(self, parts: QuantizedWeight, edits: Edits | None = None, scheme: Scheme | None = None) -> None:
        self.parts, self.edits, self.scheme, self.last_call = parts, edits, scheme or self.scheme, (None, None)
        self.input_key = self.flattened = self.deferred = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The float weight's."""
        return self.sizes or self.layout.ordered((self.parts.codes.shape[0], self.k))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    def values(self) -> Tensor:
        """In fp32, and in the float weight's shape."""
        floats = numerics.dequantize_weight(self.parts, self.k, self.scheme.format, self.scheme.rotate, torch.float32)
        return self.layout.parameter(floats, self.shape)

    def matrix(self) -> Tensor:
        """The values, as [N, K]."""
        return self.layout.matrix(self.values())

    def fingerprint(self) -> str:
        """Tells weights apart by their settings, scales and vectors, which are far quicker to read than the codes."""
        digest = hashlib.sha256(repr((self.shape, self.scheme)).encode())
        for part in self.parts[1:]:
            digest.update(b"|" if part is None or part.is_meta else part.cpu().numpy().tobytes())
        return digest.hexdigest()


def unfilled(part: Tensor, device: Any) -> Tensor:
    """A part of a deferred weight, moved off the meta device. Its scales are NaN, so that using it too early shows."""
    return torch.full(part.shape, torch.nan if part.is_floating_point() else 0, dtype=part.dtype, device=device)
