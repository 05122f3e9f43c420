"""Other tools' 4-bit weights whose codes index a table: MXFP4, NVFP4, and bitsandbytes' NF4 and FP4."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.checkpoints.contents import as_scales, checked_weight
from quantpass.checkpoints.groups import grouped_weight, nibbles
from quantpass.checkpoints.reader import Shards
from quantpass.core import formats, numerics
from quantpass.core.layouts import STACKS
from quantpass.errors import CheckpointError
from quantpass.recipe import Scheme
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents

MXFP4, NVFP4 = formats.FOREIGN["mxfp4", 32], formats.FOREIGN["nvfp4", 16]
_SCALE_TYPES = {MXFP4: (torch.uint8, torch.float8_e8m0fnu), NVFP4: (torch.float8_e4m3fn,)}
_STATE = ".quant_state.bitsandbytes__"


def e2m1_weight(
    name: str, format: formats.Foreign, packed: Tensor, scales: Tensor, factor: Tensor | None, dtype: torch.dtype
) -> QuantizedTensor:
    """`packed` is [N, K / 2], with the low nibble first. `factor` multiplies the whole weight."""
    codes = nibbles(packed)
    (n, k), depth = codes.shape, numerics.padded(codes.shape[1])
    if scales.dtype not in _SCALE_TYPES[format] or scales.shape != (n, format.groups(k)):
        raise CheckpointError(
            f"The scales of {name} are {scales.dtype} {list(scales.shape)}, which does not fit {format.name}. "
            "Copy it again."
        )
    if not numerics.is_finite(format.scale_values(scales := scales.view(torch.uint8))):
        raise CheckpointError(f"The scales of {name} hold NaN. Copy the checkpoint again, or repair it.")
    rows = format.pack(F.pad(codes, (0, depth - k)), F.pad(scales, (0, format.groups(depth) - scales.shape[1])))
    factors = torch.ones(n, dtype=torch.float32) * (1 if factor is None else as_scales(name, factor).reshape(()))
    scheme = Scheme(format.name, "float", "row", "row", rotate=False)
    return checked_weight(name, Contents(numerics.QuantizedWeight(rows, factors), k, scheme), dtype)


def mxfp4_parts(shards: Shards) -> dict[str, list[str]]:
    names = [name.removesuffix("_blocks") for name in shards.paths if name.endswith("_blocks")]
    return {name: [f"{name}_blocks", f"{name}_scales"] for name in names}


def mxfp4(shards: Shards, name: str, config: Mapping[str, Any], dtype: torch.dtype) -> QuantizedTensor:
    """gpt-oss's experts. The file has a row for each output, and the model a column."""
    blocks, scales = shards[f"{name}_blocks"], shards[f"{name}_scales"]
    experts, n, groups, _ = blocks.shape
    rows = e2m1_weight(name, MXFP4, blocks.reshape(experts * n, 16 * groups), scales.flatten(0, 1), None, dtype)
    return QuantizedTensor(Contents.of(rows.parts, (experts, 32 * groups, n), rows.scheme, STACKS[1]), dtype)


def modelopt_parts(shards: Shards) -> dict[str, list[str]]:
    """The scales for 4-bit inputs, and for a key-value cache in FP8, are not needed."""
    layers = [name.removesuffix(".weight_scale_2") for name in shards.paths if name.endswith(".weight_scale_2")]
    parts = ("weight", "weight_scale", "weight_scale_2", "input_scale", "k_scale", "v_scale")
    return {f"{layer}.weight": [f"{layer}.{part}" for part in parts] for layer in layers}


def modelopt(shards: Shards, name: str, config: Mapping[str, Any], dtype: torch.dtype) -> QuantizedTensor:
    return e2m1_weight(name, NVFP4, shards[name], shards[f"{name}_scale"], shards[f"{name}_scale_2"], dtype)


def bitsandbytes_parts(shards: Shards) -> dict[str, list[str]]:
    states = {name.partition(_STATE)[0]: name for name in shards.paths if _STATE in name}
    parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
    return {name: [name, state, *(f"{name}.{part}" for part in parts)] for name, state in states.items()}


def bitsandbytes(shards: Shards, name: str, config: Mapping[str, Any], dtype: torch.dtype) -> QuantizedTensor:
    """Its blocks run through the flattened weight, and so may lie across two rows."""
    kind = next((each for each in ("nf4", "fp4") if name + _STATE + each in shards), None)
    if kind is None or not torch.allclose(shards[f"{name}.quant_map"], torch.tensor(formats.TABLES[kind]), 0, 1e-6):
        raise ValueError(f"the table of {name} is neither NF4's nor FP4's")
    state = json.loads(shards[name + _STATE + kind].numpy().tobytes())
    (n, k), block, scales = state["shape"], state["blocksize"], shards[f"{name}.absmax"]
    if "nested_blocksize" in state:
        outer = shards[f"{name}.nested_absmax"][torch.arange(len(scales)) // state["nested_blocksize"]]
        scales = shards[f"{name}.nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    if (group := math.gcd(k, block)) % 32:
        raise CheckpointError(
            f"{name} has rows of {k} in blocks of {block}, and only multiples of 32 can be read. "
            "Quantize the float model with quantize_ instead."
        )
    octets = shards[name].flatten().view(torch.uint8)
    codes = nibbles(octets << 4 | octets >> 4).view(n, k)
    scales = scales[torch.arange(n * k // group) * group // block].view(n, -1)
    return grouped_weight(name, kind, codes, scales, None, group, dtype)
