"""What a card has shown at each site. It is kept in Inductor's cache folder, so a second process times nothing."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import torch
from torch._inductor import config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir

from quantpass import compat
from quantpass.lowering.cache_tag import source_digest
from quantpass.lowering.triton.choosing.sites import Site


@dataclasses.dataclass
class Record:
    kernel: str | None = None  # None until one has passed
    milliseconds: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # at `Site.timed_rows`
    dropped: dict[str, str] = dataclasses.field(default_factory=dict)  # with the reasons


def versions() -> str:
    library = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"torch {torch.__version__}, {compat.triton_build()}, {library}"


def read(site: Site, is_timed: bool) -> Record:
    """An empty record, unless a whole one was written for this very site, card and software."""
    key = _key(site, is_timed)
    with contextlib.suppress(OSError, ValueError):
        seal, _, text = _path(key).read_text(encoding="utf-8").partition("\n")
        if seal == _digest(key + text) and not config.force_disable_caches:
            return Record(**json.loads(text))
    return Record()


def write(site: Site, is_timed: bool, record: Record) -> None:
    key, text = _key(site, is_timed), json.dumps(dataclasses.asdict(record))
    with contextlib.suppress(OSError):  # Without the file, the next process chooses again.
        write_atomic(str(_path(key)), f"{_digest(key + text)}\n{text}", make_dirs=True)


def _key(site: Site, is_timed: bool) -> str:
    """Equal cards share their records, whichever slot they are in."""
    anywhere = dataclasses.replace(site, card=site.card._replace(device=torch.device("cuda")))
    return repr((anywhere, is_timed, versions(), source_digest()))


def _path(key: str) -> Path:
    return Path(cache_dir(), "quantpass", f"{_digest(key)[:32]}.choice")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
