"""Finds where in its file a checkpoint's tensor lies, so that it can be offloaded without a copy."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from quantpass.checkpoints.reader import Shards
from quantpass.staging.sources import File


class LocatedShards(Shards):
    def __init__(self, paths: Sequence[str | Path]) -> None:
        super().__init__(paths)
        self._starts: dict[str, tuple[File, int]] = {}
        # Each tensor is kept, so that no other can get its address.
        self._given: dict[tuple[int, int], tuple[str, Tensor]] = {}
        for path in map(Path, paths):
            # safetensors has checked this header, but does not tell the offsets in it.
            file = File.existing(path)
            length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
            header = json.loads(os.pread(file.descriptor, length, 8))
            header.pop("__metadata__", None)
            self._starts |= {name: (file, 8 + length + entry["data_offsets"][0]) for name, entry in header.items()}

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        self._given[tensor.data_ptr(), tensor.nbytes] = name, tensor
        return tensor

    def locate(self, tensor: Tensor) -> tuple[File, int] | None:
        """The file and the offset, if the tensor is all of a stored one, in any shape."""
        name, _ = self._given.get((tensor.data_ptr(), tensor.nbytes), (None, None))
        return self._starts[name] if name is not None and tensor.is_contiguous() else None
