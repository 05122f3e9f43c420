"""Makes the ranks of a mesh succeed or fail together. A rank that failed alone would leave the others waiting."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from quantpass import errors


def from_every_rank(mesh: Any, value: Any) -> list[Any]:
    values = [value]
    for group in mesh.get_all_groups():
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group)
        values = [each for some in gathered for each in some]
    return values


def world() -> Any:
    """A mesh of all the ranks. It makes no new group."""
    return dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")  # type: ignore[arg-type]


@contextlib.contextmanager
def together(mesh: Any) -> Iterator[dict[str, Any]]:
    """Raises on every rank if the block raises on one, or if they put different values in the dict.

    A key says what is wrong if its values differ. The block must not communicate. With no mesh it just runs.
    """
    claims: dict[str, Any] = {}
    if mesh is None:
        yield claims
        return
    try:
        yield claims
    except Exception as error:
        from_every_rank(mesh, (dist.get_rank(), (type(error).__name__, str(error)), {}))
        raise
    digests = {fault: hashlib.sha256(repr(value).encode()).digest() for fault, value in claims.items()}
    reports = from_every_rank(mesh, (dist.get_rank(), None, digests))
    for rank, (kind, message) in ((rank, failure) for rank, failure, _ in reports if failure):
        raise getattr(errors, kind, errors.ShardingError)(f"Rank {rank} failed, so every rank stops. {kind}: {message}")
    for fault in digests:
        for rank in (rank for rank, _, theirs in reports if theirs.get(fault) != reports[0][2].get(fault)):
            raise errors.ShardingError(f"Ranks {reports[0][0]} and {rank} {fault}")
