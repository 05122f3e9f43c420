"""`load`: matches a checkpoint's tensors to a model, and puts them in place."""

import collections
import copy
import functools
import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.checkpoints import (
    compressed,
    compressed_reading,
    groups,
    methods,
    naming,
    native,
    orienting,
    stated,
    torchao,
)
from quantpass.checkpoints.contents import Checkpoint, distinct, model_tensors
from quantpass.checkpoints.reader import Shards, open_folder, read_json
from quantpass.choices import RECIPE
from quantpass.core.formats import FLOATS, FP8
from quantpass.core.numerics import is_finite
from quantpass.errors import CheckpointError, RecipeError
from quantpass.model.members import Model, as_module, assign, contents_of, deferred, ties
from quantpass.model.offload import placement
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, as_recipe
from quantpass.sharding import fsdp, parallel, placing
from quantpass.sharding.ranks import together
from quantpass.stored import adopt
from quantpass.tensor import QuantizedTensor, from_float
from quantpass.tensor.contents import Contents


def load(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    budget: int | str | None = None,
    recipe: Recipe | None = None,
) -> Model:
    """Gives the model the tensors of a checkpoint, with their dtypes, and returns it.

    The folder holds our format, another tool's, or plain floats. The model
    may be on the meta device. Tensors go to `device`, or else to where the model's own are, and
    no longer depend on the files. After an error the model is as it was.

    Another tool's weights run as it meant them to. With a `recipe`, those for which that has dynamic activations meet
    int8 rows where they can.

    With a `budget`, the result is that of `offload`, and the weights are read from these files.
    Floats are quantized as they are read into a model that `quantize_` saw on the meta device. Call it
    on every rank of a sharded model: each reads its own part.

    Example:
        with torch.device("meta"):
            model = build()
        load(model, "model-int8", device="cpu")
    """
    root = as_module(model, "load")
    fsdp.refuse_part(root, "load")
    mesh = fsdp.mesh_of(root)
    with torch.inference_mode(False), torch.no_grad():
        with together(mesh) as claims:
            if budget is not None:
                fsdp.refuse_sharded(root, "Drop the budget, and give fully_shard a CPUOffloadPolicy.")
            shards = open_folder(Path(folder))
            checkpoint, own = read_checkpoint(shards), model_tensors(root)
            is_copied = budget is None and mesh is None and _stays_on_the_cpu(own, device)
            shards.verify(_share(mesh), remembers=budget is not None, keeps=is_copied)
            made: set[str] = set()
            checkpoint = naming.from_disk(root, checkpoint, functools.partial(_quantized_early, own, made))
            checkpoint = orienting.oriented(root, checkpoint)
            if recipe is not None:
                if native.KEY in shards.metadata or not any(map(contents_of, checkpoint.tensors.values())):
                    raise RecipeError(
                        f"load() takes a recipe only for another tool's weights, and {folder} has none. Drop it. "
                        "To quantize floats as they are read, call quantize_ on the meta device first."
                    )
                checkpoint.tensors = groups.by_recipe(checkpoint.tensors, as_recipe(recipe))
            tied = collections.defaultdict(list)
            for name, first, _ in distinct(own.tensors):
                tied[first].append(name)
            found = match_tensors(own, checkpoint, shards)
            found |= _computed_buffers(root, own, [name for name in own.transient if name not in found])
            waiting = [first for first in tied if first in made or _waits_for(found[first], own.tensors[first])]
            recipe = (waiting and getattr(root, RECIPE, None)) or checkpoint.recipe or _recipe_of(found, own)
            claims[fsdp.OTHER_RECIPES] = [_outcome(found[first], own.tensors[first]) for first in tied]
            if mesh is not None:
                claims[fsdp.OTHER_WEIGHTS] = [
                    contents.fingerprint() for contents in map(contents_of, found.values()) if contents
                ]
        device = device if mesh is None else placing.device_of(mesh)
        if budget is not None:
            mapped = {first: _placed(found[first], own.tensors[first], "cpu", None) for first in tied}
            place = placement(mapped, budget, device, None, shards.locate)
            placed = {first: place(first) for first in tied}
        else:
            placed = {
                first: _placed(found[first], own.tensors[first], device, None if first in made else shards)
                for first in tied
            }
        with together(mesh):
            shards.check_unchanged()
        paths = ties(root, buffers=True)  # A wrapper may keep its own name out of the state dict.
        for first, tie in tied.items():
            owner, _, member = first.rpartition(".")
            if member == "_extra_state":
                root.get_submodule(owner).set_extra_state(placed[first])
            else:
                assign(root, paths.get(id(own.tensors[first]), tie), placed[first])
        fsdp.refresh(root)
    if any(map(contents_of, placed.values())):
        adopt(root, recipe)
    return model


