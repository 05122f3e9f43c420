"""The one place that decides whether a weight is quantized, and how.

Compiling, `explain`, `quantize_`, loading, calibration and export each describe a weight, and call `plan_weight`.
The answer never depends on the device, because one checkpoint serves every device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.formats import FLOATS
from quantpass.core.layouts import WeightLayout
from quantpass.errors import RecipeError
from quantpass.recipe import Recipe, scheme_for

SKIPPED_BY_RECIPE, TOO_SMALL = "skipped by the recipe", "too small to gain"
FEW_CHANNELS = "each filter reads too few channels to gain"
# The least K, N and N * K at which a layer gains on the CPU, from `make bench-layers`.
_SMALLEST = (64, 32, 64 * 64)
# The least share of a tap's padded block that its channels must fill.
_FILLED = 0.6


class Weight(NamedTuple):
    """All that the plan knows about a weight."""

    layers: tuple[str, ...]  # its names, less ".weight": several if it is tied
    readers: tuple[str, ...]  # those that multiply by it: none for an embedding table
    n: int  # of one expert, or of one group of a convolution
    k: int
    dtype: torch.dtype
    layout: WeightLayout = WeightLayout.PLAIN
    channels: int = 0  # that each filter reads

    @classmethod
    def of(
        cls, layers: Any, readers: Any, shape: Sequence[int], dtype: torch.dtype, layout: WeightLayout, groups: int = 1
    ) -> "Weight":
        (n, k), parts = layout.sizes(shape), shape[0] if layout.is_stack else groups
        channels = shape[1] if layout is WeightLayout.FILTERS else 0
        return cls(tuple(layers), tuple(readers), n // max(parts, 1), k, dtype, layout, channels)


def plan_weight(recipe: Recipe, weight: Weight) -> Choice:
    """The weight's scheme, or the reason that it stays in float."""
    n, k = weight.n, weight.k
    has_vocabulary = weight.layout.is_matrix and (n >= 16 * k or (n >= 30_000 and n >= 3 * k))
    role: Any = "embedding" if not weight.readers else "head" if has_vocabulary else "layer"
    # An embedding has no activations, so the settings of its tied head count.
    layer, *others = weight.readers or weight.layers[:1]
    is_filter, is_table = (
        not weight.layout.is_matrix and not weight.layout.is_stack,
        len(weight.readers) < len(weight.layers),
    )
    kind = has_vocabulary, has_vocabulary or is_table or is_filter
    choice = Choice(scheme_for(recipe, layer, *kind), weight.layout, None, role, has_vocabulary, layer)
    if reason := SKIPPED_BY_RECIPE if is_skipped(recipe, weight.layers) else _unsuited(weight):
        return choice.in_float(reason)
    if any(scheme_for(recipe, other, *kind) != choice.scheme for other in others):
        raise RecipeError(f"{' and '.join(weight.layers)} share one weight. Give them the same overrides.")
    return choice


def is_skipped(recipe: Recipe, layers: Sequence[str]) -> bool:
    return any(scheme_for(recipe, layer) is None for layer in layers)


def beyond_kernels(n: int, k: int, dtype: torch.dtype) -> str | None:
    """Why no kernel can take such a weight."""
    if dtype not in FLOATS:
        return f"{dtype} is not supported"
    if 0 in (n, k):
        return "the weight is empty"
    if k > numerics.MAX_DEPTH:
        return f"K is above {numerics.MAX_DEPTH}, where an int32 sum could overflow"
    return None


def is_large_enough(n: int, k: int) -> bool:
    """A few outputs cannot repay quantizing the input, and a short row is mostly padding."""
    return all(size >= least for size, least in zip((k, n, n * k), _SMALLEST, strict=True))


def is_adapter(name: str) -> bool:
    """peft's LoRA adapters stay in float: they are small, and are swapped through `.data`."""
    return not {"lora_A", "lora_B"}.isdisjoint(name.split("."))


def layer_of(parameter: str) -> str:
    """What patterns and reports call a parameter."""
    return parameter.removesuffix(".weight")


def _unsuited(weight: Weight) -> str | None:
    if any(map(is_adapter, weight.layers)):
        return "a LoRA adapter"
    if _is_router(weight):
        return "a router, where a small error would pick another expert"
    if weight.channels < _FILLED * numerics.padded(weight.channels):
        return FEW_CHANNELS
    gains = _saves_memory(weight) and (not weight.readers or is_large_enough(weight.n, weight.k))
    return beyond_kernels(weight.n, weight.k, weight.dtype) or (None if gains else TOO_SMALL)


def _is_router(weight: Weight) -> bool:
    """An MLP's gate may have the same name, but is not this narrow."""
    ends = [layer.split(".")[-2:] for layer in weight.readers]
    is_narrow = weight.layout.is_matrix and 2 * weight.n <= weight.k
    return is_narrow and any("router" in end or end[-1] == "gate" for end in ends)


def _saves_memory(weight: Weight) -> bool:
    """Whether a row's padded codes and its scale are smaller than its floats."""
    return numerics.padded(weight.k) + 4 < weight.k * weight.dtype.itemsize
