"""Reads compressed-tensors."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import torch

from quantpass.checkpoints.contents import DAMAGE, Checkpoint, as_scales, foreign_weight
from quantpass.checkpoints.groups import block_weight, from_words, grouped_weight, kind_for, with_int8_rows
from quantpass.checkpoints.reader import Shards
from quantpass.checkpoints.tables import MXFP4, NVFP4, e2m1_weight
from quantpass.errors import CheckpointError
from quantpass.tensor import QuantizedTensor

_COMPANIONS = (
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_zero_point",
    "weight_global_scale",
    "input_global_scale",
)
# The fields of a config that are understood or change no value. Any other must be empty.
_KNOWN = {
    "config": "config_groups quant_method format quantization_status ignore version global_compression_ratio "
    "sparsity_config",
    "group": "targets weights input_activations format",
    "scheme": "num_bits type symmetric strategy dynamic observer observer_kwargs scale_dtype zp_dtype",
    "grouped scheme": "num_bits type symmetric strategy observer observer_kwargs scale_dtype zp_dtype group_size "
    "block_structure actorder",
}
_KINDS = ("int", "float", "naive", "pack", "mxfp8", "mxfp4-pack", "nvfp4-pack")
_FORMATS = (None, "mixed-precision", *(f"{kind}-quantized" for kind in _KINDS))


def read(shards: Shards, config: Mapping[str, Any], dtype: torch.dtype | None) -> Checkpoint:
    layers = [name.removesuffix(".weight_scale") for name in shards.paths if name.endswith(".weight_scale")]
    taken = {f"{layer}.{part}" for layer in layers for part in (*_COMPANIONS, "weight")}
    tensors = {name: shards[name] for name in shards.paths if name not in taken}
    floats = collections.Counter(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    usual = max(floats, key=floats.__getitem__, default=torch.float32)
    try:
        _check_fields(shards, "config", config)
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise _unreadable(shards, "its weights are compressed as sparse")
        groups = list(config["config_groups"].values())
        for layer in layers:
            own = _dtype_of(shards, layer, dtype) or usual
            tensors[f"{layer}.weight"] = _weight(shards, layer, _group_of(shards, layer, groups), own)
    except CheckpointError:
        raise
    except (*DAMAGE, re.error) as error:
        raise _unreadable(shards, f"its quantization_config is incomplete ({error!r})") from error
    return Checkpoint(tensors, as_in_memory=frozenset())


def _check_fields(shards: Shards, level: str, fields: Mapping[str, Any]) -> None:
    for name, given in fields.items():
        is_known = name in _KNOWN[level].split() and (name != "format" or given in _FORMATS)
        if given and not is_known:
            raise _unreadable(shards, f"it has {name}={str(given)[:60]}")


def _dtype_of(shards: Shards, layer: str, configured: torch.dtype | None) -> torch.dtype | None:
    """Works out a layer's float type, which the format does not record. fp32 scales say nothing about it."""
    bias, scales = shards.get(f"{layer}.bias"), shards[f"{layer}.weight_scale"]
    if bias is not None and bias.is_floating_point():
        return bias.dtype
    return configured or (scales.dtype if scales.itemsize == 2 else None)


def _unreadable(shards: Shards, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot read the compressed-tensors checkpoint in {shards.folder}: {cause}. Only integer, FP8 and FP4 weights "
        "can be read, with symmetric activations. Quantize the float model with quantize_ instead."
    )


def _group_of(shards: Shards, layer: str, groups: list[Any]) -> Any:
    """The config group that covers a layer. A name wins over a regular expression, and both win over a class."""
    for matches in (
        lambda target: target == layer,
        lambda target: target.startswith("re:") and re.match(target[3:], layer),
        lambda target: target == "Linear",
    ):
        for group in groups:
            if any(map(matches, group["targets"])):
                return group
    if len(groups) > 1:  # Their targets are classes, which the files do not show.
        raise _unreadable(shards, f"nothing tells which of its groups {layer} is in")
    return groups[0]


def _spelled_out(settings: Mapping[str, Any] | None) -> Any:
    """With the format's defaults, and without the spellings that change nothing."""
    if settings is None:
        return None
    found: dict[str, Any] = {"num_bits": 8, "type": "int", "symmetric": True}
    found |= {name: given for name, given in settings.items() if given is not None}
    size = found.pop("group_size", None)
    found.setdefault("strategy", "tensor" if size is None else "group" if size > 0 else "channel")
    if found.get("actorder") in ("static", "weight"):  # The columns were sorted only while the codes were chosen.
        del found["actorder"]
    return found | ({"group_size": size} if size and size > 0 else {})


