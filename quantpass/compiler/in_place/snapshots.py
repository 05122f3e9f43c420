"""Checks that nothing that Dynamo's guards read has changed, in a fraction of the time that the guards take.

The guards name each object that a graph depends on: the block's modules, their classes and functions, and globals.
A snapshot does not evaluate the guards again. It checks, mostly by dict versions, that those objects are unchanged.
"""

import collections
import contextlib
import enum
import functools
import gc
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from quantpass.core import compat, dynamo
from quantpass.tensor import QuantizedTensor

CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_IMMUTABLE: tuple[type, ...] = (*CONSTANTS, bytes, complex, tuple, frozenset, range, slice, enum.Enum)
_IMMUTABLE += (property, staticmethod, classmethod, torch.layout, torch.memory_format, types.EllipsisType)
_IMMUTABLE += (types.CodeType, types.MethodType, types.BuiltinFunctionType, types.MappingProxyType)
_IMMUTABLE += (types.WrapperDescriptorType, types.MethodDescriptorType, types.MethodWrapperType)
_IMMUTABLE += (types.GetSetDescriptorType, types.MemberDescriptorType)
_CONTAINERS = (types.FunctionType, types.CellType, list, set, collections.deque, functools.partial)
_IS_BUILT_IN = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_parts, _settings = operator.attrgetter("_contents.parts"), operator.attrgetter("_contents.flattened", "_placing")


class _CodeSnapshot:
    """Watches classes, functions, globals and lists. Blocks share one, so that it stays in the processor's cache."""

    known: ClassVar["weakref.WeakValueDictionary[Any, _CodeSnapshot]"] = weakref.WeakValueDictionary()

    def __init__(self, dicts: list[Any], containers: list[Any], namespaces: list[Any], names: list[str]) -> None:
        self.dicts, self.containers, self.namespaces, self.names = dicts, containers, namespaces, names
        self.all_dicts = dicts + list({id(each): each for each in namespaces}.values())
        self.initial, self.referents, self.versions = self._in_dicts(), gc.get_referents(*containers), -1

    def is_unchanged(self) -> bool:
        if (versions := sum(map(compat.dict_version, self.all_dicts))) != self.versions:  # Versions only rise.
            if self._in_dicts() != self.initial:
                return False
            self.versions = versions
        return gc.get_referents(*self.containers) == self.referents

    def _in_dicts(self) -> tuple[list[Any], ...]:
        return list(map(compat.dict_version, self.dicts)), list(map(operator.getitem, self.namespaces, self.names))

    def shared(self) -> "_CodeSnapshot":
        key = frozenset(map(id, self.dicts + self.containers)), *map(id, self.namespaces), *self.names
        with contextlib.suppress(Exception):
            if (other := self.known[key]).is_unchanged():
                return other
        self.known[key] = self
        return self


