"""What this process may use of the processor: its instructions and its cores."""

import contextlib
import functools
import hashlib
import math
import os
import re
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups 2 and 1: the name of the hierarchy, and the files that give a group's quota and its period.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


@functools.cache
def stamp() -> str:
    """A comment in C++ that differs between processors with different instructions, as -march=native does."""
    features = re.findall(r"^(?:flags|Features|features|isa)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"/* for processor {hashlib.sha256(''.join(features[:1]).encode()).hexdigest()[:16]} */"


def usable_cores() -> int:
    """How many threads can be busy at once. A container may see all of its host's cores, and have time on few."""
    return max(int(min(len(os.sched_getaffinity(0)), _quota())), 1)


@functools.cache
def _quota() -> float:
    """In cores: the least that this process's control group and the groups above it allow."""
    quotas = [math.inf]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for hierarchy in _QUOTA_FILES.keys() & controllers.split(","):
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No quota is written as "max" or -1.
                    texts = [(_CGROUPS / hierarchy / level / name).read_text() for name in _QUOTA_FILES[hierarchy]]
                    quota, period = map(int, " ".join(texts).split())
                    quotas += [quota / period] * (quota > 0)
    return min(quotas)
