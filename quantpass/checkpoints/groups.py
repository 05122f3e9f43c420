"""Other tools' weights with a scale for each group of inputs. Their codes are rearranged, and never rounded again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.checkpoints.contents import as_scales, checked_weight, distinct
from quantpass.core import formats, numerics
from quantpass.errors import CheckpointError
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, Scheme, scheme_for
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents


def nibbles(octets: Tensor) -> Tensor:
    """The two codes in each byte along the last axis, with the low one first."""
    if octets.dtype != torch.uint8:
        raise TypeError(f"codes are packed as {octets.dtype}")
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def from_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes in int32 words, along the last axis, with the lowest bits first."""
    if words.dtype != torch.int32:
        raise TypeError(f"codes are packed as {words.dtype}")
    octets = words.contiguous().view(torch.uint8)
    if bits in (4, 8):
        return octets if bits == 8 else nibbles(octets)
    # Eight codes fill `bits` bytes, and may lie across two of them.
    octets = F.pad(octets, (0, -octets.shape[-1] % bits)).unflatten(-1, (-1, bits))
    runs = F.pad(octets, (0, 8 - bits)).contiguous().view(torch.int64)
    return torch.cat([((runs >> bits * index) & (2**bits - 1)).byte() for index in range(8)], -1).flatten(-2)


def kind_for(bits: int) -> str:
    """Codes of other widths are held in the next wider ones."""
    return "uint4" if bits <= 4 else "uint8"


def to_words(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits))).contiguous()
    return (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)


def grouped_weight(
    name: str,
    kind: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group: int,
    dtype: torch.dtype,
    groups: Tensor | None = None,
) -> QuantizedTensor:
    """`codes` are [N, K] bytes of the kind that `formats.FOREIGN` names. `scales` and `zeros` are [N, K / group].

    `groups` gives each input's group, if they are not in order.
    """
    (n, k), order = codes.shape, None
    own = next((size for size in sorted(formats.GROUPS, reverse=True) if group % size == 0 or group >= k), None)
    if own is None or group < 1:
        raise CheckpointError(
            f"{name} has groups of {group}, and only multiples of 32 can be read. "
            "Quantize the float model with quantize_ instead."
        )
    sides, count = [as_scales(name, scales), *([] if zeros is None else [zeros])], -(-k // group)
    if any(side.shape != (n, count) for side in sides) or not numerics.is_finite(sides[0]):
        raise CheckpointError(f"The scales of {name} do not fit groups of {group}, or are not finite. Copy it again.")
    if groups is not None and not torch.equal(groups.long(), usual := torch.arange(k) // group):
        if not torch.equal((found := groups.long().sort(stable=True)).values, usual):
            raise CheckpointError(f"The g_idx of {name} does not give groups of {group}. Copy it again.")
        codes, order = codes[:, found.indices], found.indices.int()
    format, depth = formats.FOREIGN[kind, own], numerics.padded(k)
    sources = (torch.arange(format.groups(depth)) * own // group).clamp_max(count - 1)
    rows = format.pack(F.pad(codes, (0, depth - k)), *(side[:, sources] for side in sides))
    parts = numerics.QuantizedWeight(rows, torch.ones(n, dtype=torch.float32), order=order)
    return checked_weight(name, Contents(parts, k, Scheme(format.name, "float", "row", "row", rotate=False)), dtype)


def block_weight(
    name: str, codes: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> QuantizedTensor:
    """FP8 codes with a scale for each block of rows and columns."""
    if codes.dtype != formats.FP8.element or codes.dim() != 2 or len(scales) != -(-len(codes) // block[0]):
        raise CheckpointError(
            f"{name} is {codes.dtype} {list(codes.shape)} with scales {list(scales.shape)}. Only e4m3 matrices in "
            f"blocks of {list(block)} can be read. Quantize the float model with quantize_ instead."
        )
    if not numerics.is_finite(codes):
        raise CheckpointError(f"{name} holds NaN. Copy the checkpoint again, or repair it.")
    scales = as_scales(name, scales).repeat_interleave(block[0], 0)[: len(codes)]
    return grouped_weight(name, "fp8", codes.view(torch.uint8), scales, torch.zeros_like(scales), block[1], dtype)


def with_int8_rows(weight: QuantizedTensor) -> QuantizedTensor:
    """The same codes with dynamic int8 activations, if it is weight-only and they can meet those."""
    if weight.scheme.activations != "float" or weight.scheme.format.rows is not formats.INT8:
        return weight
    scheme = weight.scheme._replace(activations="dynamic")
    return QuantizedTensor(weight._contents.with_parts(weight.parts, scheme=scheme), weight.dtype)


def by_recipe(tensors: dict[str, Tensor], recipe: Recipe | None) -> dict[str, Tensor]:
    """Another tool's tensors, with int8 rows for the layers to which the recipe gives dynamic activations."""
    changed = dict(tensors)
    for name, first, tensor in distinct(tensors) if recipe else ():
        scheme = scheme_for(recipe, layer_of(first))  # type: ignore[arg-type]
        if isinstance(tensor, QuantizedTensor) and scheme is not None and scheme.activations == "dynamic":
            changed[name] = with_int8_rows(tensor) if name == first else changed[first]
    return changed
