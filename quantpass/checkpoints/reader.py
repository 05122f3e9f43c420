"""Opens the safetensors files of a folder. Tensors are mapped from the files, not copied."""

import json
import warnings
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantpass.errors import CheckpointError

MAX_JSON_BYTES = 32 << 20
# transformers' name for its files, and diffusers'.
STEMS = ("model", "diffusion_pytorch_model")


class Shards:
    """The tensors of some safetensors files, by name."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.folder = Path(paths[0]).parent
        self.metadata: dict[str, str] = {}
        self.paths: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        for path in map(Path, paths):
            try:
                file = self._files[path] = safe_open(path, "pt")
            except FileNotFoundError as error:
                raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again.") from error
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
            self.metadata |= file.metadata() or {}
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if self.paths.setdefault(name, path) != path:
                    raise CheckpointError(
                        f"{name} is in both {self.paths[name]} and {path}. Save the checkpoint again."
                    )

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.paths:
            raise CheckpointError(f"The checkpoint in {self.folder} lacks the tensor {name}. Copy or save it again.")
        return self._files[self.paths[name]].get_tensor(name)

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.paths else None


def open_folder(folder: Path, kind: type[Shards] = Shards) -> Shards:
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder}. Give the folder that holds the .safetensors files.")
    for stem in STEMS:
        index, single = folder / f"{stem}.safetensors.index.json", folder / f"{stem}.safetensors"
        weight_map = read_index(index) if index.exists() else {}
        is_ours = all(fnmatch(file, shard_pattern(stem)) for file in weight_map.values())
        if weight_map and not (is_ours and single.exists() and _later(index, single) == single):
            shards = kind([folder / name for name in sorted(set(weight_map.values()))])
            for name, file in weight_map.items():
                if name not in shards:
                    raise CheckpointError(f"{index} lists {name}, which {file} lacks. Copy the checkpoint again.")
            return shards
        if single.exists():
            return kind([single])
    raise CheckpointError(f"{folder} holds neither model.safetensors nor its index. Only safetensors files are read.")


def _later(index: Path, single: Path) -> Path:
    """`save` deletes a single file, so both are there only after a `save_pretrained`, or a copy into the folder."""
    later = max(index, single, key=lambda path: path.stat().st_mtime_ns)
    warnings.warn(
        f"{index.parent} holds two checkpoints, {index.name} and {single.name}. The later one, {later.name}, is read. "
        "Delete the one that you do not want.",
        stacklevel=1,
    )
    return later


def shard_pattern(stem: str) -> str:
    """What `save` calls its shards."""
    return f"{stem}-{'[0-9a-f]' * 8}-*.safetensors"


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map. Save the checkpoint again.")
    for file in weight_map.values():
        # Links are followed, since Hugging Face's cache is made of them. Windows paths have both separators.
        if not isinstance(file, str) or PureWindowsPath(file).name != file or not file.endswith(".safetensors"):
            raise CheckpointError(
                f"{path} names {file!r}. An index may name only .safetensors files in its own folder."
            )
    return weight_map


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        content = json.loads(data) if len(data) <= MAX_JSON_BYTES else None
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path} as JSON ({error}). Copy the checkpoint again.") from error
    if len(data) > MAX_JSON_BYTES:
        raise CheckpointError(
            f"{path} is above the limit of {MAX_JSON_BYTES >> 20} MiB. Check that it is the right file."
        )
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Copy the checkpoint again.")
    return content
