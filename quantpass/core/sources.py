"""Identifies this copy of quantpass in cache keys."""

import functools
import hashlib
import os
from pathlib import Path

import torch

from quantpass.core import processor


@functools.cache
def source_digest() -> str:
    """Of the whole package, and of the processor that its C++ is built for."""
    digest = hashlib.sha256((processor.stamp() + torch.backends.cpu.get_cpu_capability()).encode())
    for folder, inner, files in os.walk(Path(__file__).parent.parent, followlinks=True):
        inner.sort()
        for path in (Path(folder, name) for name in sorted(files)):
            digest.update(path.read_bytes() if path.suffix in (".py", ".h", ".cpp", ".jinja") else b"")
    return digest.hexdigest()
