"""One rank's part of a quantized weight, as a tensor."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.core import call_stack
from quantpass.errors import ShardingError
from quantpass.runtime import subclasses
from quantpass.sharding.replicated import Replicated, codes_within
from quantpass.tensor import QuantizedTensor, rerounding
from quantpass.tensor.contents import unfilled

aten = torch.ops.aten
_BY_SIZE = {1: torch.uint8, 2: torch.int16}


class ShardTensor(Tensor):
    """The local tensor of a quantized weight's DTensor. It can be moved, cut and gathered, but not read."""

    codes: Tensor
    replicated: Replicated
    gathered: bool

    @staticmethod
    def __new__(cls: Any, codes: Tensor, replicated: Replicated, dtype: torch.dtype, gathered: bool = False) -> Any:
        strides = None if replicated.run else codes.stride()
        self = Tensor._make_wrapper_subclass(cls, replicated.shape_of(codes), strides, dtype=dtype, device=codes.device)
        self.__dict__.update(codes=codes, replicated=replicated, gathered=gathered)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        scheme = self.replicated.scheme
        return f"ShardTensor({scheme}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.codes.clone(), tuple(self.replicated.parts), *self.replicated.description(), self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.clone())

    def pin_memory(self, device: Any = None) -> "ShardTensor":
        return ShardTensor(self.codes.pin_memory(), self.replicated.changed(Tensor.pin_memory), self.dtype)

    def is_pinned(self, device: Any = None) -> bool:
        return self.codes.is_pinned()

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
        if self.replicated.deferred is not None:
            raise ShardingError("A weight that was quantized on meta has no values yet. Call quantpass.load first.")
        codes, rows = self.codes, -(-size[0] // mesh.size())
        if len(codes) < rows:
            codes = torch.cat([codes, codes.new_zeros(rows - len(codes), *codes.shape[1:])])
        if (run := self.replicated.run) and size[0] % mesh.size():  # FSDP then insists on the float shard's shape.
            count = math.prod(size[1:])
            codes = F.pad(codes, (0, -run % count)).view(_BY_SIZE[-(-run // count)]).view(rows, *size[1:])
        return (codes,), self.replicated

    def fsdp_post_all_gather(self, outputs: Any, replicated: Replicated, dtype: torch.dtype, *, out: Any = None) -> Any:
        """FSDP frees the outputs, and any tensors that this returns, after each use, and then refills them."""
        codes, count = outputs[0].view(-1), math.prod(replicated.shape[1:])
        if not (run := replicated.run):
            codes = codes[: replicated.shape[0] * count].view(replicated.shape)
        elif codes.nbytes != replicated.shape[0] * run:
            codes = codes.view(-1, count).view(torch.uint8)[: replicated.shape[0], :run].clone()
        in_place = replicated.lies_as_gathered and codes.data_ptr() == outputs[0].data_ptr()
        if out is None:
            contents = dataclasses.replace(replicated.completed(codes), borrowed=True)
            return QuantizedTensor(contents, dtype), () if in_place else (contents.parts.codes,)
        out = getattr(out, "_local_tensor", out)  # Under tensor parallelism it is a DTensor.
        if not in_place:
            with torch.inference_mode(out.codes.is_inference()):
                replicated.fill(out._contents, codes)
        if out.scales is not replicated.parts.scales:
            out._contents.replace(replicated.parts._replace(codes=out.codes))
        return None

    def whole(self) -> QuantizedTensor:
        if self.shape != self.replicated.shape:
            raise ShardingError(
                "One rank's part of a quantized weight cannot be read alone. Use weight.full_tensor() on every rank."
            )
        return QuantizedTensor(self.replicated.completed(self.codes), self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        reading = op is aten.copy_.default and call_stack.checkpoint_being_read()
        if op is aten.copy_.default and args[0] is first:
            is_float = reading and type(args[1]) is Tensor and args[1].is_floating_point()
            return _copy_into(first, _codes_from_checkpoint(first, args[1], *reading) if is_float else args[1])  # type: ignore[misc]
        if reading and first.replicated.from_file:
            return args[0].copy_(_floats_from_checkpoint(first, *reading))
        if op is aten._to_copy.default or (op is aten.empty_like.default and first.is_meta):
            return _moved(op, first, **kwargs)
        if op._opname == "_wrap_tensor_autograd":  # Its lazy wait would hide the codes behind another wrapper.
            op = torch.ops._c10d_functional.wait_tensor.default
        if op.overloadpacket in _ON_CODES or op._opname in _GATHERS:
            return _on_codes(op, first, args, kwargs)
        if op._can_decompose():
            return op.decompose(*args, **kwargs)
        if subclasses.writes_to(cls, op, args, kwargs):
            raise ShardingError(_NO_WRITES)
        args, kwargs = pytree.tree_map_only(cls, cls.whole, (args, kwargs))
        return op(*args, **kwargs)


_NO_WRITES = (
    "A sharded quantized weight takes only the shards of a weight that was quantized in the same way. "
    "To give it other values, use quantpass.load."
)
_VIEWS = ("detach", "alias", "view", "slice", "split", "split_with_sizes", "permute")
_ON_CODES = {getattr(aten, name) for name in (*_VIEWS, "_unsafe_view", "clone", "cat", "constant_pad_nd", "new_zeros")}
_GATHERS = ("all_gather_into_tensor", "wait_tensor")


def _on_codes(op: Any, first: ShardTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    gathered = first.gathered or op._opname == "wait_tensor"

    def wrapped(codes: Tensor) -> Tensor:
        with subclasses.making_view_of(first):
            result = ShardTensor(
                codes, first.replicated if op.is_view else dataclasses.replace(first.replicated), first.dtype, gathered
            )
            return result.whole() if gathered and result.shape == first.replicated.shape else result

    if first.replicated.run and op._opname in ("view", "_unsafe_view", "new_zeros"):
        args = first, first.replicated.size_for(args[1])
    elif first.replicated.run and op is aten.constant_pad_nd.default:
        args = first, [0, 0, *args[1][2 * first.dim() - 2 :]]
    elif first.replicated.run and op is aten.slice.Tensor and len(args) > 1 and args[1] % first.dim():
        args = (first,)  # No other axis is ever cut.
    args = pytree.tree_map_only(ShardTensor, lambda shard: shard.codes, args)
    return pytree.tree_map_only(Tensor, wrapped, op(*args, **kwargs))


def _moved(op: Any, source: ShardTensor, dtype: Any = None, device: Any = None, **settings: Any) -> ShardTensor:
    device, waits = device or source.device, not settings.get("non_blocking")
    move = (
        (lambda part: unfilled(part, device))
        if source.is_meta
        else (lambda part: part.to(device, None, not waits, True))
    )
    return ShardTensor(move(source.codes), source.replicated.changed(move), dtype or source.dtype)


def _copy_into(target: ShardTensor, source: Tensor) -> ShardTensor:
    replicated = target.replicated
    if isinstance(source, QuantizedTensor) and source.scales is replicated.parts.scales:  # FSDP takes its chunk.
        starts = [
            int(source.storage_offset()) // math.prod(replicated.shape[axis + 1 :]) % size
            for axis, size in enumerate(replicated.shape)
        ]
        target.codes.copy_(codes_within(source._contents, _box(starts, source.shape)))
        return target
    if not isinstance(source, ShardTensor) or (source.replicated.shape, source.replicated.description()) != (
        replicated.shape,
        replicated.description(),
    ):
        raise ShardingError(_NO_WRITES)
    if source.replicated.from_file and not replicated.on_every_rank:
        raise ShardingError(
            f"Some rank has no part of a {list(replicated.shape)} weight, so a distributed checkpoint would not "
            "bring it the scales. Use quantpass.save and quantpass.load."
        )
    target.codes.copy_(source.codes)
    replicated.replace(source.replicated.parts.each(lambda part: part.to(target.device)))
    replicated.deferred = source.replicated.deferred
    return target


def _floats_from_checkpoint(piece: ShardTensor, reader: Any, item: Any) -> Tensor:
    """The values of a piece of a distributed checkpoint, for a layer that was saved quantized and is float here.

    A piece does not know where it lies, and may split a rotation block. So the whole weight is read.
    """
    whole = ShardTensor(
        piece.codes.new_empty(piece.replicated.size_for(piece.replicated.shape)),
        dataclasses.replace(piece.replicated),
        piece.dtype,
    )
    box = _read_whole(whole, piece.shape, reader, item)
    return whole.whole().dequantize()[box]


def _codes_from_checkpoint(target: ShardTensor, piece: Tensor, reader: Any, item: Any) -> ShardTensor:
    """The same for a layer that was saved in float, and is quantized here. Every rank needs all of its scales."""
    box = _read_whole(floats := piece.new_empty(target.replicated.shape), piece.shape, reader, item)
    whole = rerounding.requantized(target.replicated, floats)
    return ShardTensor(
        codes_within(whole, box), dataclasses.replace(Replicated.part_of(whole, True), from_file=True), target.dtype
    )


def _read_whole(whole: Tensor, shape: Iterable[int], reader: Any, item: Any) -> tuple[slice, ...]:
    """Fills `whole`, and returns where the piece that is being read lies in it."""
    from torch.distributed.checkpoint import load

    load({item.storage_index.fqn: whole}, storage_reader=copy.copy(reader), no_dist=True)
    return _box(map(operator.add, item.storage_index.offset, item.storage_offsets), shape)


def _box(starts: Iterable[int], shape: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def _rebuild(codes: Tensor, parts: Any, k: int, scheme: str, transposed: Any, dtype: torch.dtype) -> ShardTensor:
    """Users' distributed checkpoints call this, so its module, name and arguments must not change."""
    replicated = dataclasses.replace(Replicated.from_description(parts, k, scheme, transposed), from_file=True)
    return ShardTensor(codes, replicated, dtype)


torch.serialization.add_safe_globals([_rebuild])  # Distributed checkpoints are read by torch.load.
