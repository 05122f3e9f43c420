"""The parts of a diffusers pipeline, for `quantpass convert`. Large models are quantized, and the rest is copied."""

import collections
import contextlib
import dataclasses
import glob
import itertools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from quantpass.compiler.names import model_names
from quantpass.core import files
from quantpass.errors import CheckpointError, ModelError, RecipeError
from quantpass.plan import layer_of
from quantpass.recipe import Recipe, check_patterns, matches, scheme_for
from quantpass.tools import hub

_INDEX = "model_index.json"
# Autoencoders and safety checkers are small, or mostly convolutions, and stay as they are.
_QUANTIZED = ("transformer", "unet", "prior", "text_encoder")
# The same weights in other libraries' formats.
_DUPLICATES = ("*.bin", "*.msgpack", "*.onnx*", "*.fp16*.safetensors", "*.non_ema.*")
_NEEDED = (_INDEX, "*/*.json", "*/*.txt", "*/*.model", "*/*.jinja", "*/*model.safetensors", "*/*model-*.safetensors")


def pipeline_folder(name: str) -> Path | None:
    """The folder of a pipeline, which is downloaded if it is on the Hub. It is None for a single model."""
    if Path(name).is_dir():
        return Path(name) if Path(name, _INDEX).exists() else None
    is_pipeline = False
    with contextlib.suppress(Exception):  # Loading it as a single model will say what is wrong with the name.
        is_pipeline = (hub.local_folder(name, [_INDEX]) / _INDEX).exists()
    return hub.local_folder(name, _NEEDED) if is_pipeline else None


def quantized_parts(source: Path) -> list[str]:
    parts = [part for part in _parts(source) if part.startswith(_QUANTIZED)]
    if not parts:
        raise ModelError(
            f"The pipeline in {source} has no {' or '.join(_QUANTIZED)} to quantize. Convert one of its models."
        )
    return parts


@contextlib.contextmanager
def copying(source: Path, out: Path) -> Iterator[Path]:
    """Yields a folder to write the quantized parts in. They then appear in `out`, beside copies of the others."""
    if out.exists() and (not out.is_dir() or any(not each.name.startswith(".") for each in out.iterdir())):
        raise CheckpointError(f"{out} is not an empty folder, and a pipeline needs one. Choose another, or delete it.")
    try:
        with files.replacing(out, order=lambda path: path.name == _INDEX) as staging:
            yield staging
            shutil.copyfile(source / _INDEX, staging / _INDEX)
            for part in (part for part in _parts(source) if not (staging / part).exists()):
                has_weights = any((source / part).glob("*model.safetensors*"))
                ignore = shutil.ignore_patterns(*_DUPLICATES) if has_weights else None
                shutil.copytree(source / part, staging / part, ignore=ignore, copy_function=shutil.copyfile)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write the pipeline to {out} ({error}). Free some space or choose another folder."
        ) from error


def recipes_of_parts(recipe: Recipe, models: Mapping[str, nn.Module]) -> dict[str, Recipe]:
    """A pipeline's patterns start with the part's name. A part whose layers are all skipped gets no recipe."""
    if recipe.calibration is not None:
        raise RecipeError("A calibrated recipe is for one model. Convert that model's folder, and not the pipeline.")
    check_patterns(recipe, model_names(nn.ModuleDict(models)))
    found = {}
    for part, model in models.items():
        layers = [layer_of(name) for name, weight in model.named_parameters(remove_duplicate=False) if weight.dim() > 1]
        skip = [layer for layer in layers if scheme_for(recipe, f"{part}.{layer}") is None]
        overrides: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for (pattern, fields), layer in itertools.product(recipe.overrides.items(), layers):
            if matches(pattern, f"{part}.{layer}"):
                overrides[glob.escape(layer)] |= fields
        if skip != layers:
            found[part] = dataclasses.replace(recipe, skip=list(map(glob.escape, skip)), overrides=overrides)
    if not found:
        raise RecipeError("The recipe skips every model of the pipeline, so there is nothing to convert.")
    return found


def _parts(source: Path) -> list[str]:
    """A part's name is that of its folder, so one that would leave the pipeline's is refused."""
    index = files.read_json(source / _INDEX, ModelError, "Copy the pipeline again.")
    parts = [name for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and all(entry)]
    for part in (part for part in parts if not part.isidentifier() or not (source / part).is_dir()):
        raise ModelError(f"{source / _INDEX} lists {part!r}, which is not a folder beside it. Copy the pipeline again.")
    return parts
