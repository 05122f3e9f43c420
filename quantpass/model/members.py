"""Finds and replaces a model's parameters."""

import collections
import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from quantpass.choices import Choice
from quantpass.core.libraries import is_on_diffusers_disk
from quantpass.errors import ModelError, WeightError
from quantpass.sharding import fsdp
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents

Model = TypeVar("Model", bound=nn.Module)


def as_module(model: Any, caller: str) -> nn.Module:
    """The module that a public function was given, without torch.compile's wrapper."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module):
        raise ModelError(f"{caller}() got a {type(model).__name__}. Pass an nn.Module, such as pipeline.transformer.")
    if any(map(is_on_diffusers_disk, model.modules())):
        raise WeightError(
            f"diffusers has moved this model's weights to offload_to_disk_path, and left blanks. Call {caller} first."
        )
    return model


def assign(model: nn.Module, tie: list[str], tensor: Tensor) -> None:
    """Puts the tensor under each of these names."""
    for name in tie:
        owner, _, member = name.rpartition(".")
        setattr(model.get_submodule(owner), member, tensor)


def sharing_copy(model: Model) -> Model:
    """A copy whose parameters can be replaced without changing the model's. Until then they are the same."""
    plain = [member for module in model.modules() for member in vars(module).values() if isinstance(member, Tensor)]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *plain)})


def ties(model: nn.Module, buffers: bool = False) -> dict[int, list[str]]:
    """All the names of each parameter, by its id. With `buffers`, of each buffer too."""
    found = collections.defaultdict(list)
    for members in (model.named_parameters, model.named_buffers)[: 1 + buffers]:
        for name, tensor in members(remove_duplicate=False):
            found[id(tensor)].append(name)
    return found


def contents_of(weight: Tensor) -> Contents | None:
    """The contents of a quantized weight, sharded or not. It is None for a float one."""
    weight = fsdp.local(weight)
    return weight._contents if isinstance(weight, QuantizedTensor) else getattr(weight, "replicated", None)


def deferred(weight: Tensor) -> Choice | None:
    """For a weight that was quantized on the meta device: how to quantize the values that it waits for."""
    return contents.deferred if (contents := contents_of(weight)) else None
