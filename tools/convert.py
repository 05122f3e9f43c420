"""`quantpass convert`: quantizes a checkpoint one weight at a time, without holding the model."""

import contextlib
import dataclasses
import functools
import glob
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from quantpass import Recipe, numerics, stored
from quantpass.checkpoints import compressed
from quantpass.checkpoints.reader import open_folder, read_json
from quantpass.checkpoints.saving import checked_tensors, write_model
from quantpass.choices import choose
from quantpass.errors import CheckpointError, ModelError, OptionError, RecipeError
from quantpass.tools import hub
from quantpass.tools.workload import Request, check_recipe_applies, is_factory, is_stored, load_workload


def convert(
    name: str, out: Path, recipe: Recipe, format: str, max_shard_size: str, head: bool = True
) -> dict[str, Any]:
    if out.exists() and Path(name).exists() and os.path.samefile(name, out):
        raise OptionError(f"Converting into {out} would replace the float model. Choose another folder.")
    if _holds_floats(out):
        raise OptionError(f"{out} holds a float model, which converting would delete. Choose another folder.")
    model = _open(name, head)
    check_recipe_applies(model, recipe)
    if is_stored(model):
        recipe, pending = getattr(model, stored.RECIPE), {}
    else:
        recipe = _for_vllm(model, recipe) if format == compressed.METHOD else recipe
        try:
            pending = choose(model, recipe)
        except RecipeError as error:
            if not head or not type(model).__name__.endswith(hub.PRETRAINING_HEADS):
                raise
            raise RecipeError(
                f"{error} For names from the other commands, which drop this head, add --no-head."
            ) from error
    progress = functools.partial(tqdm, desc="writing", unit=" tensors", leave=False, disable=None)
    write_model(model, checked_tensors(model, recipe), out, max_shard_size, format, pending, progress)
    _copy_preprocessors(name, model, out)
    return {
        "folder": str(out),
        "float_bytes": sum(weight.numel() * weight.dtype.itemsize for weight in model.parameters()),
        "bytes": sum(path.stat().st_size for path in set(open_folder(out).paths.values())),
    }


def _holds_floats(folder: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        return not any(name.endswith((".scales", ".weight_scale")) for name in open_folder(folder).paths)
    return False


def _open(name: str, head: bool) -> nn.Module:
    """Both libraries leave weights mapped from their files when no cast is needed."""
    if is_factory(name):
        return load_workload(Request(name, head=head)).model
    config = Path(name, "config.json")
    kind = read_json(config).get("_class_name") if config.exists() else None
    if kind is None:
        return hub.load_model(name, "auto", head)
    if not head:
        raise OptionError(f"{name} is a diffusers model, which has no head. Drop --no-head.")
    try:
        import diffusers

        import quantpass.integrations.diffusers  # noqa: F401
    except ImportError as error:
        raise ModelError(f"{name} is a diffusers model. Run pip install diffusers accelerate.") from error
    if not hasattr(diffusers, kind):
        raise ModelError(f"This version of diffusers has no {kind}. Upgrade it.")
    shards = open_folder(Path(name))
    matrices = (tensor for tensor in map(shards.__getitem__, shards.paths) if tensor.is_floating_point())
    dtype = max(matrices, key=torch.Tensor.numel).dtype
    return getattr(diffusers, kind).from_pretrained(name, torch_dtype=dtype)


def _for_vllm(model: nn.Module, recipe: Recipe) -> Recipe:
    """compressed-tensors has no place for a rotation, or for a head's or an embedding's treatment."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    floats = [
        glob.escape(name)
        for name, module in model.named_modules()
        if module is head
        or isinstance(module, nn.Embedding)
        or (isinstance(module, nn.Linear) and numerics.is_head(*module.weight.shape))
    ]
    return dataclasses.replace(recipe, rotate=bool(recipe.rotate), skip=(*recipe.skip, *floats))


def _copy_preprocessors(name: str, model: nn.Module, out: Path) -> None:
    """The tokenizer or image processor, so that the folder is a whole MODEL. A model may have none."""
    if hasattr(model, "main_input_name") and not is_factory(name):
        import transformers

        read = (
            hub.load_tokenizer if model.main_input_name == "input_ids" else transformers.AutoProcessor.from_pretrained
        )
        processor = None
        with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
            processor = read(name)
        if processor is None:
            print(f"{name} has no tokenizer or processor that loads, so none was copied", file=sys.stderr)
        else:
            processor.save_pretrained(out)
        if (template := out / "chat_template.jinja").exists() and not getattr(processor, "chat_template", None):
            print(
                f"{template} is not from {name}, and prompts will go through it. Delete it if it is stale",
                file=sys.stderr,
            )
