"""Makes a rank's part of a weight that is a DTensor, whether tensor parallelism split it, or FSDP, or both.

Under tensor parallelism a rank's part is a whole `QuantizedTensor`, with the codes that one process would have there.
FSDP's axes come first in a mesh, and shard that part as they would any weight. Every rank calls these in step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.sharding import fsdp, placing
from quantpass.sharding.ranks import from_every_rank
from quantpass.tensor import QuantizedTensor, cutting, from_float
from quantpass.tensor.contents import Contents


def is_split(weight: Any) -> bool:
    """Whether it is a DTensor along mesh axes that are not FSDP's."""
    return fsdp.is_sharded(weight) and weight.device_mesh.ndim > fsdp.data_axes(weight)


def check(name: str, like: Any, contents: Contents | None) -> None:
    """Raises unless a weight with such contents can take the place of `like`. Ranks may differ in the outcome."""
    if contents is not None and is_split(like):
        cutting.check(name, contents, _places(like, fsdp.data_axes(like)))


def own_part(whole: Tensor, like: Any) -> Tensor:
    """Of a float tensor. Nothing else of a mapped file is read."""
    if not is_split(like):
        return placing.own_part(whole, like)
    for axis, places in enumerate(_places(like, 0)):
        if places is not None:
            start = int(places[0]) if len(places) else 0
            is_run = torch.equal(places, torch.arange(start, start + len(places)))
            whole = whole.narrow(axis, start, len(places)) if is_run else whole.index_select(axis, places)
    return whole


def placed(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a float or quantized tensor that every rank has mapped."""
    if not is_split(like):
        return placing.sharded(whole, like)
    if not isinstance(whole, QuantizedTensor):
        return placing.wrapped(placing.copied(own_part(whole, like), placing.home(like)), like)
    part = QuantizedTensor(cutting.cut(whole._contents, _places(like, fsdp.data_axes(like))), whole.dtype)
    part._contents.deferred = whole._contents.deferred
    if fsdp.data_axes(like):
        return placing.wrapped(fsdp.local(placing.sharded(part, _under_fsdp(fsdp.local(like), like, part.shape))), like)
    return placing.wrapped(part if whole.is_meta else part.to(placing.home(like)), like)


def quantized(floats: Tensor, blank: Contents, like: Any) -> Tensor:
    """Quantizes this rank's `floats` for the deferred `blank`. A split weight is gathered for that, and then cut."""
    if not is_split(like):
        return placing.quantized(floats, blank, like)
    assert blank.deferred is not None
    floats = placing.wrapped(floats.to(placing.device_of(like.device_mesh)).contiguous(), like).full_tensor()
    return placed(from_float(floats, blank.deferred), like)


def gathered(weight: Any) -> Tensor:
    if not is_split(weight) or type(fsdp.local(weight)) is Tensor:
        return placing.gathered(weight)
    part: Any = fsdp.local(weight).detach()
    if axes := fsdp.data_axes(weight):
        part = placing.gathered(_under_fsdp(part, weight, part.replicated.shape))
    mesh = weight.device_mesh[weight.device_mesh.mesh_dim_names[axes:]] if axes else weight.device_mesh
    pieces = from_every_rank(mesh, (part.cpu(), _places(weight, axes)))
    return QuantizedTensor(
        cutting.joined([(each._contents, places) for each, places in pieces], weight.shape), part.dtype
    )


def _places(like: Any, skipped: int) -> list[Tensor | None]:
    """This rank's indices along each axis of the tensor, by all but the first `skipped` axes of the mesh."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape, mesh, placements = like.shape, like.device_mesh, like.placements
    found: list[Tensor | None] = []
    for axis, size in enumerate(shape):
        own = [
            each if at >= skipped and getattr(each, "dim", None) in (axis, axis - len(shape)) else Replicate()
            for at, each in enumerate(placements)
        ]
        numbers = torch.arange(size, device="cpu").view([size if other == axis else 1 for other in range(len(shape))])
        numbers = distribute_tensor(numbers, mesh, own, src_data_rank=None).to_local().flatten().cpu()
        found.append(None if len(numbers) == size else numbers)
    return found


def _under_fsdp(shard: Tensor, like: Any, shape: Sequence[int]) -> Any:
    """A shard as a DTensor on FSDP's axes alone. `shape` is that of the part which they shard."""
    from torch.distributed.tensor import DTensor, Shard

    axes, blank = fsdp.data_axes(like), torch.empty(tuple(shape), device="meta")
    placements = [each if each.is_replicate() else Shard(each.dim) for each in like.placements[:axes]]
    mesh = like.device_mesh[like.device_mesh.mesh_dim_names[:axes]]
    return DTensor.from_local(shard, mesh, placements, shape=blank.shape, stride=blank.stride())
