"""What the transformers and diffusers integrations have in common."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.checkpoints import groups, naming, native
from quantpass.checkpoints.checksums import with_checksums
from quantpass.checkpoints.contents import Checkpoint
from quantpass.checkpoints.loading import read_checkpoint
from quantpass.checkpoints.reader import Shards, sole_checkpoint
from quantpass.checkpoints.saving import checked_tensors, unshared
from quantpass.choices import RECIPE, RECIPE_DIGEST, SKIPPED
from quantpass.core.scopes import holding
from quantpass.errors import OptionError
from quantpass.model.members import as_module, assign, contents_of, ties
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, recipe_from
from quantpass.sharding.fsdp import local, refuse_sharded
from quantpass.tensor import QuantizedTensor

_save_arguments: contextvars.ContextVar[Any] = contextvars.ContextVar("save_pretrained", default=MappingProxyType({}))


class Method(enum.StrEnum):
    """Both libraries expect `quant_method` to be a string with a `.value`."""

    QUANTPASS = native.KEY


class RecipeConfig:
    """`quantization_config=QuantpassConfig(recipe)` quantizes a model while it loads.

    Another tool's folder keeps its weights, and runs them on our kernels. A recipe then says which meet int8 rows.
    """

    def __init__(self, recipe: Recipe | str | None = None, **ignored: Any) -> None:
        self.recipe = recipe_from(recipe)
        self.quant_method, self.has_recipe = Method.QUANTPASS, recipe is not None
        if unknown := set(ignored) - {"quant_method"}:
            raise OptionError(
                f"QuantpassConfig got {', '.join(sorted(unknown))}. Put settings in a Recipe, and pass that."
            )

    def to_dict(self) -> dict[str, Any]:
        return native.quantization_config(self.recipe)

    to_diff_dict = to_dict


def take_other_tools_folders(auto: Any) -> None:
    """A library lets the config of a folder win over one that is given, and so would call on the tool that wrote it."""
    merge = auto.merge_quantization_configs

    @functools.wraps(merge)
    def merged(found: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        method = found.get("quant_method") if isinstance(found, Mapping) else getattr(found, "quant_method", None)
        return (
            given if isinstance(given, RecipeConfig) and method != native.KEY else merge(found, given, *args, **kwargs)
        )

    auto.merge_quantization_configs = staticmethod(merged)


def as_asked(tensors: dict[str, Tensor], shards: Shards, config: RecipeConfig) -> dict[str, Tensor]:
    """A checkpoint's tensors, with the activations that the config asks for if they are another tool's."""
    return groups.by_recipe(tensors, config.recipe if config.has_recipe and native.KEY not in shards.metadata else None)


def flat_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata for `save_pretrained` to write."""
    refuse_sharded(model, "Save it with quantpass.save, on every rank.")
    given = _save_arguments.get()
    checkpoint = checked_tensors(as_module(model, "save_pretrained"), recipe_of(model), given.get("state_dict"))
    if given.get("save_original_format", True):
        checkpoint, _ = naming.to_disk(model, checkpoint, {})
    tensors = dict(unshared(native.flatten(checkpoint, {})))
    return tensors, with_checksums(tensors, native.describe(checkpoint, {}))


@contextlib.contextmanager
def saving(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Lets `flat_state` see the arguments of `save_pretrained`."""
    with holding(_save_arguments, arguments):
        yield


def recipe_of(model: nn.Module) -> Recipe:
    """For a part of a quantized model, whose recipe has other names, this one skips the same weights."""
    skipped = [
        f"{name}.{member}" for name, each in model.named_modules() for member in sorted(getattr(each, SKIPPED, ()))
    ]
    return getattr(model, RECIPE, None) or skipping(Recipe(), [name.removeprefix(".") for name in skipped])


def skipping(recipe: Recipe, weights: Iterable[str]) -> Recipe:
    return dataclasses.replace(recipe, skip=(*recipe.skip, *(glob.escape(layer_of(name)) for name in weights)))


def refuse_spilling(device_map: Any) -> None:
    """A library's own offloading would keep the weights that do not fit in float."""
    places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise OptionError(
            "The quantized model does not fit the devices, and device_map cannot offload its weights. "
            "Load it on the CPU, then call quantpass.offload."
        )


def dequantize_(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Gives a model float weights again, and removes what `quantize_` recorded on it."""
    refuse_sharded(model, "Save it, and dequantize the loaded model in one process.")
    for tie in ties(model).values():
        if isinstance(weight := model.get_parameter(tie[0]), QuantizedTensor):
            floats = weight.detach().to(dtype or weight.dtype).dequantize().contiguous()
            assign(model, tie, nn.Parameter(floats))
    for module in model.modules():
        for name in (RECIPE, RECIPE_DIGEST, SKIPPED):
            vars(module).pop(name, None)


def opened(files: Sequence[str]) -> tuple[Shards, Checkpoint]:
    """The checkpoint that `from_pretrained` has found, once it has passed the checks of `load`."""
    sole_checkpoint(Path(files[0]).parent)
    checkpoint = read_checkpoint(shards := Shards(files))
    shards.verify()
    return shards, checkpoint


def leave_the_files(model: nn.Module, shards: Shards) -> None:
    """Copies the float tensors that the library left mapped, so that a later change to a file cannot reach them."""
    for tensor in map(local, (*model.parameters(), *model.buffers())):
        if tensor.is_cpu and not contents_of(tensor):
            tensor.data = tensor.data.clone()
    shards.check_unchanged()
