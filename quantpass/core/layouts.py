"""How a parameter is seen as a matrix of N outputs by K inputs."""

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class WeightLayout(enum.Enum):
    """Files and pickles store the value, under the name "transposed"."""

    PLAIN = False  # [N, K], as in nn.Linear
    TRANSPOSED = True  # [K, N], as in GPT-2's Conv1D

    def matrix(self, weight: Tensor) -> Tensor:
        """The parameter as an [N, K] view. Given such a matrix, this returns the parameter's form."""
        return weight.t() if self.value else weight

    def ordered(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        """The same for sizes or strides."""
        first, second = pair
        return (second, first) if self.value else (first, second)