def _quantized_early(own: Checkpoint, made: set[str], name: str, floats: Tensor) -> Tensor:
    """Quantizes a stack of experts as soon as it is joined, or all would be in memory at once. Adds it to `made`."""
    blank = own.tensors.get(name)
    choice = deferred(blank) if isinstance(blank, QuantizedTensor) and blank.shape == floats.shape else None
    if choice is None or type(floats) is not Tensor or floats.dtype not in FLOATS or not is_finite(floats):
        return floats
    made.add(name)
    return from_float(floats, choice)


def _stays_on_the_cpu(own: Checkpoint, device: Any) -> bool:
    """Whether host memory will hold the whole checkpoint in the end, as it is stored."""
    is_cpu = device is None or torch.device(device).type == "cpu"
    return is_cpu and all((tensor.is_cpu or tensor.is_meta) and not deferred(tensor) for tensor in own.tensors.values())


def _share(mesh: Any) -> slice:
    """Which of the tensors this rank checks. An error on one rank is raised on all."""
    return (
        slice(None) if mesh is None else slice(mesh.mesh.flatten().tolist().index(mesh.get_rank()), None, mesh.size())
    )


def read_checkpoint(shards: Shards) -> Checkpoint:
    if native.KEY in shards.metadata:
        return native.read(shards)
    if torchao.KEY in shards.metadata:
        return torchao.read(shards)
    path = shards.folder / "config.json"
    config = read_json(path) if path.exists() else {}
    quantization = stated.in_config(config)
    if not quantization and stated.part_of_codes(shards.paths):
        quantization = stated.in_own_file(shards.folder)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    # A float model that was built from a quantized one's config has our entry too.
    if not quantization or (method == native.KEY and not any(f"{name}.scales" in shards for name in shards.paths)):
        return Checkpoint({name: shards[name] for name in shards.paths}, as_in_memory=frozenset())
    if method not in (compressed.METHOD, *methods.METHODS):
        raise CheckpointError(
            f"{path} says that the weights are quantized by {method!r}, which these files do not show or quantpass "
            "cannot read. Quantize the float model with quantize_ instead."
        )
    dtype = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    read = compressed_reading.read if method == compressed.METHOD else methods.read
    return read(shards, quantization, dtype if dtype in (*FLOATS, torch.float64) else None)


def match_tensors(own: Checkpoint, checkpoint: Checkpoint, shards: Shards, strict: bool = True) -> dict[str, Tensor]:
    """The checkpoint's tensor for each of the model's. Unless `strict`, either side may have more."""
    folder = shards.folder

    def misfit(cause: str) -> CheckpointError:
        return CheckpointError(
            f"{folder} does not fit this model: {cause}. Build the model from the checkpoint's config."
        )

    by_tie: dict[str, Tensor] = {}
    for name, first, tensor in distinct(own.tensors):
        stored = checkpoint.tensors.get(name)
        if name in own.transient and not tensor.is_meta:
            stored = tensor  # The model computed it from its own config.
        if stored is None:
            continue
        if stored.shape != tensor.shape:
            raise misfit(f"{name} is {list(stored.shape)} there and {list(tensor.shape)} here")
        if stored.is_floating_point() != tensor.is_floating_point() or stored.itemsize == 1 < tensor.itemsize:
            if isinstance(tensor, nn.Parameter) and (part := stated.part_of_codes(checkpoint.tensors)):
                raise unexplained(folder, part)
            raise misfit(f"{name} is {stored.dtype} there and {tensor.dtype} here")
        other = by_tie.setdefault(first, stored)
        if other is not stored and not torch.equal(other, stored):
            raise misfit(f"{first} and {name} are tied here, and differ there")
        is_float_weight = isinstance(tensor, nn.Parameter) and type(stored) is Tensor and stored.is_floating_point()
        if fsdp.is_sharded(tensor):
            parallel.check(name, tensor, contents_of(stored))
            stored = parallel.own_part(stored, tensor) if is_float_weight else stored
        is_fp8 = isinstance(stored, QuantizedTensor) and stored.scheme.format is FP8
        values = stored.codes.view(FP8.element) if is_fp8 else stored  # type: ignore[attr-defined]
        if (is_float_weight or is_fp8) and not shards.is_finite(values):
            raise CheckpointError(f"{name} in {folder} holds NaN or infinity. Copy the checkpoint again, or repair it.")
    found = {name: by_tie[first] for name, first, _ in distinct(own.tensors) if first in by_tie}
    if strict:
        if missing := [name for name in own.tensors if name not in found and name not in own.transient]:
            part = stated.part_of_codes(checkpoint.tensors.keys() - own.tensors.keys())
            raise unexplained(folder, part) if part else misfit(f"it lacks {_some(missing)}")
        if extra := [
            name for name in checkpoint.tensors if name not in own.tensors and name not in checkpoint.transient
        ]:
            raise misfit(f"the model has no place for {_some(extra)}")
    return found


