"""The inputs of one call of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_batch(given: Any) -> Batch:
    """From a tensor, a tuple or list of arguments, or a dict of keywords."""
    if isinstance(given, Batch):
        return given
    if isinstance(given, Mapping):
        return Batch((), dict(given))
    return Batch(tuple(given) if isinstance(given, tuple | list) else (given,), {})
