"""Tells that nothing within a block has changed, in less time than Dynamo's guards take."""

import enum
import operator
import types
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.core import compat
from quantpass.core.libraries import is_from
from quantpass.tensor import QuantizedTensor

CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_parts = operator.attrgetter("parts")


class Snapshot:
    """It refers to no tensor, so a weight that is replaced is freed."""

    def __init__(self, block: nn.Module) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.lists: list[Any] = []
        self.modules: list[nn.Module] = []
        self.plain: list[tuple[dict[Any, Any], Any]] = []  # where each tensor is kept
        self.stored: list[tuple[dict[Any, Any], Any]] = []
        self.is_complete = True  # whether the block holds only things that this can watch
        self._watch_module(block, set(), is_block=True)
        # Most of the dicts are empty, and that is quicker to check.
        self.empty, self.dicts = [each for each in self.dicts if not each], list(filter(None, self.dicts))
        self.versions, self.copies = list(map(compat.dict_version, self.dicts)), [each.copy() for each in self.lists]
        tensors, self.kinds = self._tensors()
        self.are_alike = compat.likeness_test(tensors)

    def tensors(self) -> list[Tensor] | None:
        """The block's tensors, or None once anything but their values has changed."""
        if any(self.empty) or self.versions != list(map(compat.dict_version, self.dicts)) or self.lists != self.copies:
            return None
        tensors, kinds = self._tensors()
        return tensors if kinds == self.kinds and self.are_alike(*tensors) else None

    def _tensors(self) -> tuple[list[Tensor], list[Any]]:
        tensors, stored = [owner[key] for owner, key in self.plain], [owner[key] for owner, key in self.stored]
        tensors += [part for parts in map(_parts, stored) for part in parts if part is not None]
        return tensors, [*map(type, self.modules), *map(QuantizedTensor.__tensor_flatten__, stored)]

    def _watch_module(self, module: nn.Module, seen: set[int], is_block: bool = False) -> None:
        """The block's own hooks run outside its `forward`. Any other hook may read what it likes."""
        hooks = [] if is_block else [getattr(module, name) for name in _HOOKS]
        self.is_complete &= not any(hooks)
        self.dicts += hooks
        self.modules.append(module)
        self._watch_dict(vars(module), seen, _BOOKKEEPING | {"forward"} if is_block else _BOOKKEEPING)

    def _watch_dict(self, owner: dict[Any, Any], seen: set[int], skipped: frozenset[str] = frozenset()) -> None:
        self.dicts.append(owner)
        for key, value in owner.items():
            if key in skipped or _is_constant(value) or id(value) in seen:
                continue
            seen.add(id(value))
            if type(value) in (Tensor, nn.Parameter, QuantizedTensor):
                (self.stored if type(value) is QuantizedTensor else self.plain).append((owner, key))
            elif isinstance(value, nn.Module):
                self._watch_module(value, seen)
            elif isinstance(value, dict):
                self._watch_dict(value, seen)
            elif type(value) in (list, set) and all(map(_is_constant, value)):
                self.lists.append(value)
            elif is_from(value, "transformers", "PreTrainedConfig"):  # The first block's guards read it too.
                self.dicts.append(vars(value))
            elif type(value).__module__.startswith("diffusers.") and not isinstance(value, Tensor):
                self._watch_dict(vars(value), seen)
            else:
                self.is_complete = False


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None
    return type(value) in CONSTANTS or isinstance(value, enum.Enum | type | types.BuiltinFunctionType)
