"""Keeps built libraries in the cache folder, under names that need no compiler to work out.

The dynamic loader maps a library without checking it, and one that was cut short kills the process. So each kept
library ends with a digest of its bytes, which the loader ignores.
"""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from quantpass.core import compat, files, processor
from quantpass.errors import CacheError, QuantpassError

_DIGEST_BYTES = hashlib.sha256().digest_size
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def path_for(*key: object) -> Path:
    """Where the library that `key` describes is kept, for this processor and this torch."""
    machine = (processor.stamp(), torch.backends.cpu.get_cpu_capability(), torch.__version__, torch.version.git_version)
    return compat.cache_folder() / f"{hashlib.sha256(repr((machine, key)).encode()).hexdigest()[:32]}.so"


def is_whole(path: Path) -> bool:
    """Whether a library is there, just as `keep` wrote it."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def keep(built: Path, links: Sequence[Path] = ()) -> None:
    """Copies a library into the cache under its own name, with a symbolic link to it at each of `links`."""
    data = built.read_bytes()
    with files.replacing(compat.cache_folder(), order=Path.is_symlink) as staging:
        (staging / built.name).write_bytes(data + hashlib.sha256(data).digest())
        for link in links:
            (staging / link.name).symlink_to(built.name)


@contextlib.contextmanager
def explaining_failed_writes() -> Iterator[None]:
    """Turns a full or read-only folder into a `CacheError`. Inductor and the compiler report it only as text."""
    try:
        yield
    except QuantpassError:
        raise
    except Exception as error:
        if cause := next((text for text in map(os.strerror, _WRITE_FAILURES) if text in str(error)), None):
            raise CacheError(
                f"Cannot write the compiled code to {compat.cache_folder().parent} ({cause}). Make room there, or "
                "set TORCHINDUCTOR_CACHE_DIR to a folder that can be written to."
            ) from error
        raise
