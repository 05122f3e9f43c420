"""Identifies this processor in cache keys, since -march=native gives different code on different ones."""

import functools
import hashlib
import re
from pathlib import Path


@functools.cache
def stamp() -> str:
    """A comment in C++ that differs between processors with different instructions."""
    features = re.findall(r"^(?:flags|Features|features|isa)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"/* for processor {hashlib.sha256(''.join(features[:1]).encode()).hexdigest()[:16]} */"
