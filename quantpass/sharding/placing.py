"""Makes a rank's part of a weight under FSDP. `like` is the DTensor whose place it takes. All ranks call in step."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core.layouts import WeightLayout
from quantpass.sharding.fsdp import local
from quantpass.sharding.replicated import Replicated, padding_of, shaped_codes
from quantpass.sharding.shard import ShardTensor
from quantpass.tensor import QuantizedTensor, from_float
from quantpass.tensor.contents import Contents


class _Split(NamedTuple):
    axis: int
    ranks: int
    step: int  # the length of a full shard along the axis
    place: int  # this rank's

    @classmethod
    def of(cls, like: Any) -> "_Split":
        mesh = like.device_mesh
        for dimension, placement in enumerate(like.placements):
            if placement.is_shard():
                axis, ranks = placement.dim, mesh.size(dimension)
                return cls(axis, ranks, -(-like.shape[axis] // ranks), mesh.get_local_rank(dimension))
        return cls(0, 1, like.shape[0], 0)


def device_of(mesh: Any) -> torch.device:
    return torch.empty(0, device=mesh.device_type).device


def own_part(whole: Tensor, like: Any) -> Tensor:
    """This rank's part as a view, so that nothing else of a mapped file is read."""
    axis, _, step, place = _Split.of(like)
    return whole[(slice(None),) * axis + (slice(place * step, (place + 1) * step),)]


def sharded(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a float or quantized tensor that every rank has mapped."""
    device = home(like)
    if not isinstance(whole, QuantizedTensor):
        return wrapped(copied(own_part(whole, like), device), like)
    contents = whole._contents
    if _cuts_rows(contents, like) and not whole.is_meta:
        rows = contents.parts._replace(
            codes=own_part(contents.parts.codes, like), scales=own_part(contents.parts.scales, like)
        )
        return _from_rows(dataclasses.replace(contents, parts=rows), whole.dtype, like)
    device = whole.device if whole.is_meta else device
    return _shard(
        own_part(shaped_codes(contents), like),
        Replicated.part_of(contents, _is_on_every_rank(like)),
        whole.dtype,
        like,
        device,
    )


def quantized(floats: Tensor, blank: Contents, like: Any) -> Tensor:
    """Quantizes this rank's `floats` for the deferred `blank`, to the same bytes that one process would get."""
    assert blank.deferred is not None
    floats = floats.to(device_of(like.device_mesh))
    has_vectors = any(part is not None for part in (*blank.parts[2:], blank.deferred.rounded))
    if _cuts_rows(blank, like) and blank.scheme.weight_scale == "row" and not has_vectors:
        return _from_rows(Contents.quantized(floats, blank.deferred), floats.dtype, like)
    # A row's codes depend on other ranks' values, so this one weight is gathered.
    return sharded(from_float(wrapped(floats.contiguous(), like).full_tensor(), blank.deferred), like)


def gathered(weight: Any) -> Tensor:
    whole = weight.detach().full_tensor()
    return whole.whole() if isinstance(whole, ShardTensor) else whole  # On a mesh of one, nothing moves.


def _from_rows(rows: Contents, dtype: torch.dtype, like: Any) -> Tensor:
    """A shard from this rank's own rows. The scales and the padding are gathered once, here."""

    def joined(part: Tensor) -> Tensor:
        shape = (like.shape[0], *part.shape[1:])
        part = part.to(device_of(like.device_mesh)).contiguous()
        return wrapped(part, like, shape).full_tensor() if all(shape) else part.new_empty(shape)

    parts = rows.parts._replace(codes=joined(padding_of(rows)), scales=joined(rows.parts.scales))
    replicated = Replicated(parts, rows.k, rows.scheme, on_every_rank=_is_on_every_rank(like))
    return _shard(shaped_codes(rows), replicated, dtype, like, home(like))


def _shard(codes: Tensor, replicated: Replicated, dtype: torch.dtype, like: Any, device: torch.device) -> Tensor:
    replicated.size_for(local(like).shape)  # It refuses an axis that these codes cannot be cut along.
    return wrapped(
        ShardTensor(copied(codes, device), replicated.changed(lambda part: copied(part, device)), dtype), like
    )


def copied(part: Tensor, device: torch.device) -> Tensor:
    """A view would keep the whole weight, or its mapped file, alive."""
    return part.to(device, memory_format=torch.contiguous_format, copy=True)


def home(like: Any) -> torch.device:
    """Where the shard is kept. Under a CPUOffloadPolicy that is not the mesh's device."""
    return device_of(like.device_mesh) if local(like).is_meta else local(like).device


def _is_on_every_rank(like: Any) -> bool:
    axis, ranks, step, _ = _Split.of(like)
    return step * (ranks - 1) < like.shape[axis]


def _cuts_rows(contents: Contents, like: Any) -> bool:
    return contents.layout is WeightLayout.PLAIN and _Split.of(like).axis == 0


def wrapped(part: Tensor, like: Any, shape: Any = None) -> Any:
    from torch.distributed.tensor import DTensor

    blank = torch.empty(like.shape if shape is None else shape, device="meta")
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=blank.shape, stride=blank.stride())
