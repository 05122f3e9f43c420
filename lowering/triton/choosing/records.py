"""Each site's tuning results on a card. They are kept in Inductor's cache folder, so a later process times nothing."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import torch
from torch._inductor import config
from torch._inductor.codecache import write_atomic

from quantpass.core import compat
from quantpass.core.sources import source_digest
from quantpass.lowering.triton.choosing.sites import Site


@dataclasses.dataclass
class Record:
    kernel: str | None = None  # None until a candidate has passed the check
    milliseconds: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # at `Site.timed_rows`
    dropped: dict[str, str] = dataclasses.field(default_factory=dict)  # the reason for each kernel that failed


def versions() -> str:
    library = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"torch {torch.__version__}, {compat.triton_build()}, {library}"


def read(site: Site, is_timed: bool) -> Record:
    """The intact record for this exact site, card and software. Without one, a record of just the banned kernels."""
    record = _read(_key(site, is_timed))
    if record.kernel is None:
        record.dropped |= _read(_kind_key(site)).dropped
    return record


def write(site: Site, is_timed: bool, record: Record) -> None:
    _write(_key(site, is_timed), record)


def ban(site: Site, kernel: str, reason: str) -> None:
    """Drops a kernel at every untuned site with this card, op and activation format, whatever its shape."""
    _write(_kind_key(site), Record(dropped=_read(_kind_key(site)).dropped | {kernel: reason}))


def _read(key: str) -> Record:
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = _path(key).read_text(encoding="utf-8").partition("\n")
        if checksum == _digest(key + text) and not config.force_disable_caches:
            return Record(**json.loads(text))
    return Record()


def _write(key: str, record: Record) -> None:
    text = json.dumps(dataclasses.asdict(record))
    with contextlib.suppress(OSError):  # Without the file, the next process chooses again.
        write_atomic(str(_path(key)), f"{_digest(key + text)}\n{text}", make_dirs=True)


def _key(site: Site, is_timed: bool) -> str:
    sums_in_fp16 = torch.backends.cuda.matmul.allow_fp16_accumulation  # It changes the vendor's GEMM.
    return repr((_kind_key(site), site.arguments, site.low, site.high, site.epilogue, is_timed, sums_in_fp16))


def _kind_key(site: Site) -> str:
    """Leaves out the device index, so that identical cards share their records."""
    return repr((site.card._replace(device=torch.device("cuda")), site.op, site.codes, versions(), source_digest()))


def _path(key: str) -> Path:
    return compat.cache_folder() / f"{_digest(key)[:32]}.choice"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
