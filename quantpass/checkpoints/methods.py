"""Reads the checkpoints that config.json names by their `quant_method`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.checkpoints import tables
from quantpass.checkpoints.contents import DAMAGE, Checkpoint, as_scales, checked_weight, foreign_weight
from quantpass.checkpoints.groups import block_weight, from_words, grouped_weight, kind_for
from quantpass.checkpoints.reader import Shards
from quantpass.core.layouts import STACKS
from quantpass.errors import CheckpointError
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents


class _Method(NamedTuple):
    parts: Callable[
        [Shards], dict[str, list[str]]
    ]  # each quantized weight's name, with those that its tensors may have
    weight: Callable[[Shards, str, Mapping[str, Any], torch.dtype], QuantizedTensor]
    ending: str  # of one of those tensors' names
    # The values that each setting may have, if it is given. Those that are not listed only say how codes were chosen.
    readable: dict[str, tuple[Any, ...]]


_PACKED_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_SCALES, _INPUT_SCALES = ("_scale_inv", "_scale"), ("input_scale", "activation_scale")  # Most tools multiply by either.
_BEFORE_AN_ACTIVATION = ("c_fc", "dense_h_to_4h", "fc1", "fc_in", "up_proj")
# Where AWQ puts each of a word's eight outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def read(shards: Shards, config: Mapping[str, Any], dtype: torch.dtype | None) -> Checkpoint:
    method = config["quant_method"]

    def unreadable(cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot read the {method} checkpoint in {shards.folder}: {cause}. "
            "Quantize the float model with quantize_ instead."
        )

    for setting, known in (reader := METHODS[method]).readable.items():
        if (given := config.get(setting)) and (given.lower() if isinstance(given, str) else given) not in known:
            raise unreadable(f"it has {setting}={str(given)[:60]}")
    if not (parts := reader.parts(shards)):
        raise unreadable(f"no tensor's name ends in {reader.ending}")
    taken = {part for own in parts.values() for part in own}
    tensors = {name: shards[name] for name in shards.paths if name not in taken}
    # GPTQ's and AWQ's tools save a layer's bias as fp16, whatever the model's type.
    biases = {name: tensors[name] for weight in parts if (name := weight.removesuffix("weight") + "bias") in tensors}
    floats = [each for name, each in tensors.items() if each.is_floating_point() and name not in biases]
    largest = max((each for each in floats if each.itemsize > 1), key=Tensor.numel, default=None)
    dtype = next((each.dtype for each in biases.values()), torch.float32) if dtype is None else dtype
    dtype = dtype if largest is None else largest.dtype
    try:
        for name in parts:
            tensors[name] = reader.weight(shards, name, config, dtype)
        if method == "awq":
            _apply_divisors(tensors)
    except CheckpointError:
        raise
    except DAMAGE as error:
        raise unreadable(f"its tensors do not fit its quantization_config ({error})") from error
    tensors |= {name: bias.to(dtype) for name, bias in biases.items()}
    # AutoGPTQ gives every layer a bias, so a model may have no place for one that is all zeros.
    spare = frozenset(name for name, bias in biases.items() if not bias.any())
    return Checkpoint(tensors, None, spare, frozenset(), has_a_row_for_each_output=method != "fp8")


def _packed_parts(shards: Shards) -> dict[str, list[str]]:
    layers = [name.removesuffix(".qweight") for name in shards.paths if name.endswith(".qweight")]
    return {f"{layer}.weight": [f"{layer}.{part}" for part in _PACKED_PARTS] for layer in layers}


def _fp8_parts(shards: Shards) -> dict[str, list[str]]:
    names = [name for name in shards.paths if any(name + end in shards for end in _SCALES)]
    return {name: [name, *(name + end for end in _SCALES), *_input_scales(name)] for name in names}


def _input_scales(name: str) -> list[str]:
    return [(name.removesuffix("weight") if name.endswith(".weight") else f"{name}_") + end for end in _INPUT_SCALES]


def _apply_divisors(tensors: dict[str, Any]) -> None:
    """AWQ may divide an MLP's activation by `scales`. They become the pre-scale of the layer that reads it."""
    for name in [name for name in tensors if name.endswith(".scales")]:
        divisors, block = as_scales(name, tensors.pop(name)).flatten(), name.split(".")[:-2]
        readers = [
            other
            for other, weight in tensors.items()
            if isinstance(weight, QuantizedTensor)
            and (other.split(".")[:-2], weight.shape[1]) == (block, len(divisors))
            and other.split(".")[-2] not in _BEFORE_AN_ACTIVATION
        ]
        if len(readers) != 1:
            raise ValueError(f"nothing tells which layer {name} belongs to")
        weight = tensors[readers[0]]
        contents = weight._contents.with_parts(weight.parts._replace(pre_scale=1 / divisors))
        tensors[readers[0]] = checked_weight(readers[0], contents, weight.dtype)


