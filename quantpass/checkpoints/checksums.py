"""The checksums in a shard's metadata: a CRC-32 of each tensor, and one of the description."""

import json
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

KEY = "quantpass.checksums"
DESCRIPTION = ""  # No tensor has this name.


def with_checksums(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata for a shard that holds these tensors, or some of them."""
    found = {name: zlib.crc32(_bytes(tensor), seed(tensor)) for name, tensor in tensors.items()}
    return {**metadata, KEY: json.dumps(found | {DESCRIPTION: of_description(metadata)}, separators=(",", ":"))}


def seed(tensor: Tensor) -> int:
    """A tensor's checksum starts from its type and shape, which a damaged header could change."""
    return zlib.crc32(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())


def of_description(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(metadata.get("quantpass", "").encode())


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
