"""Writes sharded safetensors so that a folder always holds one whole checkpoint.

Shards get names that no earlier save used. Replacing the index is the one step that switches from
the old checkpoint to the new, and the old shards are deleted only after it.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantpass.checkpoints.reader import read_index, shard_pattern
from quantpass.errors import CheckpointError

_STAGING = ".quantpass-"


def write_checkpoint(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    max_shard_bytes: int,
    write_configs: Callable[[Path], None],
) -> None:
    """At most one shard of `tensors` is held at a time. `write_configs` fills a staging folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{_STAGING}lock"), _staging(folder) as staging:
            token, total = staging.name.removeprefix(_STAGING), 0
            weight_map: dict[str, str] = {}
            for number, shard in enumerate(_shards(tensors, max_shard_bytes), 1):
                name = f"{stem}-{token}-{number:05}.safetensors"
                save_file(shard, staging / name, {"format": "pt", **metadata})
                weight_map |= dict.fromkeys(shard, name)
                total += sum(tensor.nbytes for tensor in shard.values())
                shard.clear()
            write_configs(staging)
            index = staging / f"{stem}.safetensors.index.json"
            index.write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2) + "\n")
            _publish(staging, index, stem, set(weight_map.values()))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write the checkpoint to {folder} ({error}). Free some space or choose another folder. "
            "A checkpoint that was there is still whole."
        ) from error


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    for stale in folder.glob(f"{_STAGING}*/"):  # left by a save that was killed
        shutil.rmtree(stale)
    staging = folder / f"{_STAGING}{secrets.token_hex(4)}"
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging)


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    yield shard


def _publish(staging: Path, index: Path, stem: str, shards: set[str]) -> None:
    folder = staging.parent
    old = {f"{stem}.safetensors", *(path.name for path in folder.glob(shard_pattern(stem)))}
    with contextlib.suppress(CheckpointError):
        old |= set(read_index(folder / index.name).values())
    mode = index.stat().st_mode
    for path in staging.iterdir():
        path.chmod(mode)  # safetensors ignores the umask.
        _flush(path)
    for path in sorted(staging.iterdir(), key=lambda path: (path == index, path.name not in shards)):
        path.replace(folder / path.name)
    _flush(folder)
    for name in old - shards:
        (folder / name).unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
