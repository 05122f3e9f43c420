"""A tensor that reports the compute device while its bytes lie elsewhere."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.errors import WeightError
from quantpass.offloading import ops
from quantpass.offloading.stager import Record
from quantpass.runtime import subclasses
from quantpass.tensor import QuantizedTensor

aten = torch.ops.aten


class OffloadedTensor(Tensor):
    """A float weight, or the codes of a quantized one. Views stay offloaded, and any other op stages it."""

    READ_ONLY = "An offloaded weight cannot be changed. Change it before offload(), or load the changed checkpoint."
    handle: Tensor
    whole: str  # the layout of the tensor that this is a view of

    @staticmethod
    def __new__(cls: Any, handle: Tensor, whole: str, view: Sequence[Any] | None = None) -> Any:
        dtype, shape, stride = json.loads(whole)
        shape, stride, offset = view or (shape, stride, 0)
        self = Tensor._make_wrapper_subclass(
            cls, shape, stride, offset, dtype=getattr(torch, dtype), device=handle.device
        )
        self.__dict__.update(handle=handle, whole=whole)
        return self

    @classmethod
    def of(cls, record: Record) -> "OffloadedTensor":
        return cls(ops.new_handle(record), ops.layout_of(record))

    @property
    def is_traced(self) -> bool:
        return type(self.handle) is not Tensor

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["handle"], (self.whole, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], context: Any, shape: Any, stride: Any) -> "OffloadedTensor":
        whole, offset = context
        return cls(inner["handle"], whole, None if shape is None else (shape, stride, offset))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def cut_from(self, whole: Tensor) -> Tensor:
        """What this view shows of the whole tensor's values."""
        if (self.shape, self.stride(), self.storage_offset()) == (whole.shape, whole.stride(), 0):
            return whole
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def read(self) -> Tensor:
        """A copy in host memory, which takes none of the budget."""
        return self.cut_from(ops.record_of(self.handle).read())

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy()
        array.flags.writeable = False
        return array

    def share_memory_(self) -> "OffloadedTensor":
        raise WeightError("An offloaded weight cannot be shared. Give each process load(model, folder, budget=...).")

    def is_shared(self) -> bool:
        return False

    def __setattr__(self, name: str, new: Any) -> None:
        if name == "data":
            raise WeightError(self.READ_ONLY)
        super().__setattr__(name, new)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The bytes never change, so a copy shares them with the original, and shares its budget too."""
        return memo.setdefault(id(self), self._as_same_kind(self.detach()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_same_kind(self.read()).__reduce_ex__(protocol)

    def _as_same_kind(self, tensor: Tensor) -> Tensor:
        return torch.nn.Parameter(tensor, self.requires_grad) if isinstance(self, torch.nn.Parameter) else tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Defining this turns off torch's fused transformer layer, which would need all its weights at once."""
        if function is torch._has_compatible_shallow_copy_type:
            return False  # So `module.to()` makes a new parameter, in place of assigning to `.data`.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        leaves, tree = pytree.tree_flatten((args, kwargs))
        ours = [leaf for leaf in leaves if isinstance(leaf, cls)]
        first = ours[0]
        if op is aten.detach.default:
            return first._alias(first.shape, first.stride(), first.storage_offset())
        if subclasses.writes_to(cls, op, args, kwargs):
            raise WeightError(cls.READ_ONLY)
        if op._can_decompose() and (op.is_view or first.is_traced):
            return op.decompose(*args, **kwargs)

        def run(wholes: Sequence[Tensor]) -> Any:
            remaining = iter(wholes)
            plain = [leaf.cut_from(next(remaining)) if isinstance(leaf, cls) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(plain, tree)
            return op(*args, **kwargs)

        if first.is_traced:
            return run([ops.FETCH(tensor.handle, tensor.whole) for tensor in ours])
        if op.is_view and op is not aten.view.dtype:
            return subclasses.view(op, first, ops.record_of(first.handle).shape, first._alias, *args[1:], **kwargs)
        if op is aten._to_copy.default and (kwargs.get("device") or first.device).type != first.device.type:
            return run([ops.record_of(first.handle).read()])
        stager = ops.record_of(first.handle).stager
        with ops.staged([tensor.handle for tensor in ours], _work(leaves)) as wholes:
            return pytree.tree_map_only(Tensor, lambda t: t.clone() if stager.owns(t) else t, run(wholes))

    def _alias(self, shape: Any, stride: Any, offset: Any) -> "OffloadedTensor":
        with subclasses.making_view_of(self):
            return OffloadedTensor(self.handle, self.whole, (shape, stride, offset))


def graph_input(weight: Tensor) -> Tensor:
    """What a running graph gets in a weight's place: its codes, its handle or the weight itself."""
    weight = weight.codes if isinstance(weight, QuantizedTensor) else weight
    return weight.handle if isinstance(weight, OffloadedTensor) else weight


def offload_record(weight: Any) -> Any:
    """The `Record` of an offloaded weight or of its handle. It is None for anything else."""
    return getattr(graph_input(weight), "record", None) if isinstance(weight, Tensor) else None


def in_memory(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, OffloadedTensor) else tensor


def _work(arguments: Sequence[Any]) -> int:
    """An estimate of an op's multiply-adds: each row of its largest float input meets each weight."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor) and argument.dim()]
    inputs = [t for t in tensors if t.is_floating_point() and not isinstance(t, OffloadedTensor)]
    rows = max((t.numel() // max(t.shape[-1], 1) for t in inputs), default=0)
    return rows * sum(t.numel() for t in tensors if isinstance(t, OffloadedTensor))
