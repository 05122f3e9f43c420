"""Replaces files atomically, and reads JSON of a bounded size."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 32 << 20


@contextlib.contextmanager
def replacing(folder: Path, order: Callable[[Path], Any] = str, prefix: str = ".staging-") -> Iterator[Path]:
    """Yields an empty folder to write files in. If the block succeeds, they replace those of `folder`.

    All files reach the disk before any is moved. They move sorted by `order`, so that a file can follow those
    that it names.
    """
    staging = folder / f"{prefix}{secrets.token_hex(4)}"
    staging.mkdir(parents=True)
    try:
        yield staging
        files = sorted((path for path in staging.rglob("*") if path.is_file()), key=order)
        for path in files:
            path.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask.
            _flush(path)
        for path in files:
            (target := folder / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        _flush(folder)
    finally:
        shutil.rmtree(staging)


def read_json(path: Path, kind: type[Exception], remedy: str) -> dict[str, Any]:
    """The file's JSON object. Any fault raises `kind`, with the cause and then `remedy`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        # Given bytes, json tells UTF-8 from UTF-16, and drops a byte-order mark.
        content = json.loads(data, object_pairs_hook=_without_conflicts) if len(data) <= MAX_JSON_BYTES else None
    except OSError as error:
        raise kind(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise kind(f"Cannot read {path} as JSON ({error}). {remedy}") from error
    if not isinstance(content, dict):
        raise kind(f"{path} is not a JSON object of at most {MAX_JSON_BYTES >> 20} MiB. {remedy}")
    return content


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return result


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
