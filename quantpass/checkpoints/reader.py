"""Opens the safetensors files of a folder, and checks them.

Tensors are mapped from the files, so that opening costs nothing. One that is to stay in a model is read into
memory of its own: a mapping would show later changes to the file, and end the process if that were cut short.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantpass.checkpoints import checksums
from quantpass.core import files
from quantpass.core.numerics import is_finite
from quantpass.errors import CheckpointError, OffloadError
from quantpass.offloading.sources import File
from quantpass.tensor import QuantizedTensor

# transformers' name for its files, and diffusers'.
STEMS = ("model", "diffusion_pytorch_model")


class Shards:
    """The tensors of some safetensors files, by name."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.folder = Path(paths[0]).parent
        self.metadata: dict[str, str] = {}
        self.paths: dict[str, Path] = {}
        self._mapped: dict[Path, Any] = {}
        self._files: dict[Path, File] = {}
        self._starts: dict[str, int] = {}
        self._given: dict[str, Tensor] = {}
        self._names: dict[tuple[int, int], str] = {}  # the names of those tensors, by address and size
        self._copies: dict[str, Tensor] = {}  # bytes that `verify` has read, until a model takes them
        for path in map(Path, paths):
            try:
                self._files[path] = File.existing(path)
                file = self._mapped[path] = safe_open(path, "pt")
                self._starts |= _starts_in(self._files[path])
            except FileNotFoundError as error:
                raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again.") from error
            except (SafetensorError, OSError, ValueError) as error:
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
        if name in self._given:
            return self._given[name]
        if name not in self.paths:
            raise CheckpointError(f"The checkpoint in {self.folder} lacks the tensor {name}. Copy or save it again.")
        try:
            tensor = self._mapped[self.paths[name]].get_tensor(name)
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"Cannot read {name} from {self.paths[name]} ({error}). Copy it again.") from error
        self._given[name], self._names[tensor.data_ptr(), tensor.nbytes] = tensor, name
        return tensor

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.paths else None

    def locate(self, tensor: Tensor) -> tuple[File, int] | None:
        """The file and the offset, if the tensor is all of a stored one, in any shape."""
        name = self._name_of(tensor)
        return None if name is None else (self._files[self.paths[name]], self._starts[name])

    def _name_of(self, tensor: Tensor) -> str | None:
        return self._names.get((tensor.data_ptr(), tensor.nbytes)) if tensor.is_contiguous() else None

    def in_own_memory(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that may be mapped from these files, or have parts that are."""
        if isinstance(tensor, QuantizedTensor):
            return tensor.with_parts(tensor.parts.each(self.in_own_memory))
        if not tensor.numel() or (name := self._name_of(tensor)) is None:
            return tensor.clone()
        if (copy := self._copies.pop(name, None)) is None:
            copy = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
            with self._reading():
                self._files[self.paths[name]].read_into(copy, self._starts[name])
        return tensor.new_empty(0).set_(copy.untyped_storage(), 0, tensor.shape, tensor.stride())

    def is_finite(self, tensor: Tensor) -> bool:
        """Reads a piece at a time, so that a model that will stay on disk is never mapped into memory."""
        if not tensor.numel() or (name := self._name_of(tensor)) is None:
            return is_finite(tensor)
        if name in self._copies:
            return is_finite(self._copies[name].view(tensor.dtype))
        with self._reading():
            pieces = self._files[self.paths[name]].pieces(self._starts[name], tensor.nbytes)
            return all(is_finite(piece.view(tensor.dtype)) for piece in pieces)

    def verify(self, share: slice = slice(None), remembers: bool = False, keeps: bool = False) -> None:
        """Compares `share` of the tensors with their checksums, where their shards have any.

        With `remembers`, the files can later tell whether they still hold what they hold now.
        With `keeps`, the bytes stay for `in_own_memory`, which saves reading them twice.
        """
        recorded = {path: self._checksums_of(path) for path in self._mapped}
        names = [name for name, path in list(self.paths.items())[share] if name in recorded[path] or remembers]
        names.sort(key=lambda name: -self[name].nbytes)  # so that the threads end together
        if keeps:
            self._copies = {name: torch.empty(self[name].nbytes, dtype=torch.uint8, device="cpu") for name in names}
        spans = [
            (
                self._files[self.paths[name]],
                self._starts[name],
                self[name].nbytes,
                checksums.seed(self[name]),
                self._copies.get(name),
            )
            for name in names
        ]
        with self._reading(), ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for name, found in zip(names, threads.map(lambda span: File.checksum(*span), spans), strict=True):
                if recorded[self.paths[name]].get(name, found) != found:
                    raise _altered(self.paths[name], name)
                # save_pretrained overwrites shards one by one, and each lists the checksums of all.
                for path in (path for path in recorded if recorded[path].get(name, found) != found):
                    raise CheckpointError(
                        f"{path} and {self.paths[name]} are from different saves. Save or copy the checkpoint again. "
                        f"If you edited one on purpose, drop {checksums.KEY!r} from the metadata of each."
                    )

    def check_unchanged(self) -> None:
        with self._reading():
            for file in self._files.values():
                file.reading()

    def _checksums_of(self, path: Path) -> dict[str, Any]:
        metadata = self._mapped[path].metadata() or {}
        if checksums.KEY not in metadata:
            return {}
        with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
            recorded = json.loads(metadata[checksums.KEY])
            if recorded[checksums.DESCRIPTION] == checksums.of_description(metadata):
                return recorded
        raise _altered(path, "its description")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OffloadError as error:
            raise CheckpointError(
                f"A file in {self.folder} changed or failed while it was read. Load it again once it is whole."
            ) from error


def _altered(path: Path, part: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {part} does not match its checksum. Copy or download it again. "
        f"If you edited it on purpose, drop {checksums.KEY!r} from its metadata."
    )


def _starts_in(file: File) -> dict[str, int]:
    """safetensors has checked this header, but does not tell the offsets in it."""
    length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    header = json.loads(os.pread(file.descriptor, length, 8))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}


def open_folder(folder: Path) -> Shards:
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder}. Give the folder that holds the .safetensors files.")
    if (entry := sole_checkpoint(folder)) is None:
        raise CheckpointError(
            f"{folder} holds neither model.safetensors nor its index. Only safetensors files are read."
        )
    if entry.suffix == ".safetensors":
        return Shards([entry])
    weight_map = read_index(entry)
    shards = Shards([folder / name for name in sorted(set(weight_map.values()))])
    for name, file in weight_map.items():
        if name not in shards:
            raise CheckpointError(f"{entry} lists {name}, which {file} lacks. Copy the checkpoint again.")
    return shards


def sole_checkpoint(folder: Path) -> Path | None:
    """The index or the single file. Raises if the folder has two, since nothing tells which is meant."""
    found = []
    for stem in STEMS:
        index, single = folder / f"{stem}.safetensors.index.json", folder / f"{stem}.safetensors"
        found += [index] * index.exists()
        found += [single] * (single.exists() and not (index.exists() and single.name in read_index(index).values()))
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} holds two checkpoints, {found[0].name} and {found[1].name}. Delete the one that you do not want."
        )
    return found[0] if found else None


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
        if (
            not isinstance(file, str)
            or PureWindowsPath(file).name != file
            or not file.endswith(".safetensors")
            or "\0" in file
        ):
            raise CheckpointError(
                f"{path} names {file!r}. An index may name only .safetensors files in its own folder."
            )
    return weight_map


def read_json(path: Path) -> dict[str, Any]:
    return files.read_json(path, CheckpointError, "Copy the checkpoint again.")
