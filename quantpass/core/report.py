"""What `explain` returns."""

import collections
import dataclasses
import math

from tabulate import tabulate

from quantpass.core.sizes import megabytes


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
        kernel: On a GPU, the kernel that the card chose for its product.
    """

    name: str
    shape: tuple[int, ...]
    multiply_adds: int
    scheme: str | None
    reason: str | None
    error: float | None
    kernel: str | None = None


@dataclasses.dataclass(frozen=True)
class OffloadPlan:
    """What a repeated step of an offloaded model copies, and how long it is expected to wait for that.

    The times are estimates, from the two assumed rates. `quantpass bench` measures them.
    """

    budget: int
    resident_bytes: int
    moved_bytes: int
    compute_seconds: float
    stall_seconds: float
    multiply_adds_per_second: float
    bytes_per_second: float

    def __str__(self) -> str:
        return (
            f"Offload: {megabytes(self.resident_bytes)} resident within a budget of {megabytes(self.budget)}, and "
            f"{megabytes(self.moved_bytes)} moved each step.\nExpected stall: {1e3 * self.stall_seconds:.1f} ms beside "
            f"{1e3 * self.compute_seconds:.1f} ms of matmuls, assuming {self.bytes_per_second / 1e9:g} GB/s and "
            f"{self.multiply_adds_per_second / 1e12:g} T multiply-adds a second."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The matmuls that have a weight, in the order in which they ran. It prints as a table."""

    layers: tuple[Layer, ...]
    offload: OffloadPlan | None = None
    notes: tuple[str, ...] = ()  # about a GPU: kernels that were dropped, and what it lacks
    graph_breaks: tuple[str, ...] = ()  # where Dynamo split the model, and why
    recompiles: tuple[str, ...] = ()  # one for each time that this call compiled a function again, with the cause
    without_graph: tuple[str, ...] = ()  # since `quantpass.compile`: which blocks have run uncompiled, and why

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
                (layer.scheme or f"float: {layer.reason}") + f", on {layer.kernel}" * bool(layer.kernel),
            )
            for layer in self.layers
        ]
        headers = ("layer", "shape", "work", "SQNR", "scheme")
        table = tabulate(rows, headers, colalign=("left", "right", "right", "right", "left"), disable_numparse=True)
        count = sum(layer.scheme is not None for layer in self.layers)
        summary = f"Quantized: {count} of {len(self.layers)} layers, {self.coverage:.1%} of the multiply-adds."
        lines = [f"Graph break at {place}" for place in self.graph_breaks]
        lines += [
            f"Compiled {count + 1} times: {cause}" for cause, count in collections.Counter(self.recompiles).items()
        ]
        return "\n".join(
            [
                table,
                "",
                summary,
                *lines,
                *self.without_graph,
                *self.notes,
                *([str(self.offload)] if self.offload else []),
            ]
        )


def decibels(error: float) -> float:
    """The signal-to-noise ratio for a relative L2 error."""
    return math.inf if error == 0 else -20 * math.log10(error)
