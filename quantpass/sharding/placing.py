"""Makes a rank's part of a weight. `like` is the DTensor whose place it takes, and every rank calls these in step."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from quantpass.errors import ShardingError
from quantpass.sharding.fsdp import local
from quantpass.sharding.shard import Rest, ShardTensor, matrix_of
from quantpass.tensor import Contents, QuantizedTensor


def device_of(mesh: Any) -> torch.device:
    return torch.empty(0, device=mesh.device_type).device


def check_placement(name: str, like: Any) -> None:
    if sum(not placement.is_replicate() for placement in like.placements) > 1:
        raise ShardingError(
            f"{name} is placed as {like.placements}, and only FSDP and HSDP are supported. Drop tensor parallelism."
        )


def own_part(whole: Tensor, like: Any) -> Tensor:
    """A view, so that nothing else of a mapped file is read."""
    axis, step, index = _cut(like)
    return whole[(slice(None),) * axis + (slice(index * step, (index + 1) * step),)]


def sharded(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a float or quantized tensor that every rank has mapped."""
    device = _home(like)
    if not isinstance(whole, QuantizedTensor):
        return _like(own_part(whole, like).to(device, memory_format=torch.contiguous_format, copy=True), like)
    held = whole._contents
    if _cuts_rows(held, like) and not whole.is_meta:
        rows = held.parts._replace(codes=own_part(held.parts.codes, like), scales=own_part(held.parts.scales, like))
        return _from_rows(dataclasses.replace(held, parts=rows), whole.dtype, like)
    device = whole.device if whole.is_meta else device
    codes = own_part(matrix_of(held), like).to(device, memory_format=torch.contiguous_format, copy=True)
    return _like(ShardTensor(codes, _rest(held, like, device), whole.dtype), like)


def quantized(floats: Tensor, blank: Contents, like: Any) -> Tensor:
    """Quantizes this rank's `floats` as the deferred `blank` says, to the bytes that one process would get."""
    assert blank.deferred is not None
    floats = floats.to(device_of(like.device_mesh))
    has_vectors = any(part is not None for part in blank.parts[2:])
    if _cuts_rows(blank, like) and blank.scheme.weight_scale == "row" and not has_vectors:
        return _from_rows(blank.deferred(floats)._contents, floats.dtype, like)
    # A row's codes depend on other ranks' values, so this one weight is gathered.
    return sharded(blank.deferred(_like(floats.contiguous(), like).full_tensor()), like)


def gathered(weight: Any) -> Tensor:
    whole = weight.detach().full_tensor()
    return whole.whole() if isinstance(whole, ShardTensor) else whole  # On a mesh of one, nothing moves.


def _from_rows(rows: Contents, dtype: torch.dtype, like: Any) -> Tensor:
    """The scales and the padding are gathered once, here."""

    def joined(part: Tensor) -> Tensor:
        shape = (like.shape[0], *part.shape[1:])
        part = part.to(device_of(like.device_mesh)).contiguous()
        return _like(part, like, shape).full_tensor() if all(shape) else part.new_empty(shape)

    codes, device = rows.parts.codes, _home(like)
    parts = rows.parts._replace(codes=joined(codes[:, rows.k :]), scales=joined(rows.parts.scales))
    rest = Rest(parts, rows.k, rows.scheme, on_every_rank=_is_on_every_rank(like))
    codes = codes[:, : rows.k].to(device, memory_format=torch.contiguous_format, copy=True)
    return _like(ShardTensor(codes, rest.changed(lambda part: part.to(device, copy=True)), dtype), like)


def _rest(held: Contents, like: Any, device: torch.device) -> Rest:
    return Rest.of(held, _is_on_every_rank(like)).changed(lambda part: part.to(device, copy=True))


def _home(like: Any) -> torch.device:
    """Under a CPUOffloadPolicy it is not the mesh's device."""
    return device_of(like.device_mesh) if local(like).is_meta else local(like).device


def _cut(like: Any) -> tuple[int, int, int]:
    """The sharded axis, the length of a full shard along it, and this rank's place."""
    mesh = like.device_mesh
    for dimension, placement in enumerate(like.placements):
        if placement.is_shard():
            return placement.dim, -(-like.shape[placement.dim] // mesh.size(dimension)), mesh.get_local_rank(dimension)
    return 0, like.shape[0], 0


def _is_on_every_rank(like: Any) -> bool:
    axis, step, _ = _cut(like)
    ranks = max((like.device_mesh.size(i) for i, each in enumerate(like.placements) if each.is_shard()), default=1)
    return step * (ranks - 1) < like.shape[axis]


def _cuts_rows(held: Contents, like: Any) -> bool:
    return not held.transposed and _cut(like)[0] == 0


def _like(part: Tensor, like: Any, shape: Any = None) -> Any:
    from torch.distributed.tensor import DTensor

    blank = torch.empty(like.shape if shape is None else shape, device="meta")
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=blank.shape, stride=blank.stride())
