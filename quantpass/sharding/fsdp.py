"""Where quantized weights meet FSDP2's own state, which is private to torch."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.choices import RECIPE_DIGEST
from quantpass.core import call_stack, compat
from quantpass.errors import ShardingError
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.sharding.ranks import together
from quantpass.sharding.replicated import Replicated
from quantpass.sharding.shard import ShardTensor
from quantpass.tensor import RULES, QuantizedTensor

_DATA_AXES = "_quantpass_data_axes"
OTHER_RECIPES = "quantize the model differently. Give every rank the same recipe, model and checkpoint."
OTHER_WEIGHTS = "hold different weights. Give each the same ones: build on meta, and load one checkpoint."


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def is_managed(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def mesh_of(model: nn.Module) -> Any:
    """The widest mesh of the model's DTensors, or None. It prepares each for `data_axes`.

    Weights that a call left gathered are sharded again.
    """
    for module in model.modules():
        if groups := _groups(module):
            module.reshard()  # type: ignore[operator]
            for member in (member for group in groups for member in group.fsdp_params):
                place = member._module_info  # A loader may have put another parameter there, unknown to FSDP.
                setattr(getattr(place.module, place.param_name), _DATA_AXES, member.mesh_info.mesh.ndim)
    meshes = [weight.device_mesh for weight in model.parameters() if is_sharded(weight)]  # type: ignore[attr-defined]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def data_axes(weight: Tensor) -> int:
    """How many axes of a parameter's mesh are FSDP's."""
    return getattr(weight, _DATA_AXES, 0)


def refuse_sharded(model: nn.Module, remedy: str) -> None:
    if any(map(is_managed, model.modules())):
        raise ShardingError(f"The model is sharded by fully_shard. {remedy}")
    if any(map(is_sharded, model.parameters())):
        raise ShardingError(f"The model is split by tensor parallelism. {remedy}")


def refuse_part(module: nn.Module, caller: str) -> None:
    """Raises for a part of a sharded module. `refresh` cannot reach FSDP from there, so it would undo any change."""
    if _is_unit(module):
        return
    if is_managed(module) and list(module.parameters(recurse=False)):
        raise ShardingError(
            f"{caller}() got a part of a module that was given to fully_shard. Call it on that whole module, "
            "or before fully_shard."
        )
    for child in module.children():
        refuse_part(child, caller)


def own_class(module: nn.Module) -> type:
    """The module's class before `fully_shard` replaced it by a subclass."""
    return next(kind for kind in type(module).__mro__ if not _is_unit(kind))


def refresh(model: nn.Module) -> None:
    """Tells FSDP that parameters were replaced, and makes it forget what it gathered the old ones into."""
    for group in (group for module in model.modules() for group in _groups(module)):
        for member in group.fsdp_params:
            member._sharded_param_data = torch.empty(0)  # It would compare the old floats' address with the codes'.
            member.reset_sharded_param()
            member._init_extensions()
            member.all_gather_outputs = []
            vars(member).pop("_unsharded_param", None)
            if "orig_dtype" in vars(member):
                member.init_dtype_attrs(member.mp_policy)


def _new_shard(op: Any, weight: QuantizedTensor, size: Any, **settings: Any) -> Any:
    """The rule for `weight.new_zeros`, which is how `fully_shard` makes a shard. Other callers get plain floats."""
    if (request := call_stack.shard_being_made()) is None:
        return NotImplemented
    (member, chunks), contents = request, weight._contents
    # Each rank keeps its own scales for the codes of all, so they must have quantized the same values.
    with together(member.mesh_info.mesh) as claims:
        if isinstance(weight.codes, OffloadedTensor):
            raise ShardingError("An offloaded weight cannot be sharded. Give fully_shard a CPUOffloadPolicy instead.")
        claims[OTHER_RECIPES] = getattr(member._module_info.module, RECIPE_DIGEST, None), weight.shape, weight.scheme
        claims[OTHER_WEIGHTS] = contents.fingerprint()
    replicated = Replicated.part_of(contents, on_every_rank=all(chunk.numel() for chunk in chunks))
    return ShardTensor(weight.codes.new_zeros(replicated.size_for(size)), replicated, weight.dtype)


RULES[torch.ops.aten.new_zeros.default] = _new_shard


def _groups(module: Any) -> list[Any]:
    return compat.fsdp_groups(module._get_fsdp_state()) if _is_unit(module) else []


def _is_unit(module: nn.Module | type) -> bool:
    """Whether it was itself given to `fully_shard`, or is the class of one that was."""
    return hasattr(module, "_get_fsdp_state")