class Snapshot:
    """The state of all that one block's guards read. It holds no weight directly, so a replaced weight is freed."""

    def __init__(self, sources: list[Any], forward: Callable[..., Any]) -> None:
        """`sources` come from `dynamo.guarded_sources`, for a compiled function whose first argument is `forward`."""
        self.sources = sources
        self.dicts: list[dict[Any, Any]] = []
        self.containers: list[Any] = []
        self.instances: list[Any] = []
        self.namespaces: list[dict[str, Any]] = []  # Python modules' globals, where only `names` are watched
        self.names: list[str] = []  # one for each entry of `namespaces`
        self.is_complete = True  # whether a snapshot can watch everything that the guards read
        found = {id(value): value for value in self._guarded(forward)}
        for value in found.values():
            self._watch(value)
        kinds = {kind for each in found.values() for kind in (each if isinstance(each, type) else type(each)).__mro__}
        classes = [gc.get_referents(vars(kind))[0] for kind in kinds if not kind.__flags__ & _IS_BUILT_IN]
        self._find_tensors({key: each for key, each in found.items() if isinstance(each, Tensor)}, self.dicts + classes)
        self.is_complete &= not any(isinstance(each, Tensor) for each in gc.get_referents(*self.containers))
        self.code = _CodeSnapshot(classes, self.containers * self.is_complete, self.namespaces, self.names).shared()
        del self.containers
        # Most of the dicts are empty, and emptiness is quicker to check than a version.
        dicts = list({id(each): each for each in self.dicts}.values())
        self.empty, self.dicts = [each for each in dicts if not each], list(filter(None, dicts))
        self.versions = list(map(compat.dict_version, self.dicts))
        self.copies = [
            None if any(isinstance(v, Tensor | nn.Module) for v in d.values()) else dict(d) for d in self.dicts
        ]
        tensors, self.initial = self._state()
        self.are_alike = dynamo.likeness_test(tensors)

    def tensors(self, checked: _CodeSnapshot | None = None) -> list[Tensor] | None:
        """The block's tensors, or None if anything but their values has changed. `checked` is known to be unchanged."""
        try:
            tensors, state = self._state()
            if any(self.empty) or state != self.initial or not self._dicts_are_unchanged():
                return None
            if not (self.code is checked or self.code.is_unchanged()):
                return None
        except Exception:  # Something is gone, or was replaced by an object that cannot be compared.
            return None
        return tensors if self.are_alike(*tensors) else None

    def _state(self) -> tuple[list[Tensor], tuple[Any, ...]]:
        tensors: list[Any] = list(map(operator.getitem, *self.plain))
        stored = list(map(operator.getitem, *self.stored))
        tensors += [part for parts in map(_parts, stored) for part in parts if part is not None]
        return tensors, (list(map(type, self.instances)), list(map(_settings, stored)))

    def _dicts_are_unchanged(self) -> bool:
        """Compares items if a version differs: continuous batching changes and restores a config in every step."""
        if (versions := list(map(compat.dict_version, self.dicts))) != self.versions:
            for now, then, held, copy in zip(versions, self.versions, self.dicts, self.copies, strict=True):
                if now != then and (copy is None or not _has_same_items(held, copy)):
                    return False
            self.versions = versions
        return True

    def _guarded(self, forward: Callable[..., Any]) -> Iterator[Any]:
        """Yields each object that the guards of any of the function's graphs read, except the call's inputs."""
        named = {}
        for scope, sources in self.sources:
            scope, values = scope | {"L": {"forward": forward}}, {}
            for source, parent in sources:
                # Shortcuts run without gradients, and `_state` compares a stored weight's settings.
                if source.endswith(("_backward_hooks", "_backward_pre_hooks")) or "__tensor_flatten__" in source:
                    continue
                try:
                    value = values[source] = eval(code := _parsed(source), scope)
                    if value is eval(code, scope):  # Otherwise it is a temporary, such as a bound method.
                        yield value
                except (LookupError, AttributeError, TypeError, ValueError):
                    continue  # The source is an input, or belongs to a graph that does not serve this block.
                except Exception:
                    self.is_complete = False
                owner: Any = values.get(parent)
                owner = vars(owner) if isinstance(owner, types.ModuleType) else owner
                if _is_namespace(owner) and (name := re.findall(r"\w+", source)[-1]) in owner:
                    named[id(owner), name] = owner
        self.namespaces, self.names = list(named.values()), [name for _, name in named]

    def _watch(self, value: Any) -> None:
        if isinstance(value, (*_IMMUTABLE, type, types.ModuleType, QuantizedTensor)) or _is_namespace(value):
            return
        if isinstance(value, dict):
            self.dicts.append(value)
        elif isinstance(value, _CONTAINERS) or any(vars(kind).get("__slots__") for kind in type(value).__mro__):
            self.containers.append(value)
        elif not type(value).__dictoffset__:
            self.is_complete &= type(value) is object
        elif not isinstance(value, Tensor):
            self.instances.append(value)
        if type(value).__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self.dicts += [attributes] * bool(attributes or not isinstance(value, (dict, Tensor, *_CONTAINERS)))

    def _find_tensors(self, tensors: dict[int, Tensor], dicts: list[Any]) -> None:
        """Records the dict and the key that hold each tensor, so that no reference to the tensor itself is kept."""
        places = [(owner, key) for owner in dicts for key in owner] + [*zip(self.namespaces, self.names, strict=True)]
        own = {id(owner[key]): (owner, key) for owner, key in places if id(owner[key]) in tensors}
        plain = [place for key, place in own.items() if type(tensors[key]) in (Tensor, nn.Parameter)]
        stored = [place for key, place in own.items() if type(tensors[key]) is QuantizedTensor]
        self.plain, self.stored = ([*zip(*each, strict=True)] or [(), ()] for each in (plain, stored))
        self.is_complete &= tensors.keys() <= {*map(id, self._state()[0]), *(id(owner[key]) for owner, key in stored)}


def _has_same_items(held: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    return list(held) == list(copy) and all(map(operator.is_, held.values(), copy.values()))


def _is_namespace(value: Any) -> bool:
    return type(value) is dict and "__spec__" in value


@functools.lru_cache(maxsize=1 << 13)
def _parsed(source: str) -> types.CodeType:
    return compile(source, "<guard>", "eval")
