"""Writes sharded safetensors so that a folder always holds one whole checkpoint.

Shards get names that no earlier save used. Replacing the index is the one step that switches from
the old checkpoint to the new, and the old shards are deleted only after it.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantpass.checkpoints.checksums import with_checksums
from quantpass.checkpoints.replacing import replaceable_files
from quantpass.core import files
from quantpass.errors import CheckpointError

_STAGING = ".quantpass-"


def write_checkpoint(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    max_shard_bytes: int,
    is_quantized: bool,
    other_files: Callable[[bool], Mapping[str, bytes]],
) -> None:
    """At most one shard of `tensors` is held at a time.

    `other_files(is_replacing)` gives the configs by their paths, knowing whether an earlier checkpoint is there.
    """
    try:
        other_files(bool(replaceable_files(folder, is_quantized)))  # A refusal should leave not even a lock file.
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{_STAGING}lock"):
            for stale in folder.glob(f"{_STAGING}*/"):  # left by a save that was killed
                shutil.rmtree(stale)
            earlier, index = replaceable_files(folder, is_quantized), f"{stem}.safetensors.index.json"
            weight_map: dict[str, str] = {}
            with files.replacing(
                folder, lambda path: (path.name == index, path.suffix != ".safetensors"), _STAGING
            ) as staging:
                for name, content in other_files(bool(earlier)).items():
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging / name).write_bytes(content)
                token, total = staging.name.removeprefix(_STAGING), 0
                for number, shard in enumerate(_shards(tensors, max_shard_bytes), 1):
                    name = f"{stem}-{token}-{number:05}.safetensors"
                    save_file(shard, staging / name, with_checksums(shard, {"format": "pt", **metadata}))
                    weight_map |= dict.fromkeys(shard, name)
                    total += sum(tensor.nbytes for tensor in shard.values())
                    shard.clear()
                listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
                (staging / index).write_text(json.dumps(listing, indent=2) + "\n")
            for path in earlier - {folder / index}:
                path.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write the checkpoint to {folder} ({error}). Free some space or choose another folder. "
            "A checkpoint that was there is still whole."
        ) from error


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
