"""Reads GPTQ, AWQ and FP8 checkpoints, which config.json names by their `quant_method`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from quantpass.checkpoints.contents import DAMAGE, Checkpoint, foreign_weight
from quantpass.checkpoints.groups import block_weight, from_words, grouped_weight
from quantpass.checkpoints.reader import Shards
from quantpass.errors import CheckpointError

# The values that each setting may have, if it is given. Those that are not listed only say how the codes were chosen.
_READABLE: dict[str, dict[str, tuple[Any, ...]]] = {
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "rotation": (),
        "adapter": (),
    },
    "awq": {
        "bits": (4,),
        "version": ("gemm",),
        "format": ("gemm",),
        "backend": ("autoawq", "auto"),
        "pack_dtype": ("int32",),
    },
    "fp8": {"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static")},
}
METHODS = tuple(_READABLE)
_PARTS = ("qweight", "qzeros", "scales", "g_idx", "weight", "weight_scale", "weight_scale_inv", "input_scale")
# Where AWQ puts each of a word's eight outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def read(shards: Shards, config: Mapping[str, Any], dtype: torch.dtype | None) -> Checkpoint:
    method = config["quant_method"]

    def unreadable(cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot read the {method} checkpoint in {shards.folder}: {cause}. "
            "Quantize the float model with quantize_ instead."
        )

    for setting, known in _READABLE[method].items():
        if (given := config.get(setting)) and (given.lower() if isinstance(given, str) else given) not in known:
            raise unreadable(f"it has {setting}={str(given)[:60]}")
    marks = (".weight_scale", ".weight_scale_inv") if method == "fp8" else (".qweight",)
    if not (layers := [name.rpartition(".")[0] for name in shards.paths if name.endswith(marks)]):
        raise unreadable(f"no tensor's name ends in {marks[-1]}")
    taken = {f"{layer}.{part}" for layer in layers for part in _PARTS}
    tensors = {name: shards[name] for name in shards.paths if name not in taken}
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point() and tensor.itemsize > 1]
    dtype = max(floats, key=Tensor.numel).dtype if floats else dtype or torch.float32
    weight: Callable[..., Tensor] = _fp8 if method == "fp8" else _packed
    try:
        tensors |= {f"{layer}.weight": weight(shards, layer, config, dtype) for layer in layers}
    except CheckpointError:
        raise
    except DAMAGE as error:
        raise unreadable(f"its tensors do not fit its quantization_config ({error})") from error
    # AutoGPTQ gives every layer a bias, so a model may have no place for one that is all zeros.
    spare = {name for layer in layers if (name := f"{layer}.bias") in tensors and not tensors[name].any()}
    return Checkpoint(tensors, transient=frozenset(spare), as_in_memory=frozenset())


def _packed(shards: Shards, layer: str, config: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    words, zeros, scales = (shards[f"{layer}.{part}"] for part in _PARTS[:3])
    if (bits := 32 * zeros.shape[1] / scales.shape[1]) not in (4, 8):  # A config may give some layers other bits.
        raise ValueError(f"{layer} has codes of {bits:g} bits")
    zeros = from_words(zeros, bits := int(bits))
    if config["quant_method"] == "awq":
        codes, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for each in (from_words(words, 4), zeros)
        )
        codes = codes.t()
    else:
        codes = from_words(words.t(), bits)
        if "gptq_v2" not in (config.get("checkpoint_format"), config.get("format")):  # It holds each less one.
            zeros = (zeros + 1) & (2**bits - 1)
    k, group = codes.shape[1], config.get("group_size") or -1
    group = group if group > 0 and -(-k // group) == len(scales) else k // len(scales)
    groups = shards.get(f"{layer}.g_idx")
    if groups is None and config.get("desc_act") and len(scales) > 1:
        raise ValueError(f"{layer} lacks the g_idx that desc_act needs")
    return grouped_weight(f"{layer}.weight", f"uint{bits}", codes, scales.t(), zeros.t(), group, dtype, groups)


def _fp8(shards: Shards, layer: str, config: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    name, scales = f"{layer}.weight", shards.get(f"{layer}.weight_scale_inv")  # It multiplies, despite its name.
    scales = shards[f"{layer}.weight_scale"] if scales is None else scales
    if block := config.get("weight_block_size"):
        return block_weight(name, shards[name], scales, (block[0], block[1]), dtype)
    static = shards.get(f"{layer}.input_scale")
    activations = ("dynamic", "row") if static is None else ("static", "tensor")
    return foreign_weight(name, shards[name], scales, activations, dtype, input_scale=static)
