"""A recipe on disk: a JSON file, and beside it a safetensors file if the recipe is calibrated."""

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from quantpass.core import files
from quantpass.errors import RecipeError
from quantpass.statistics import Calibration

VERSION = 2


def write(path: Path, fields: dict[str, Any], calibration: Calibration | None, known: Collection[str]) -> None:
    """The tensors' file is named by its contents, so replacing the JSON switches both at once."""
    path = _file(path)
    if path.exists() and not _is_replaceable(path, known):
        raise RecipeError(f"{path} is not a recipe, and saving would destroy it. Choose another path, or delete it.")
    layers = filter(None, calibration.layers.values() if calibration else ())
    is_new = any(layer.rounded is not None or not layer.layout.is_matrix for layer in layers)
    content: dict[str, Any] = {"version": 2 if is_new else 1, **fields}
    try:
        with files.replacing(path.parent, order=lambda file: file.name == path.name) as staging:
            if calibration is not None:
                description, tensors = calibration.flatten()
                name = f"{path.name}-{calibration.digest[:8]}.safetensors"
                (staging / name).write_bytes(safetensors.torch.save({k: t.clone() for k, t in tensors.items()}))
                content["calibration"] = {"tensors": name, **description}
            (staging / path.name).write_text(f"{json.dumps(content, indent=1)}\n")
    except OSError as error:
        raise RecipeError(f"Cannot write the recipe to {path} ({error.strerror}). Choose another path.") from error
    current = content.get("calibration", {}).get("tensors")
    for other in path.parent.iterdir():
        if other.name != current and re.fullmatch(rf"{re.escape(path.name)}-[0-9a-f]{{8}}\.safetensors", other.name):
            other.unlink(missing_ok=True)


def _is_replaceable(path: Path, fields: Collection[str]) -> bool:
    with contextlib.suppress(RecipeError):
        return not path.stat().st_size or _json_object(path).keys() <= {"version", "calibration", *fields}
    return False


def _json_object(path: Path) -> dict[str, Any]:
    return files.read_json(path, RecipeError, "Give the file that recipe.save wrote, or correct it.")


def read(path: Path) -> tuple[dict[str, Any], Calibration | None]:
    fields = _json_object(path := _file(path))
    if (version := fields.pop("version", VERSION)) not in range(1, VERSION + 1):
        remedy = "Upgrade quantpass" if type(version) is int and version > VERSION else "Correct it"
        raise RecipeError(
            f"{path} has version {version!r}, and this quantpass reads the numbers up to {VERSION}. {remedy}."
        )
    description = fields.pop("calibration", None)
    return fields, None if description is None else _calibration(path, description)


def _calibration(path: Path, description: Any) -> Calibration:
    try:
        beside = path.with_name(description["tensors"])  # This refuses a name that leaves the folder.
        calibration = Calibration.unflatten(description, safetensors.torch.load(beside.read_bytes()))
        named = re.search(r"-([0-9a-f]{8})\.safetensors$", beside.name)
        if named and named[1] != calibration.digest[:8]:
            raise ValueError(f"it does not have the digest that {beside.name} is named after")
        return calibration
    except FileNotFoundError as error:
        raise RecipeError(f"{path} needs {description['tensors']} beside it. Copy both files.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OSError, SafetensorError) as error:
        raise RecipeError(f"The calibration in {path} is damaged ({error!r}). Copy or save it again.") from error


def _file(path: Path) -> Path:
    return path / "recipe.json" if path.is_dir() else path
