"""How a parameter is seen as a matrix, with one row for each output."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from quantpass.core.numerics import padded


class WeightLayout(enum.Enum):
    PLAIN = "plain"  # [N, K], as in nn.Linear
    TRANSPOSED = "transposed"  # [K, N], as in GPT-2's Conv1D
    EXPERTS = "experts"  # [E, N, K]. The matrix has each expert's rows in turn.
    TRANSPOSED_EXPERTS = "transposed experts"  # [E, K, N]
    PATCHES = "patches"  # [N, C, *taps], of a convolution whose windows do not overlap. A row is a flattened filter.
    FILTERS = "filters"  # [N, C, *taps], of any other. A row has each tap's channels in turn, padded to whole blocks.

    @property
    def in_files(self) -> bool | str:
        """What files and pickles store under the name "transposed". `WeightLayout(...)` reads it."""
        return self.is_transposed if self.is_matrix else self.value

    @classmethod
    def _missing_(cls, value: Any) -> "WeightLayout | None":
        return MATRICES[value] if isinstance(value, bool) else None

    @property
    def is_matrix(self) -> bool:
        return self in MATRICES

    @property
    def is_stack(self) -> bool:
        return self in STACKS

    @property
    def is_transposed(self) -> bool:
        return self in (WeightLayout.TRANSPOSED, WeightLayout.TRANSPOSED_EXPERTS)

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) in ((2,) if self.is_matrix else (3,) if self.is_stack else (3, 4, 5))

    def ordered(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        """A matrix's two sizes or strides, with the outputs' first. It is its own inverse."""
        first, second = pair
        return (second, first) if self.is_transposed else (first, second)

    def sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """The matrix's, for a parameter of this shape."""
        if self is WeightLayout.FILTERS:
            return shape[0], math.prod(shape[2:]) * padded(shape[1])
        if self is WeightLayout.PATCHES:
            return shape[0], math.prod(shape[1:])
        n, k = self.ordered(shape[-2:])
        return math.prod(shape[:-2]) * n, k

    def inputs(self, shape: Sequence[int]) -> int:
        """The length of a row of the layer's input."""
        return shape[1] if self is WeightLayout.FILTERS else self.sizes(shape)[1]

    def lines(self, weight: Tensor) -> Tensor:
        """Each run of weights that meets one row of the input, as a row. A filter has one for each tap."""
        if self is WeightLayout.PATCHES:
            return weight.flatten(1)
        return (weight.movedim(1, -1) if self is WeightLayout.FILTERS else self._upright(weight)).flatten(0, -2)

    def matrix(self, weight: Tensor) -> Tensor:
        lines = self.lines(weight)
        if self is WeightLayout.FILTERS:
            return F.pad(lines, (0, padded(weight.shape[1]) - weight.shape[1])).reshape(self.sizes(weight.shape))
        return lines

    def parameter(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `matrix`, as a view."""
        if self is WeightLayout.FILTERS:
            return matrix.unflatten(1, (*shape[2:], -1))[..., : shape[1]].movedim(-1, 1)
        if self is WeightLayout.PATCHES:
            return matrix.unflatten(1, tuple(shape[1:]))
        return self._upright(matrix.unflatten(0, (shape[0], -1)) if self.is_stack else matrix)

    def padding(self, codes: Tensor, shape: Sequence[int]) -> Tensor:
        """A view of the codes that stand for none of the parameter's elements. The rotation fills them."""
        count = self.inputs(shape)
        return (codes.unflatten(1, (-1, padded(count))) if self is WeightLayout.FILTERS else codes)[..., count:]

    def for_columns(self, factors: Tensor | None, shape: Sequence[int]) -> Tensor | None:
        """A factor for each of the matrix's columns, from one for each input."""
        if factors is None or self is not WeightLayout.FILTERS or len(factors) != shape[1]:
            return factors
        return F.pad(factors, (0, padded(shape[1]) - shape[1]), value=1.0).repeat(math.prod(shape[2:]))

    def _upright(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed else tensor


MATRICES = (WeightLayout.PLAIN, WeightLayout.TRANSPOSED)
STACKS = (WeightLayout.EXPERTS, WeightLayout.TRANSPOSED_EXPERTS)
