"""What `explain` returns."""

import dataclasses
import math

from tabulate import tabulate


@dataclasses.dataclass(frozen=True)
class Layer:
    """One matmul that has a weight. Exactly one of `scheme` and `reason` is set.

    Attributes:
        name: The layer's name in the model.
        shape: The weight's shape. For a linear layer it is (outputs, inputs), however it is stored.
        multiply_adds: Over all of the layer's calls.
        scheme: How the layer is quantized.
        reason: Why it stays in float.
        error: The relative L2 error of its output, given the float model's input. None in float.
    """

    name: str
    shape: tuple[int, ...]
    multiply_adds: int
    scheme: str | None
    reason: str | None
    error: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The matmuls that have a weight, in the order in which they ran. It prints as a table."""

    layers: tuple[Layer, ...]

    @property
    def coverage(self) -> float:
        """The quantized share of the layers' multiply-adds, from 0 to 1. With no layers it is 0."""
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.scheme) / total if total else 0.0

    def __repr__(self) -> str:
        if not self.layers:
            return "No matmul with a weight ran, so there is nothing to quantize."
        total = max(sum(layer.multiply_adds for layer in self.layers), 1)
        rows = [
            (
                layer.name,
                " x ".join(map(str, layer.shape)),
                f"{layer.multiply_adds / total:.1%}",
                "" if layer.error is None else f"{decibels(layer.error):.1f} dB",
                layer.scheme or f"float: {layer.reason}",
            )
            for layer in self.layers
        ]
        headers = ("layer", "shape", "work", "SQNR", "scheme")
        table = tabulate(rows, headers, colalign=("left", "right", "right", "right", "left"), disable_numparse=True)
        count = sum(layer.scheme is not None for layer in self.layers)
        return f"{table}\n\nQuantized: {count} of {len(self.layers)} layers, {self.coverage:.1%} of the multiply-adds."


def decibels(error: float) -> float:
    """The signal-to-noise ratio for a relative L2 error."""
    return math.inf if error == 0 else -20 * math.log10(error)
