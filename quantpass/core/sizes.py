"""Numbers of bytes, as users write and read them."""

import re

from quantpass.errors import OptionError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: float | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "512 MiB"."""
    parts = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?\s*", str(size).lower())
    if parts is None or (count := int(float(parts[1]) * _UNITS[parts[2]])) < 1:
        raise OptionError(f"{size!r} is not a size. Give a number of bytes, or text such as '5GB' or '512MiB'.")
    return count


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
