"""Our own format. docs/checkpoints.md describes it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from quantpass.checkpoints.contents import DAMAGE, Checkpoint, checked_weight, distinct, dtype_name
from quantpass.checkpoints.reader import Shards
from quantpass.choices import Choice
from quantpass.core import formats, numerics
from quantpass.core.layouts import WeightLayout
from quantpass.errors import CheckpointError
from quantpass.offloading.tensor import in_memory
from quantpass.recipe import Recipe, Scheme, recipe_fields
from quantpass.tensor import QuantizedTensor, from_float
from quantpass.tensor.contents import Contents

VERSION = 5
KEY = "quantpass"
PARTS = numerics.QuantizedWeight._fields[1:]
_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}
_SCHEMES = (
    tuple(formats.QUANTIZED),
    ("dynamic", "static", "float"),
    ("row", "tensor"),
    ("row", "tensor"),
    (True, False),
)


def quantization_config(recipe: Recipe | None) -> dict[str, Any]:
    """The entry in config.json that makes transformers and diffusers ask for our integration."""
    return {"quant_method": KEY, "recipe": json.dumps(recipe_fields(recipe or Recipe()))}


def describe(checkpoint: Checkpoint, pending: Mapping[str, Choice]) -> dict[str, str]:
    """The metadata of every shard. `pending` lists float weights that `flatten` will quantize."""
    weights, aliases = dict[str, Any](), {}
    for name, first, tensor in distinct(checkpoint.tensors):
        choice = _stored_as(name, tensor, pending)
        if name != first:
            aliases[name] = first
        elif choice is not None and choice.scheme is not None:
            weights[name] = choice.scheme._asdict() | {
                "codes": choice.scheme.dtype,
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "transposed": choice.layout.in_files,
            }
    description = {
        "version": 1,
        "recipe": checkpoint.recipe and recipe_fields(checkpoint.recipe),
        "weights": weights,
        "aliases": aliases,
        "transient": sorted(checkpoint.transient),
    }
    if checkpoint.as_in_memory is not None:  # Only then does it take a reader of version 2.
        description |= {"version": 2, "as_in_memory": sorted(checkpoint.as_in_memory)}
    if any(len(weight["shape"]) > 2 for weight in weights.values()):
        description["version"] = 3
    for weight in weights.values():
        if isinstance(format := formats.QUANTIZED[weight["codes"]], formats.Grouped):
            is_new = format.table or (isinstance(format, formats.Foreign) and weight["activations"] != "float")
            description["version"] = max(5 if is_new else 4, description["version"])  # type: ignore[type-var]
    return {KEY: json.dumps(description, separators=(",", ":"))}


def flatten(checkpoint: Checkpoint, pending: Mapping[str, Choice]) -> Iterator[tuple[str, Tensor]]:
    for name, first, tensor in distinct(checkpoint.tensors):
        choice = _stored_as(name, tensor, pending)
        if name != first:
            continue
        if choice is None or choice.scheme is None:
            yield name, tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
            continue
        weight = tensor if isinstance(tensor, QuantizedTensor) else from_float(tensor, choice)
        parts = weight.as_layer(choice.layout)
        assert parts is not None
        # With three axes, a loader that does not know us cannot mistake the codes for a float weight.
        last = 16 if isinstance(format := choice.scheme.format, formats.Grouped) else numerics.BLOCK
        yield name, in_memory(parts.codes).unflatten(1, (-1, last)).view(format.element)
        yield from ((f"{name}.{key}", part) for key, part in zip(PARTS, parts[1:], strict=True) if part is not None)


def _stored_as(name: str, tensor: Tensor, pending: Mapping[str, Choice]) -> Choice | None:
    if not isinstance(tensor, QuantizedTensor):
        return pending.get(name)
    layouts = (each for each in WeightLayout if each.fits(tensor.shape) and tensor.as_layer(each) is not None)
    return next((Choice(tensor.scheme, layout) for layout in layouts), None)


def read(shards: Shards) -> Checkpoint:
    try:
        description = json.loads(shards.metadata[KEY])
        if description["version"] > VERSION:
            raise CheckpointError(
                f"{next(iter(shards.paths.values()))} has format version {description['version']}, and this "
                f"quantpass reads up to {VERSION}. Upgrade quantpass."
            )
        tensors: dict[str, Tensor] = {
            name: _weight(shards, name, spec) for name, spec in description["weights"].items()
        }
        taken = {*tensors, *(f"{name}.{part}" for name in tensors for part in PARTS)}
        tensors |= {name: shards[name] for name in shards.paths if name not in taken}
        for alias, name in description["aliases"].items():
            tensors[alias] = tensors[name] if name in tensors else shards[name]
        recipe = None if description["recipe"] is None else Recipe(**description["recipe"])
        as_in_memory = frozenset(description["as_in_memory"]) if "as_in_memory" in description else None
        return Checkpoint(tensors, recipe, frozenset(description["transient"]), as_in_memory)
    except CheckpointError:
        raise
    except DAMAGE as error:
        raise CheckpointError(
            f"The description in the shards of {shards.folder} is damaged ({error!r}). Copy or save them again."
        ) from error


def _weight(shards: Shards, name: str, spec: dict[str, Any]) -> QuantizedTensor:
    scheme = Scheme(spec["codes"], *(spec[field] for field in Scheme._fields[1:]))
    if not all(setting in known for setting, known in zip(scheme, _SCHEMES, strict=True)):
        raise ValueError(f"{name} has the unknown scheme {tuple(scheme)}")
    layout, shape = WeightLayout(spec["transposed"]), tuple(map(int, spec["shape"]))
    if not layout.fits(shape) or min(shape) < 1:
        raise ValueError(f"{name} cannot have the shape {list(shape)}")
    n, _ = layout.sizes(shape)
    codes = shards[name]
    codes = codes.flatten(1 if codes.dim() == 3 else 0)
    optional = [shards.get(f"{name}.{part}") for part in PARTS[1:]]
    if len(codes) != n or (optional[1] is not None and (optional[0] is None or not layout.is_matrix)):
        raise CheckpointError(f"The parts of {name} in {shards.paths[name]} do not fit its shape. Save it again.")
    contents = Contents.of(numerics.QuantizedWeight(codes, shards[f"{name}.scales"], *optional), shape, scheme, layout)
    return checked_weight(name, contents, _DTYPES[spec["dtype"]])
