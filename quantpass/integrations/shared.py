"""What the transformers and diffusers integrations have in common."""

import contextvars
import enum
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quantpass.checkpoints import native
from quantpass.checkpoints.checksums import with_checksums
from quantpass.checkpoints.contents import Checkpoint
from quantpass.checkpoints.loading import read_checkpoint
from quantpass.checkpoints.reader import Shards, sole_checkpoint
from quantpass.checkpoints.replacing import replaceable_files
from quantpass.checkpoints.saving import checked_tensors, unshared
from quantpass.choices import RECIPE
from quantpass.errors import OptionError
from quantpass.model.members import as_module, contents_of
from quantpass.recipe import Recipe, as_recipe
from quantpass.sharding.fsdp import refuse_sharded
from quantpass.tensor import QuantizedTensor

_given_state: contextvars.ContextVar[Any] = contextvars.ContextVar("state_dict", default=None)


class Method(enum.StrEnum):
    """Both libraries expect `quant_method` to be a string with a `.value`."""

    QUANTPASS = native.KEY


class RecipeConfig:
    """`quantization_config=QuantpassConfig(recipe)` quantizes a model while it loads."""

    def __init__(self, recipe: Recipe | str | None = None, **ignored: Any) -> None:
        # In config.json the recipe is text, because the libraries sort keys, and overrides are ordered.
        self.recipe = Recipe(**json.loads(recipe)) if isinstance(recipe, str) else as_recipe(recipe)
        self.quant_method = Method.QUANTPASS
        if unknown := set(ignored) - {"quant_method"}:
            raise OptionError(
                f"QuantpassConfig got {', '.join(sorted(unknown))}. Put settings in a Recipe, and pass that."
            )

    def to_dict(self) -> dict[str, Any]:
        return native.quantization_config(self.recipe)

    to_diff_dict = to_dict


def flat_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata for `save_pretrained` to write."""
    refuse_sharded(model, "Save it with quantpass.save, on every rank.")
    checkpoint = checked_tensors(as_module(model, "save_pretrained"), getattr(model, RECIPE, None), _given_state.get())
    tensors = dict(unshared(native.flatten(checkpoint, {})))
    return tensors, with_checksums(tensors, native.describe(checkpoint, {}))


def opened(files: Sequence[str]) -> tuple[Shards, Checkpoint]:
    """The checkpoint that `from_pretrained` has found, once it has passed the checks of `load`."""
    sole_checkpoint(Path(files[0]).parent)
    checkpoint = read_checkpoint(shards := Shards(files))
    shards.verify()
    return shards, checkpoint


def leave_the_files(model: nn.Module, shards: Shards) -> None:
    """Copies the float tensors that the library left mapped, so that a later change to a file cannot reach them."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and not isinstance(tensor, QuantizedTensor):
            tensor.data = tensor.data.clone()
    shards.check_unchanged()


def guard_saving(kind: Any, attach: Callable[[nn.Module, Recipe], None]) -> None:
    """Wraps a library's `save_pretrained`, whose hooks see neither the folder nor a given state dict.

    A model without stored weights is saved as before.
    """
    original = kind.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(contents_of, model.parameters())):
            return original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        folder, is_writer = Path(given["save_directory"]), given.get("is_main_process", True)
        if (
            getattr(model, "_hf_peft_config_loaded", False)
            and "save_peft_format" in inspect.signature(original).parameters
        ):
            return original(model, *args, **kwargs)  # It writes only the adapter.
        earlier = {path: path.stat() for path in replaceable_files(folder, is_quantized=True)} if is_writer else {}
        if getattr(model, "hf_quantizer", None) is None:  # It was quantized before this import.
            attach(model, getattr(model, RECIPE, None) or Recipe())
        token = _given_state.set(given.get("state_dict"))
        try:
            result = original(model, *args, **kwargs)
        finally:
            _given_state.reset(token)
        for path, before in earlier.items() if given.get("variant") is None else ():
            if path.exists() and path.stat().st_mtime_ns == before.st_mtime_ns:  # The library did not replace it.
                path.unlink()
        return result

    kind.save_pretrained = save_pretrained
