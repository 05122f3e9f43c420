"""`save`: checks a model's tensors, and writes them in our format or as compressed-tensors."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.checkpoints import compressed, naming, native
from quantpass.checkpoints.configs import config_files
from quantpass.checkpoints.contents import Checkpoint, distinct, model_tensors
from quantpass.checkpoints.folding import without_pre_scales
from quantpass.checkpoints.reader import STEMS
from quantpass.checkpoints.writer import write_checkpoint
from quantpass.choices import RECIPE, Choice
from quantpass.core.libraries import is_from
from quantpass.core.numerics import is_finite
from quantpass.core.sizes import parse_size
from quantpass.errors import CheckpointError, OptionError
from quantpass.model.members import as_module, contents_of, deferred
from quantpass.offloading.tensor import OffloadedTensor, in_memory
from quantpass.plan import layer_of
from quantpass.recipe import Recipe
from quantpass.sharding import fsdp, parallel
from quantpass.sharding.ranks import together
from quantpass.tensor import QuantizedTensor, from_float

FORMATS = ("quantpass", compressed.METHOD)


def save(
    model: nn.Module, folder: str | os.PathLike[str], max_shard_size: int | str = "5GB", format: str = "quantpass"
) -> None:
    """Writes the model's tensors as sharded safetensors, in place of an earlier checkpoint of ours.

    A folder with other weights is refused, as is one with a float model if this one is quantized.
    A transformers or diffusers model gets its config.json too. `format` is "quantpass" or
    "compressed-tensors". If the save fails or is killed, the earlier checkpoint stays whole.
    Call it on every rank of a sharded model. The first rank gathers the tensors in host memory, and writes.

    Example:
        save(quantize_(model), "model-int8", max_shard_size="2GB")
    """
    model = as_module(model, "save")
    mesh = fsdp.mesh_of(model)
    with together(mesh):
        checkpoint = checked_tensors(model, getattr(model, RECIPE, None))
    writes = mesh is None or not any(mesh.get_coordinate())
    for name, first, tensor in list(distinct(checkpoint.tensors)):
        if fsdp.is_sharded(tensor):
            whole = checkpoint.tensors[first] if name != first else parallel.gathered(tensor)
            checkpoint.tensors[name] = whole.cpu() if writes else tensor
    with together(mesh):
        if writes:
            write_model(model, checkpoint, Path(folder), max_shard_size, format, pending={})


def write_model(
    model: nn.Module,
    checkpoint: Checkpoint,
    folder: Path,
    max_shard_size: int | str,
    format: str,
    pending: Mapping[str, Choice],
    watch: Any = iter,
    companions: Callable[[bool], dict[str, bytes]] = lambda is_replacing: {},
) -> None:
    """The float weights in `pending` are quantized one at a time, as they are written.

    `companions` gives further files, as `write_checkpoint` asks for them.
    """
    if format not in FORMATS:
        raise OptionError(f"format={format!r} is unknown. Use {' or '.join(map(repr, FORMATS))}.")
    limit = parse_size(max_shard_size)
    config: dict[str, Any] | None
    dtype: torch.dtype | None
    if format == compressed.METHOD:
        schemes = compressed.layer_schemes(model, checkpoint, pending)
        for name, choice in pending.items():  # Folding needs a layer's neighbours, so these are quantized first.
            if choice.statistics is not None and layer_of(name) in schemes:
                checkpoint.tensors[name] = from_float(checkpoint.tensors[name], choice)
        checkpoint = without_pre_scales(model, checkpoint, schemes)
        # The format has no place for convolutions and experts, and a library may split them.
        for name, tensor in checkpoint.tensors.items():
            if isinstance(tensor, QuantizedTensor) and tensor.dim() > 2:
                checkpoint.tensors[name] = tensor.dequantize()
        dtype = next(tensor.dtype for name, tensor in checkpoint.tensors.items() if layer_of(name) in schemes)
        floats = {
            name: choice for name, choice in pending.items() if layer_of(name) in schemes and not choice.statistics
        }
        on_disk, _ = naming.to_disk(model, checkpoint, floats)
        disk_schemes, ignored = compressed.layers_on_disk(model, checkpoint, schemes, on_disk)
        tensors, metadata = compressed.flatten(on_disk, disk_schemes), {}
        config = compressed.quantization_config(model, schemes | disk_schemes, ignored)
    else:
        checkpoint, pending = naming.to_disk(model, checkpoint, pending)
        tensors, metadata = native.flatten(checkpoint, pending), native.describe(checkpoint, pending)
        quantized = pending or any(isinstance(tensor, QuantizedTensor) for tensor in checkpoint.tensors.values())
        config = native.quantization_config(checkpoint.recipe) if quantized else None
        dtype = None

    def other_files(is_replacing: bool) -> dict[str, bytes]:
        return companions(is_replacing) | config_files(model, config, dtype, folder, is_replacing)

    stem = STEMS[is_from(model, "diffusers", "ModelMixin")]
    write_checkpoint(folder, stem, unshared(watch(tensors)), metadata, limit, config is not None, other_files)


def checked_tensors(model: nn.Module, recipe: Recipe | None, state: Mapping[str, Any] | None = None) -> Checkpoint:
    """The tensors to save. Raises for any that `load` would refuse, while the user still has the model."""
    checkpoint = model_tensors(model, state)
    if not checkpoint.tensors:
        raise CheckpointError("The model has no tensors to save. Pass the module that owns the weights.")
    weights = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    weights |= {name for name, tensor in checkpoint.tensors.items() if isinstance(tensor, nn.Parameter)}
    for name, tensor in list(checkpoint.tensors.items()):
        if tensor.layout != torch.strided:
            if name not in checkpoint.transient:
                raise CheckpointError(f"{name} is sparse. Safetensors holds only dense tensors; use torch.save.")
            del checkpoint.tensors[name]  # The model that loads it makes its own.
        elif tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device, and has no values to save. Load the weights first.")
        if deferred(tensor):
            raise CheckpointError(f"{name} was quantized on the meta device, and has no values yet. Load them first.")
        is_float = name in weights and not contents_of(tensor) and not isinstance(tensor, OffloadedTensor)
        if is_float and tensor.is_floating_point() and not is_finite(fsdp.local(tensor)):
            raise CheckpointError(f"{name} holds NaN or infinity. Repair it before saving, or make a mask a buffer.")
    checkpoint.recipe = recipe
    return checkpoint


def unshared(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """safetensors refuses tensors that overlap in memory, as the parts of two copies of a weight do."""
    seen: dict[int, Any] = {}
    for name, tensor in tensors:
        tensor = in_memory(tensor)
        storage = tensor.untyped_storage()
        earlier = seen.get(id(storage))
        if earlier is not None and earlier() is storage:
            tensor = tensor.clone()
        seen[id(storage)] = weakref.ref(storage)
        yield name, tensor.detach().contiguous()
