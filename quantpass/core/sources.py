"""Identifies this copy of quantpass in cache keys."""

import functools
import hashlib
import os
from pathlib import Path

import torch

from quantpass.core import processor

# These lie above the compiler, and reach a kernel only through the graph, which is in the key anyway.
_ABOVE_THE_COMPILER = {"calibration", "checkpoints", "explaining", "integrations", "model", "tools"}


@functools.cache
def source_digest() -> str:
    """Of the compiler and its kernels, and of the processor that its C++ is built for."""
    digest = hashlib.sha256((processor.stamp() + torch.backends.cpu.get_cpu_capability()).encode())
    for folder, inner, files in os.walk(Path(__file__).parent.parent, followlinks=True):
        inner[:] = sorted(set(inner) - _ABOVE_THE_COMPILER)
        for path in (Path(folder, name) for name in sorted(files)):
            digest.update(path.read_bytes() if path.suffix in (".py", ".h", ".cpp", ".jinja") else b"")
    return digest.hexdigest()
