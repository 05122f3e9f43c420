"""What our tensor subclasses have in common. Each wraps other tensors, and has no data of its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from quantpass.core import compat
from quantpass.errors import WeightError


def making_view_of(base: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view shares its base's version counter, which a tensor made under inference_mode cannot hold."""
    leave = torch.is_inference_mode_enabled() and not base.is_inference()
    return torch.inference_mode(False) if leave else contextlib.nullcontext()


def view(op: Any, base: Tensor, whole: Sequence[int], alias: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """Any view op, worked out on a tensor with no data. `alias` takes a shape, strides and an offset."""
    with _disable_current_modes():
        blank = torch.empty(whole, device="meta")
        views = op(blank.as_strided(base.shape, base.stride(), base.storage_offset()), *args, **kwargs)
    return pytree.tree_map_only(Tensor, lambda view: alias(view.shape, view.stride(), view.storage_offset()), views)


def check_writable(part: Tensor) -> None:
    """A subclass that cannot be written to says why in its `READ_ONLY`."""
    if reason := getattr(part, "READ_ONLY", None):
        raise WeightError(reason)


def writes_to(kind: type, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call changes a tensor of the given class."""
    if not op._schema.is_mutable:
        return False
    given = compat.arguments_by_name(op, args, kwargs)
    written = [given.get(argument.name) for argument in op._schema.arguments if argument.is_write]
    return any(isinstance(leaf, kind) for leaf in pytree.tree_leaves(written))
