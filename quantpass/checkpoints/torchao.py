"""Reads the int8 and FP8 weights that torchao writes to safetensors."""

import json
from typing import Any

import torch
from torch import Tensor

from quantpass.checkpoints.contents import DAMAGE, Checkpoint, foreign_weight
from quantpass.checkpoints.groups import block_weight
from quantpass.checkpoints.reader import Shards
from quantpass.errors import CheckpointError

KEY = "tensor_names"
# The parts and the fields that are understood. Any other must be empty.
_PARTS = ("qdata", "scale", "zero_point", "act_quant_scale", "act_quant_zero_point", "act_pre_scale")
_FIELDS = ("block_size", "dtype", "act_quant_kwargs", "mm_config", "kernel_preference")
_INPUT_FIELDS = ("granularity", "mapping_type", "float8_dtype", "mm_config", "kernel_preference")


def read(shards: Shards) -> Checkpoint:
    try:
        names = json.loads(shards.metadata[KEY])
        descriptions = {name: json.loads(shards.metadata[name]) for name in names}
        # transformers drops a tied weight's second name from the files, and leaves it in this list.
        plain = {
            name: shards[name] for name, spec in descriptions.items() if spec["_type"] == "Tensor" and name in shards
        }
        packed = {name: _weight(shards, name, spec) for name, spec in descriptions.items() if spec["_type"] != "Tensor"}
    except CheckpointError:
        raise
    except DAMAGE as error:
        raise CheckpointError(
            f"torchao's description in {shards.folder} is damaged ({error!r}). Save it again."
        ) from error
    return Checkpoint(plain | packed, as_in_memory=frozenset())


def _weight(shards: Shards, name: str, spec: dict[str, Any]) -> Tensor:
    def refuse(cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {name} from {shards.folder}: {cause}. Only torchao's Float8Tensor and symmetric "
            "Int8Tensor can be read. Quantize the float model with quantize_ instead."
        )

    if spec["_type"] not in ("Int8Tensor", "Float8Tensor"):
        raise refuse(f"it is a {spec['_type']}")
    module, _, member = name.rpartition(".")
    parts = {part: shards[f"{module}._{member}_{part}"] for part in spec["_tensor_data_names"]}
    if any(part.endswith("zero_point") and tensor.any() for part, tensor in parts.items()):
        raise refuse("it has zero points")
    dtype, block = getattr(torch, spec["_data"]["dtype"]["_data"]), spec["_data"]["block_size"]
    if parts["scale"].numel() > 1 and (parts["scale"].shape[-1] != 1 or block[0] != 1):
        if spec["_type"] == "Float8Tensor":
            return block_weight(name, parts["qdata"], parts["scale"], block, dtype)
        raise refuse("its scales are not by row")
    inputs, static = spec["_data"].get("act_quant_kwargs"), parts.get("act_quant_scale")
    if static is not None and static.numel() > 1:
        raise refuse("it has a static scale for each row of its input")
    unknown = [part for part in parts if part not in _PARTS]
    for fields, known in ((spec["_data"], _FIELDS), (inputs["_data"] if inputs else {}, _INPUT_FIELDS)):
        unknown += [field for field, given in fields.items() if given and field not in known]
    if unknown:
        raise refuse(f"it has {unknown[0]}")
    activations = ("float", "row")
    if inputs is not None:
        if (mapping := inputs["_data"].get("mapping_type", {}).get("_data", "SYMMETRIC")) != "SYMMETRIC":
            raise refuse(f"its activations are {mapping}")
        granularity = inputs["_data"]["granularity"]
        is_by_row = granularity["_type"] == "PerRow" and granularity.get("_data", {}).get("dim", -1) == -1
        if not is_by_row and granularity["_type"] != "PerTensor":
            raise refuse(f"its activations are scaled {granularity}")
        per_tensor = static is not None or not is_by_row
        activations = ("dynamic" if static is None else "static", "tensor" if per_tensor else "row")
    extras = {"pre_scale": parts.get("act_pre_scale"), "input_scale": static}
    return foreign_weight(name, parts["qdata"], parts["scale"], activations, dtype, **extras)