def unexplained(folder: Path, part: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} has {part}, which belongs to a quantized layer, and its config.json does not say how that was "
        "quantized. Copy the folder again, with the config that the tool wrote."
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _placed(stored: Tensor, own: Tensor, device: Any, copied_from: Shards | None) -> Tensor:
    blank: Any = _waits_for(stored, own)
    if fsdp.is_sharded(own):
        whole = blank and Contents.waiting(own.shape, blank.deferred)
        tensor = (
            parallel.quantized(parallel.own_part(stored, own), whole, own) if blank else parallel.placed(stored, own)
        )
    else:
        tensor = stored.to(device or ("cpu" if own.is_meta else own.device))
        if blank:
            tensor = from_float(tensor, blank.deferred)
        elif copied_from is not None and tensor.is_cpu and stored is not own:
            tensor = copied_from.in_own_memory(tensor)
    if not isinstance(own, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=own.requires_grad and not contents_of(tensor))


def _waits_for(stored: Tensor, own: Tensor) -> Contents | None:
    """The contents of the model's deferred weight, if the stored floats are to be quantized for it."""
    return contents_of(own) if deferred(own) and not contents_of(stored) else None


def _outcome(stored: Tensor, own: Tensor) -> Any:
    """What a tensor will be once loaded. Ranks compare these."""
    contents = contents_of(stored) or _waits_for(stored, own)
    return (
        stored.shape,
        stored.dtype,
        contents and (contents.scheme, bool(contents.deferred), [p is None for p in contents.parts]),
    )


def _computed_buffers(model: Any, own: Checkpoint, missing: Collection[str]) -> dict[str, Tensor]:
    """Other tools do not store non-persistent buffers. transformers' models can compute their own."""
    computed = {}
    for name in missing:
        owner, _, member = name.rpartition(".")
        # A shallow copy takes the values, so the model stays as it is. Its parameters stay on meta.
        module = copy.copy(model.get_submodule(owner))
        module._buffers = {
            key: buffer if buffer is None else _unwritten(buffer) for key, buffer in module._buffers.items()
        }
        if hasattr(model, "_init_weights") and all(parameter.is_meta for parameter in module.parameters()):
            model._init_weights(module)
        computed[name] = module._buffers[member]
        if computed[name].numel() and torch.equal(
            *(_bytes(t) for t in (computed[name], _unwritten(own.tensors[name])))
        ):
            raise CheckpointError(
                f"The buffer {name} is on the meta device, and is not in the checkpoint. Build the model under "
                "accelerate.init_empty_weights(), which keeps buffers real."
            )
    return computed


def _unwritten(like: Tensor) -> Tensor:
    buffer = torch.empty(like.shape, dtype=like.dtype)
    _bytes(buffer).fill_(0x5A)
    return buffer


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _recipe_of(found: dict[str, Tensor], own: Checkpoint) -> Recipe:
    """Another tool's choice of layers, as a recipe: what it left in float stays so when compiled."""
    weights = [name for name, tensor in own.tensors.items() if isinstance(tensor, nn.Parameter) and tensor.dim() >= 2]
    floats = [name for name in weights if not isinstance(found[name], QuantizedTensor)]
    return Recipe(rotate=False, skip=[glob.escape(layer_of(name)) for name in floats])
