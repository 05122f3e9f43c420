"""What a GPU is, and which kernels it may run."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from quantpass.core.formats import FP8, INT8, Format, Grouped
from quantpass.lowering.triton import tiles

# The kernel that every card has: the vendor's library for a product, and plain Inductor ops for the rest.
VENDOR = "vendor"


class Card(NamedTuple):
    device: torch.device
    name: str
    capability: int | None  # such as 90, and None for AMD
    multiprocessors: int

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"

    @property
    def target(self) -> str:
        return f"sm_{self.capability}" if self.capability else "ROCm"

    @property
    def architecture(self) -> tiles.Architecture | None:
        """None if we have no templates for this card."""
        return tiles.ARCHITECTURES.get(self.capability or 0)

    @property
    def formats(self) -> tuple[Format, ...]:
        """Those that its tensor cores multiply."""
        return (INT8, FP8) if (self.capability or 0) >= 89 else (INT8,)

    def advice(self, rows: Format) -> str | None:
        """What a user should know of this card, for activation codes of this format."""
        if self.architecture is None:
            return (
                f"quantpass has no kernels of its own for {self}. Layers run on the vendor route: the same "
                "arithmetic through the card's own library, in more launches."
            )
        if self.architecture.has_slow_int8 and rows is INT8:
            return f"int8 is slow on {self}. For speed on this card, use FP8: quantpass.fp8_backend."
        return None

    def gemms(
        self, rows: Format, one_row: bool, gathers: bool = False, weights: Format = INT8
    ) -> dict[str, tiles.Candidate]:
        """The GEMM templates for activation codes of this format, by name.

        Convolutions and experts gather their operands, which neither the copy engine nor the kernels for one row do.
        The copy engine cannot unpack grouped weights either.
        """
        if self.architecture is None:
            return {}
        kind = rows.name if rows.is_quantized else "half" if rows.bits == 16 else "float"
        tiled = self.architecture.gemms.get(kind, {})
        if gathers or isinstance(weights, Grouped):
            tiled = {name: each for name, each in tiled.items() if not each.tma}
        found = tiles.GEMVS | dict([*tiled.items()][:1]) if one_row and not gathers else tiled
        return {self.kernel_name(name): candidate for name, candidate in found.items()}

    def kernel_name(self, template: str) -> str:
        """It holds the target, so that a saved graph cannot bring its choice to another architecture."""
        return f"{self.target}-{template}"


def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else 10 * properties.major + properties.minor
    return Card(device, properties.name, capability, properties.multi_processor_count)


def working_on(device: torch.device) -> Any:
    """A context in which any thread has this card as its current one, and the stream that the caller has now.

    Triton and Inductor load kernels and allocate on the current card, which would give cuda:0 a context.
    """
    stream = torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield

    return context()
