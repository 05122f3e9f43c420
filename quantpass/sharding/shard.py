"""One rank's part of a quantized weight.

The codes, less their padding, have the float weight's shape, so FSDP cuts and gathers them exactly as
it would the floats. The rest (scales, vectors and padding columns) is small, and whole on every rank:
FSDP demands that whatever travels with an uneven shard has that shard's shape.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass import wrappers
from quantpass.errors import ShardingError
from quantpass.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.tensor import Contents, QuantizedTensor, unfilled

aten = torch.ops.aten


@dataclasses.dataclass
class Rest(Contents):
    """Its `parts.codes` are only the padding columns."""

    on_every_rank: bool = True  # whether each rank has some of the codes
    from_file: bool = False

    @classmethod
    def of(cls, held: Contents, on_every_rank: bool) -> "Rest":
        parts = held.parts._replace(codes=held.parts.codes[:, held.k :].clone())
        return cls(parts, held.k, held.scheme, held.transposed, deferred=held.deferred, on_every_rank=on_every_rank)

    def changed(self, change: Any) -> "Rest":
        return dataclasses.replace(self, parts=self.parts.each(change))

    def completed(self, matrix: Tensor) -> QuantizedWeight:
        """With no padding and no transposing, the codes are `matrix` itself."""
        codes, padding = matrix.t() if self.transposed else matrix, self.parts.codes
        return self.parts._replace(codes=torch.cat([codes, padding], 1) if padding.numel() else codes.contiguous())


def matrix_of(held: Contents) -> Tensor:
    """The codes in the float weight's shape."""
    codes = held.parts.codes[:, : held.k]
    return codes.t() if held.transposed else codes


class ShardTensor(Tensor):
    """The local tensor of a quantized weight's DTensor. It can be moved, cut and gathered, but not read."""

    codes: Tensor
    rest: Rest
    gathered: bool

    @staticmethod
    def __new__(cls: Any, codes: Tensor, rest: Rest, dtype: torch.dtype, gathered: bool = False) -> Any:
        self = Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=dtype, device=codes.device)
        self.__dict__.update(codes=codes, rest=rest, gathered=gathered)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardTensor({self.rest.scheme}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        rest = self.rest
        layout = (rest.k, rest.scheme.encode(), rest.transposed)
        return _rebuild, (self.codes.clone(), tuple(rest.parts), *layout, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.clone())

    def pin_memory(self, device: Any = None) -> "ShardTensor":
        return ShardTensor(self.codes.pin_memory(), self.rest.changed(Tensor.pin_memory), self.dtype)

    def is_pinned(self, device: Any = None) -> bool:
        return self.codes.is_pinned()

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
        if self.rest.deferred is not None:
            raise ShardingError("A weight that was quantized on meta has no values yet. Call quantpass.load first.")
        codes, rows = self.codes, -(-size[0] // mesh.size())
        if len(codes) < rows:
            codes = torch.cat([codes, codes.new_zeros(rows - len(codes), codes.shape[1])])
        return (codes,), self.rest

    def fsdp_post_all_gather(self, outputs: Any, rest: Rest, dtype: torch.dtype, *, out: Any = None) -> Any:
        """FSDP frees the outputs, and any tensors that this returns, after each use, and then refills them."""
        rows, columns = rest.shape
        matrix = outputs[0].view(-1)[: rows * columns].view(rows, columns)
        in_place = not rest.transposed and not rest.parts.codes.numel()
        if out is None:
            parts = rest.completed(matrix if in_place else matrix.clone())
            held = Contents(parts, rest.k, rest.scheme, rest.transposed, borrowed=True)
            return QuantizedTensor(held, dtype), () if in_place else (parts.codes,)
        if not in_place:
            with torch.inference_mode(out.codes.is_inference()):
                matrix_of(out._contents).copy_(matrix)
                out.codes[:, rest.k :] = rest.parts.codes
        if out.scales is not rest.parts.scales:
            out._contents.replace(rest.parts._replace(codes=out.codes))
        return None

    def whole(self) -> QuantizedTensor:
        if self.shape != self.rest.shape:
            raise ShardingError(
                "One rank's part of a quantized weight cannot be read alone. Use weight.full_tensor() on every rank."
            )
        rest = self.rest
        return QuantizedTensor(Contents(rest.completed(self.codes), rest.k, rest.scheme, rest.transposed), self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if op is aten.copy_.default and args[0] is first:
            return _copy_into(first, args[1])
        if op is aten._to_copy.default or (op is aten.empty_like.default and first.is_meta):
            return _moved(op, first, **kwargs)
        if op._opname == "_wrap_tensor_autograd":  # Its lazy wait would hide the codes behind another wrapper.
            op = torch.ops._c10d_functional.wait_tensor.default
        if op.overloadpacket in _ON_CODES or op._opname in _GATHERS:
            return _on_codes(op, first, args, kwargs)
        if op._can_decompose():
            return op.decompose(*args, **kwargs)
        if wrappers.writes_to(cls, op, args, kwargs):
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
        with wrappers.making_view_of(first):
            result = ShardTensor(
                codes, first.rest if op.is_view else dataclasses.replace(first.rest), first.dtype, gathered
            )
            return result.whole() if gathered and codes.shape == first.rest.shape else result

    args = pytree.tree_map_only(ShardTensor, lambda shard: shard.codes, args)
    return pytree.tree_map_only(Tensor, wrapped, op(*args, **kwargs))


def _moved(op: Any, source: ShardTensor, dtype: Any = None, device: Any = None, **settings: Any) -> ShardTensor:
    device, waits = device or source.device, not settings.get("non_blocking")
    move = (
        (lambda part: unfilled(part, device))
        if source.is_meta
        else (lambda part: part.to(device, None, not waits, True))
    )
    return ShardTensor(move(source.codes), source.rest.changed(move), dtype or source.dtype)


def _copy_into(target: ShardTensor, source: Tensor) -> ShardTensor:
    rest = target.rest
    if isinstance(source, QuantizedTensor) and source.scales is rest.parts.scales:  # FSDP takes its chunk.
        top, left = divmod(int(source.storage_offset()), rest.shape[1])
        target.codes.copy_(matrix_of(source._contents)[top : top + len(source), left : left + source.shape[1]])
        return target
    if not isinstance(source, ShardTensor) or _layout(source.rest) != _layout(rest):
        raise ShardingError(_NO_WRITES)
    if source.rest.from_file and not rest.on_every_rank:
        raise ShardingError(
            f"Some rank has no part of a {list(rest.shape)} weight, so a distributed checkpoint would not bring it "
            "the scales. Use quantpass.save and quantpass.load."
        )
    target.codes.copy_(source.codes)
    rest.replace(source.rest.parts.each(lambda part: part.to(target.device)))
    rest.deferred = source.rest.deferred
    return target


def _layout(rest: Rest) -> Any:
    return rest.shape, rest.scheme, rest.transposed


def _rebuild(codes: Tensor, parts: Any, k: int, scheme: str, transposed: bool, dtype: torch.dtype) -> ShardTensor:
    return ShardTensor(
        codes, Rest(QuantizedWeight(*parts), k, Scheme.decode(scheme), transposed, from_file=True), dtype
    )


torch.serialization.add_safe_globals([_rebuild])  # Distributed checkpoints are read by torch.load.