def _weight(shards: Shards, layer: str, group: Any, dtype: torch.dtype) -> QuantizedTensor:
    _check_fields(shards, "group", group)
    weights, inputs = _spelled_out(group["weights"]), _spelled_out(group.get("input_activations"))
    if weights["num_bits"] < 8 or weights["strategy"] in ("group", "block") or not weights["symmetric"]:
        wanted = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
        stored = _grouped(shards, layer, weights, dtype)
        return with_int8_rows(stored) if wanted.items() <= (inputs or {}).items() else stored
    kind = "float" if weights.get("type") == "float" else "int"
    for what, settings, strategies in (("weights", weights, "channel"), ("activations", inputs, "token")):
        if settings is None:
            continue
        found = tuple(settings.get(key) for key in ("type", "num_bits", "symmetric", "strategy"))
        if found[:3] != (kind, 8, True) or found[3] not in (strategies, "tensor"):
            described = "{} {}-bit, symmetric={}, by {}".format(*found)
            raise _unreadable(shards, f"the {what} of {layer} are {described}")
        _check_fields(shards, "scheme", settings)
        if settings.get("dynamic") not in (None, False, what == "activations"):
            raise _unreadable(shards, f"the {what} of {layer} have dynamic={settings['dynamic']}")
    for name in (f"{layer}.weight_zero_point", f"{layer}.input_zero_point"):
        if name in shards and shards[name].float().any():
            raise _unreadable(shards, f"{name} is not zero")
    if f"{layer}.weight_packed" in shards:
        k = int(shards[f"{layer}.weight_shape"][-1])
        codes = shards[f"{layer}.weight_packed"].view(torch.int8)[..., :k] ^ -128
    else:
        codes = shards[f"{layer}.weight"]
    static = shards[f"{layer}.input_scale"] if inputs and not inputs.get("dynamic") else None
    mode = "float" if inputs is None else "dynamic" if static is None else "static"
    activations = (mode, "tensor" if inputs and inputs["strategy"] == "tensor" else "row")
    scales = shards[f"{layer}.weight_scale"]
    return foreign_weight(f"{layer}.weight", codes, scales, activations, dtype, input_scale=static)


def _grouped(shards: Shards, layer: str, settings: Any, dtype: torch.dtype) -> QuantizedTensor:
    """As a weight-only layer."""
    name, bits, strategy = f"{layer}.weight", settings["num_bits"], settings["strategy"]
    floats = (4, 8), ("group", "tensor_group") if bits == 4 else ("group", "block")
    kinds = {"int": (range(2, 9), ("group", "channel")), "float": floats}[settings["type"]]
    if bits not in kinds[0] or strategy not in kinds[1]:
        raise _unreadable(shards, f"the weights of {layer} are {settings['type']} {bits}-bit, by {strategy}")
    _check_fields(shards, "grouped scheme", settings)
    if (settings["type"], bits) == ("float", 4):
        format, factor = (MXFP4, None) if strategy == "group" else (NVFP4, 1 / shards[f"{name}_global_scale"])
        return e2m1_weight(name, format, shards[f"{name}_packed"], shards[f"{name}_scale"], factor, dtype)
    scales = as_scales(name, shards[f"{name}_scale"], settings["type"] == "float" and settings.get("group_size") == 32)
    if settings["type"] == "float":
        return block_weight(
            name, shards[name], scales, settings.get("block_structure") or (1, settings["group_size"]), dtype
        )
    middle = 1 << (bits - 1)
    if f"{name}_packed" in shards:
        words, k = shards[f"{name}_packed"], int(shards[f"{name}_shape"][-1])
        if words.shape[1] != -(-k * bits // 32):
            raise _unreadable(shards, f"the {bits}-bit codes of {layer} do not fill their words")
        codes = from_words(words, bits)[:, :k]
    else:
        codes = (shards[name].short() + middle).byte()
    zeros = torch.zeros_like(scales) if settings["symmetric"] else shards[f"{name}_zero_point"]
    zeros = from_words(zeros.t(), bits).t()[: len(codes)] if zeros.dtype == torch.int32 else zeros.short() + middle
    groups, group = shards.get(f"{name}_g_idx"), settings.get("group_size") if strategy == "group" else codes.shape[1]
    return grouped_weight(name, kind_for(bits), codes, scales, zeros, group, dtype, groups)
