"""`quantpass convert`: quantizes a checkpoint one weight at a time, without holding the model."""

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

from quantpass import Recipe
from quantpass.checkpoints import compressed, stated
from quantpass.checkpoints.reader import open_folder, read_json
from quantpass.checkpoints.replacing import replaceable_files
from quantpass.checkpoints.saving import FORMATS, checked_tensors, write_model
from quantpass.choices import RECIPE
from quantpass.compiler.in_place.caches import check_has_cache
from quantpass.errors import ModelError, OptionError, RecipeError
from quantpass.integrations.loading_on_import import check_version
from quantpass.model.planning import describe_weights, known_layouts, plan_model
from quantpass.plan import layer_of, plan_weight
from quantpass.tools import four_bits, hub, model_card, pipelines
from quantpass.tools.companions import checked_companions, read_companions
from quantpass.tools.models import is_factory, load_workload
from quantpass.tools.samples import Texts
from quantpass.tools.workload import Request, check_recipe_applies, is_stored

_NO_TEXTS = Texts()


def convert(
    name: str, out: Path, recipe: Recipe, format: str, max_shard_size: str, head: bool = True, texts: Texts = _NO_TEXTS
) -> dict[str, Any]:
    if out.exists() and Path(name).exists() and os.path.samefile(name, out):
        raise OptionError(f"Converting into {out} would replace the float model. Choose another folder.")
    if not is_factory(name) and (source := pipelines.pipeline_folder(name)) is not None:
        if format != FORMATS[0] or not head or texts.paths:
            raise OptionError(
                f"{name} is a diffusers pipeline. Drop --format, --text and --no-head, or convert one of its models."
            )
        lines = model_card.opening_lines(out, "diffusers", "DiffusionPipeline", "pipeline")
        with pipelines.copying(source, out) as staging:
            models = {part: _open(str(source / part), head=True) for part in pipelines.quantized_parts(source)}
            sizes = [
                _write(models[part], str(source / part), staging / part, own, format, max_shard_size)
                for part, own in pipelines.recipes_of_parts(recipe, models).items()
            ]
            (staging / model_card.NAME).write_bytes(model_card.card(name, lines))
    else:
        replaceable_files(out, is_quantized=True)  # Before the model is read.
        model = _open(name, head)
        lines = model_card.lines_for(model, name, out, format)
        try:
            sizes = [
                _write(model, name, out, recipe, format, max_shard_size, model_card.files_for(name, out, lines), texts)
            ]
        except RecipeError as error:
            if not head or not type(model).__name__.endswith(hub.PRETRAINING_HEADS):
                raise
            raise RecipeError(
                f"{error} For names from the other commands, which drop this head, add --no-head."
            ) from error
    float_bytes, written = map(sum, zip(*sizes, strict=True))
    return {"folder": str(out), "float_bytes": float_bytes, "bytes": written, "usage": lines}


def _write(
    model: nn.Module,
    name: str,
    out: Path,
    recipe: Recipe,
    format: str,
    max_shard_size: str,
    card: Any = None,
    texts: Texts = _NO_TEXTS,
) -> tuple[int, int]:
    """Returns the bytes of the float weights, and of the shards. `card` holds further files, by name."""
    check_recipe_applies(model, recipe)
    check_has_cache(model, recipe)
    if recipe.kv_cache and format != FORMATS[0]:
        raise OptionError(f"{format} has no place for --kv-cache. Drop one of the two.")
    if is_stored(model):
        own = getattr(model, RECIPE)
        recipe, pending = dataclasses.replace(own, kv_cache=recipe.kv_cache or own.kv_cache), {}
    else:
        recipe = _for_vllm(model, recipe) if format == compressed.METHOD else recipe
        pending = plan_model(model, recipe := four_bits.calibrated(model, name, recipe, texts))
    progress = functools.partial(tqdm, desc="writing", unit=" tensors", leave=False, disable=None)
    checkpoint = checked_tensors(model, recipe)
    for made_up in getattr(model, hub.MISSING, ()):  # A pooler, say. It stays missing, as it is in the source.
        checkpoint.tensors.pop(made_up, None)
    files = {} if is_factory(name) else read_companions(name)

    def companions(is_replacing: bool) -> dict[str, bytes]:
        return checked_companions(files, out, is_replacing) | (card or {})

    write_model(model, checkpoint, out, max_shard_size, format, pending, progress, companions)
    written = sum(path.stat().st_size for path in set(open_folder(out).paths.values()))
    return sum(weight.nbytes for weight in model.parameters()), written


def _open(name: str, head: bool) -> nn.Module:
    """Both libraries leave weights mapped from their files when no cast is needed."""
    if is_factory(name):
        return load_workload(Request(name, head=head)).model
    config = Path(name, "config.json")
    kind = read_json(config).get("_class_name") if config.exists() else None
    if kind is None:
        model = hub.load_model(name, "auto", head)
        if not hub.lacks_head(model):
            return model
        print(f"{name} lacks {hub.lacks_head(model)[0]}, so it is converted without its head", file=sys.stderr)
        return hub.load_model(name, "auto", head=False)
    if not head:
        raise OptionError(f"{name} is a diffusers model, which has no head. Drop --no-head.")
    try:
        import diffusers
    except ImportError as error:
        raise ModelError(f"{name} is a diffusers model. Run pip install diffusers accelerate.") from error
    check_version("diffusers")
    if not hasattr(diffusers, kind):
        raise ModelError(f"This version of diffusers has no {kind}. Upgrade it.")
    shards = open_folder(Path(name))
    stated.refuse_codes(shards.paths)
    matrices = (tensor for tensor in map(shards.__getitem__, shards.paths) if tensor.is_floating_point())
    dtype = max(matrices, key=torch.Tensor.numel).dtype
    model, report = getattr(diffusers, kind).from_pretrained(name, torch_dtype=dtype, output_loading_info=True)
    for missing in report["missing_keys"]:
        raise ModelError(f"{name} lacks {missing}, which a {kind} needs. Copy the model again.")
    return model


def _for_vllm(model: nn.Module, recipe: Recipe) -> Recipe:
    """compressed-tensors has no place for a rotation, or for a head's or an embedding's treatment."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    weights = describe_weights(model, known_layouts(model))
    floats = [
        glob.escape(layer_of(name))
        for name, weight in weights.items()
        if plan_weight(Recipe(), weight).role != "layer" or model.get_parameter(name) is getattr(head, "weight", None)
    ]
    return dataclasses.replace(recipe, rotate=bool(recipe.rotate), skip=(*recipe.skip, *floats))
