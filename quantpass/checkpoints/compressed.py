"""Writes compressed-tensors, the format that vLLM, llm-compressor and transformers exchange."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.checkpoints.contents import Checkpoint, distinct
from quantpass.checkpoints.groups import to_words
from quantpass.choices import Choice
from quantpass.core.formats import Foreign, Stepped
from quantpass.core.layouts import WeightLayout
from quantpass.errors import CheckpointError
from quantpass.offloading.tensor import in_memory
from quantpass.plan import layer_of
from quantpass.recipe import Scheme
from quantpass.tensor import QuantizedTensor, from_float

METHOD = "compressed-tensors"
# vLLM makes one matrix of each group.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),  # BERT
    ("in_proj_qkv", "in_proj_z"),  # Qwen3.5
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),  # DeepSeek
    ("w1", "w3"),  # LFM2
)


def layer_schemes(model: nn.Module, checkpoint: Checkpoint, pending: Mapping[str, Choice]) -> dict[str, Scheme]:
    """The scheme of each quantized layer. Raises for whatever the format cannot hold."""
    schemes: dict[str, Scheme] = {}
    for name, first, tensor in distinct(checkpoint.tensors):
        layer = layer_of(name)
        stored = tensor if isinstance(tensor, QuantizedTensor) else None
        scheme = stored.scheme if stored is not None else pending[name].scheme if name in pending else None
        module = model.get_submodule(name.rpartition(".")[0])
        if scheme is None or isinstance(module, nn.Embedding) or tensor.dim() > 2:
            continue
        skip = f"Add {layer!r} to the recipe's skip"
        centred = stored.mean_row is not None if stored is not None else pending[name].centred
        for fault, cause, remedy in [
            (scheme.rotate, "rotate: transformers would not undo the rotation", "Quantize with Recipe(rotate=False)"),
            (not isinstance(module, nn.Linear), f"a {type(module).__name__}: it knows only nn.Linear", skip),
            (
                isinstance(scheme.format, Foreign),
                "another tool's groups, as quantpass writes it",
                "Keep that tool's files",
            ),
            (tensor.shape[1] % getattr(scheme.format, "group", 1), "a row that ends within a group", skip),
            (centred, "an output head's pre-scale and mean", skip),
            (
                scheme.format.is_integer and (scheme.activations, scheme.activation_scale) == ("dynamic", "tensor"),
                "one dynamic int8 scale for a whole input: vLLM has no such scheme",
                "Quantize with activation_scale='row'",
            ),
            (name != first, f"a quantized weight that is tied to {first}", skip),
        ]:
            if fault:
                raise CheckpointError(
                    f"For {layer}, {METHOD} cannot hold {cause}. {remedy}, or use format='quantpass'."
                )
        schemes[layer] = scheme
    if not schemes:
        raise CheckpointError(
            f"No nn.Linear is quantized, so there is nothing for {METHOD} to hold. Call quantize_ first."
        )
    for layer, scheme in schemes.items():
        parent, dot, leaf = layer.rpartition(".")
        for sibling in (parent + dot + other for group in _FUSED if leaf in group for other in group):
            if f"{sibling}.weight" in checkpoint.tensors and schemes.get(sibling) != scheme:
                raise CheckpointError(f"vLLM fuses {layer} with {sibling}. Make skip and overrides treat them alike.")
    return schemes


def layers_on_disk(
    model: nn.Module, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], on_disk: Checkpoint
) -> tuple[dict[str, Scheme], list[str]]:
    """The schemes of the quantized layers by their names on disk, and the float ones by their names in both places."""
    names = {id(tensor): layer_of(name) for name, tensor in reversed(checkpoint.tensors.items())}
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    floats, found = [name for name in linears if name not in schemes], {}
    weights = {id(checkpoint.tensors.get(f"{name}.weight")) for name in floats}
    modules = dict(model.named_modules())
    for name, tensor in on_disk.tensors.items():
        if id(tensor) not in names and isinstance(tensor, QuantizedTensor):  # The library split or joined it.
            found[layer_of(name)] = tensor.scheme
        elif names.get(id(tensor)) in schemes:
            found[layer_of(name)] = schemes[names[id(tensor)]]
        elif id(tensor) in weights and layer_of(name) not in modules:
            floats.append(layer_of(name))
    return found, floats


def quantization_config(model: nn.Module, schemes: Mapping[str, Scheme], floats: Iterable[str]) -> dict[str, Any]:
    """`schemes` and `floats` name each layer as it is in memory and on disk, since readers go by either."""

    def settings(scheme: Scheme, strategy: str, dynamic: bool) -> dict[str, Any]:
        kind = "int" if scheme.format.is_integer else "float"
        return {
            "num_bits": scheme.format.bits,
            "type": kind,
            "symmetric": True,
            "strategy": strategy,
            "dynamic": dynamic,
        }

    kinds = list(dict.fromkeys(schemes.values()))
    # On disk, and to vLLM, experts and their router are Linear layers too. Here they are bare parameters.
    others = [
        name
        for name, module in model.named_modules()
        if not isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd)
        and any(weight.dim() >= 2 for weight in module.parameters(recurse=False))
    ]
    is_uniform, groups = len(kinds) == 1 and not others, dict[str, Any]()
    for index, scheme in enumerate(kinds):
        inputs = settings(
            scheme, "token" if scheme.activation_scale == "row" else "tensor", scheme.activations == "dynamic"
        )
        groups[f"group_{index}"] = {
            "targets": ["Linear"] if is_uniform else [layer for layer in schemes if schemes[layer] == scheme],
            "weights": settings(scheme, "channel" if _has_row_scales(scheme) else "tensor", dynamic=False),
            "input_activations": None
            if _format(scheme) == "pack-quantized" or scheme.activations == "float"
            else inputs,
            "format": _format(scheme),
        }
        if isinstance(scheme.format, Stepped):
            groups[f"group_{index}"]["weights"] |= {"strategy": "group", "group_size": scheme.format.group}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(dict.fromkeys(floats)) + _ignoring(others, schemes),
    }


def _ignoring(modules: list[str], schemes: Mapping[str, Scheme]) -> list[str]:
    """Patterns for these modules and all that is in them. A library may rename the parent of one on disk."""
    leaves = {name.rpartition(".")[2] for name in modules} - {""}
    patterns = [rf"(.*\.)?{re.escape(leaf)}(\..*)?$" for leaf in sorted(leaves)]
    return [f"re:{pattern}" for pattern in patterns if not any(re.match(pattern, layer) for layer in schemes)]


def _has_row_scales(scheme: Scheme) -> bool:
    """vLLM takes weight-only int8 only with a scale for each row, so a single scale is written for every row."""
    return scheme.weight_scale == "row" or _format(scheme) == "pack-quantized"


def _format(scheme: Scheme) -> str:
    if not scheme.format.is_integer:
        return "naive-quantized" if scheme.activations == "float" else "float-quantized"
    return "pack-quantized" if scheme.activations == "float" or scheme.format.bits == 4 else "int-quantized"


def flatten(checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> Iterator[tuple[str, Tensor]]:
    for name, first, tensor in distinct(checkpoint.tensors):
        layer = layer_of(name)
        if name != first or name in checkpoint.transient:
            continue
        if (scheme := schemes.get(layer)) is None:
            yield name, tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
            continue
        parts = (tensor if isinstance(tensor, QuantizedTensor) else from_float(tensor, Choice(scheme))).as_layer(
            WeightLayout.PLAIN
        )
        assert parts is not None
        if isinstance(format := scheme.format, Stepped):
            codes, steps = format.unpack(in_memory(parts.codes))
            yield f"{layer}.weight_packed", to_words(codes[:, : tensor.shape[1]], 4)
            yield f"{layer}.weight_shape", torch.tensor(tensor.shape)
            steps = steps[:, : tensor.shape[1] // format.group]
            yield f"{layer}.weight_scale", steps * parts.scales[:, None].to(steps.device)
            continue
        codes = in_memory(parts.codes)[:, : tensor.shape[1]].view(scheme.format.element)
        if _format(scheme) == "pack-quantized":  # Four codes a word, each plus 128, the low byte first.
            yield f"{layer}.weight_packed", to_words(codes ^ -128, 8)
            yield f"{layer}.weight_shape", torch.tensor(tensor.shape)
        else:
            yield name, codes
        yield (
            f"{layer}.weight_scale",
            parts.scales[:, None] if _has_row_scales(scheme) else parts.scales[:1].clone(),
        )
        if parts.input_scale is not None:
            yield f"{layer}.input_scale", parts.input_scale