def _packed(shards: Shards, name: str, config: Mapping[str, Any], dtype: torch.dtype) -> QuantizedTensor:
    layer = name.removesuffix(".weight")
    words, zeros, scales = (shards[f"{layer}.{part}"] for part in _PACKED_PARTS[:3])
    if (bits := 32 * zeros.shape[1] / scales.shape[1]) not in (2, 3, 4, 8):  # A config may give some layers other bits.
        raise ValueError(f"{layer} has codes of {bits:g} bits")
    bits, is_awq = int(bits), config["quant_method"] == "awq"
    if is_awq or "gptq_v2" in (config.get("checkpoint_format"), config.get("format")):
        zeros = from_words(zeros, bits)
    elif bits == 3:  # The first form of GPTQ holds each less one.
        zeros = (from_words(zeros, bits) + 1) % 8
    else:  # Here the ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        zeros = from_words(zeros + (2**32 - 1) // (2**bits - 1), bits)
    if is_awq:
        codes, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for each in (from_words(words, 4), zeros)
        )
        codes = codes.t()
    else:
        codes = from_words(words.t(), bits)
    k, group = codes.shape[1], config.get("group_size") or -1
    group = group if group > 0 and -(-k // group) == len(scales) else k // len(scales)
    groups = shards.get(f"{layer}.g_idx")
    if groups is None and config.get("desc_act") and len(scales) > 1:
        raise ValueError(f"{layer} lacks the g_idx that desc_act needs")
    return grouped_weight(name, kind_for(bits), codes, scales.t(), zeros.t(), group, dtype, groups)


def _fp8(shards: Shards, name: str, config: Mapping[str, Any], dtype: torch.dtype) -> QuantizedTensor:
    codes, scales = shards[name], next(shards[name + end] for end in _SCALES if name + end in shards)
    scales, block = as_scales(name, scales, config.get("scale_fmt") == "ue8m0"), config.get("weight_block_size")
    if config.get("weight_scale_semantics"):  # GPTQModel's scales do divide.
        scales = 1 / scales
    static = next((shards[each] for each in _input_scales(name) if each in shards), None)

    def matrix(codes: Tensor, scales: Tensor, static: Tensor | None) -> QuantizedTensor:
        if block:
            return block_weight(name, codes, scales, (block[0], block[1]), dtype)
        activations = ("dynamic", "row") if static is None else ("static", "tensor")
        return foreign_weight(name, codes, scales, activations, dtype, input_scale=static)

    if codes.dim() != 3:
        return matrix(codes, scales, static)
    # One launch serves all the experts of a stack, so they get dynamic scales in place of a static one each.
    experts = [matrix(*pair, None) for pair in zip(codes, scales, strict=True)]
    rows, row_scales = (torch.cat([each.parts[index] for each in experts]) for index in (0, 1))
    parts, scheme = experts[0].parts._replace(codes=rows, scales=row_scales), experts[0].scheme
    return QuantizedTensor(Contents.of(parts, codes.shape, scheme._replace(weight_scale="row"), STACKS[0]), dtype)


_GPTQ_FORMS = ("gptq", "gptq_v2")
METHODS = {
    "gptq": _Method(
        _packed_parts,
        _packed,
        ".qweight",
        {"bits": (2, 3, 4, 8), "checkpoint_format": _GPTQ_FORMS, "format": _GPTQ_FORMS, "pack_dtype": ("int32",)}
        | dict.fromkeys(("is_marlin_format", "rotation", "adapter"), ()),
    ),
    "awq": _Method(
        _packed_parts,
        _packed,
        ".qweight",
        {
            "bits": (4,),
            "version": ("gemm",),
            "format": ("gemm",),
            "backend": ("autoawq", "auto"),
            "pack_dtype": ("int32",),
        },
    ),
    "fp8": _Method(
        _fp8_parts,
        _fp8,
        ".weight_scale_inv",
        {"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "weight_scale_semantics": ("inverse",)},
    ),
    "mxfp4": _Method(tables.mxfp4_parts, tables.mxfp4, "_blocks", {}),
    "modelopt": _Method(
        tables.modelopt_parts, tables.modelopt, ".weight_scale_2", {"quant_algo": ("nvfp4", "w4a16_nvfp4")}
    ),
    "bitsandbytes": _Method(tables.bitsandbytes_parts, tables.bitsandbytes, ".bitsandbytes__nf4", {"load_in_8bit": ()}),
}
