"""What a compiled module has for its `forward`. It runs each call on a graph, or on the kernels with no graph."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.compiler import gradients, tracing
from quantpass.compiler.in_place import caches, rooms, uncompiled
from quantpass.compiler.in_place.blocks import is_linear
from quantpass.compiler.in_place.graphs import MISSED, Graphs, in_one_mode, in_the_callers_mode
from quantpass.compiler.in_place.shortcuts import Call, Lead, Shortcuts, for_this_mode
from quantpass.compiler.in_place.snapshots import Snapshot
from quantpass.compiler.weight_cache import Owner
from quantpass.compiler.weight_program import Run, recording
from quantpass.core import call_stack, compat
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor


@dataclasses.dataclass
class Whole:
    """What all the parts of a model share."""

    root: nn.Module
    recipe: Recipe
    is_warm: bool = False  # After a warm-up, a call that has no graph goes without one where it can.
    owner: Owner = dataclasses.field(default_factory=Owner)


class Part:
    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], whole: Whole, graphs: Graphs, place: int
    ) -> None:
        self.__wrapped__ = forward  # `generate` reads the signature through this.
        self.module, self.whole, self.graphs = module, whole, graphs
        self.is_linear, self.holders = is_linear(module), caches.index_holders(module)
        self.place, self.shortcuts = place, Shortcuts()

    def __reduce__(self) -> Any:
        """A pickled model is saved uncompiled."""
        return self.__wrapped__.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        twin = memo[id(self)] = object.__new__(Part)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self._stays_quantized_when_traced():
                return self.__wrapped__(*args, **kwargs)
            return self.graphs.untraced(self, args, kwargs)
        if tracing.OBSERVING.get() or compat.is_tracing():
            return self.__wrapped__(*args, **kwargs)
        graphs = self.graphs
        is_plain = not (self.is_linear or torch.is_grad_enabled() or compat.dispatcher_has_work())
        is_plain = is_plain and not graphs.is_broken and graphs.takes_one_layer is not False
        if not is_plain or (call := Call.of(args, kwargs, self.holders)) is None:
            return self._guarded(args, kwargs)
        last, lead, outcomes = graphs.lead, None, None
        if last is not None and last.is_like(call):
            if last.is_next(call, self.place):
                lead = last
            elif call.growing:
                lead = last.at_length(call.start, outcomes := self._size_guards(args, kwargs, call.growing))
        outputs = MISSED if lead is None else call_stack.call_as(self.whole.root, self.shortcuts.follow, lead, call)
        if lead is not None and outputs is not MISSED:
            graphs.lead, lead.place = lead, self.place
            return outputs
        with recording(runs := list[Run]()):
            outputs = self._guarded(args, kwargs)
        graphs.lead = None
        if len(runs) != 1 or graphs.in_pieces or getattr(self.__wrapped__, "__self__", None) is not self.module:
            return outputs
        if lead is not None:
            self.shortcuts.learn(lambda: Snapshot(graphs.whole, self.__wrapped__), lead, call, runs[0], outputs)
        outputs = for_this_mode(outputs)
        graphs.lead = Lead.of(call, runs[0], outputs, self.place, outcomes, last)
        return outputs

    def _size_guards(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], growing: rooms.Growing
    ) -> dict[Any, bool] | None:
        cache = next(filter(caches.is_cache, (*args, *kwargs.values())))
        args, kwargs = _replacing(cache, args, kwargs, caches.one_layer(cache, growing))
        return compat.size_guard_outcomes(
            self.graphs.whole, {"forward": self.__wrapped__, "args": args, "kwargs": kwargs}
        )

    def _stays_quantized_when_traced(self) -> bool:
        """Stored weights reach our kernels under any backend, and float ones only under ours."""
        if torch.compiler.is_exporting() or compat.is_traced_for_quantpass():
            return True
        return all(isinstance(weight, QuantizedTensor) or weight.dim() < 2 for weight in self.module.parameters())

    def _guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gradients.refuse_tangents((*args, *kwargs.values()))
        with in_one_mode():
            seen: dict[int, Tensor] = {}
            outputs = self._run(_plain(args, seen), {name: _plain(value, seen) for name, value in kwargs.items()})
        if not torch.is_grad_enabled():
            return outputs
        given = (*pytree.tree_leaves((args, kwargs)), *self.module.parameters())
        return gradients.tied_to(outputs, [each for each in given if isinstance(each, Tensor) and each.requires_grad])

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_linear and (outputs := self._uncompiled(args, kwargs)) is not MISSED:
            return outputs
        cache = next((value for value in (*args, *kwargs.values()) if caches.is_cache(value)), None)
        outputs = (
            self._as_one_graph(args, kwargs, has_cache=False)
            if cache is None
            else self._with_cache(cache, args, kwargs)
        )
        if outputs is MISSED and (cache is not None or (not self.graphs.is_broken and self._avoids_compiling())):
            outputs = self._uncompiled(args, kwargs)
        if outputs is MISSED:
            return call_stack.call_as(self.whole.root, self.graphs.run_in_pieces, self.__wrapped__, args, kwargs)
        return outputs

    def _as_one_graph(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_rare: bool = False, has_cache: bool = True
    ) -> Any:
        """A call that `is_rare` is not worth a graph of its own."""
        graphs, call = self.graphs, (self.__wrapped__, args, kwargs)
        outputs = call_stack.call_as(self.whole.root, graphs.run, *call)
        if outputs is not MISSED or graphs.is_broken or self._avoids_compiling(is_rare):
            return outputs
        with uncompiled.building_libraries(self.module, self.whole.recipe):
            return call_stack.call_as(self.whole.root, graphs.compile, *call, serves_size_one=not has_cache)

    def _avoids_compiling(self, is_rare: bool = False) -> bool:
        """On a GPU, uncompiled layers build kernels too, so nothing would be saved."""
        if not (is_rare or self.whole.is_warm) or not all(weight.is_cpu for weight in self.module.parameters()):
            return False
        return uncompiled.float_layers(self.module) is not None

    def _uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (layers := uncompiled.float_layers(self.module)) is None:
            return MISSED
        whole = self.whole
        with (
            in_the_callers_mode(),
            uncompiled.OnKernels(layers, whole.root, whole.recipe, whole.owner) if layers else contextlib.nullcontext(),
        ):
            return self.__wrapped__(*args, **kwargs)

    def _with_cache(self, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        using = functools.partial(_replacing, cache, args, kwargs)

        def run(other: Any) -> Any:
            given, named = using(other)
            return self.__wrapped__(*given, **named)

        values = (*args, *kwargs.values())
        x = next((value for value in values if isinstance(value, Tensor)), None)
        # A block that is given a number may add it to its index.
        if (
            x is None
            or x.dim() != 3
            or int in map(type, values)
            or not (layer := caches.own_layer(cache, self.holders))
        ):
            return MISSED
        if self.graphs.takes_one_layer is None:
            with in_the_callers_mode():
                self.graphs.takes_one_layer = caches.updates(run, cache, layer)
        if not self.graphs.takes_one_layer:
            return MISSED
        if x.shape[1] == 1 and not self.graphs.is_broken and (growing := rooms.growing(layer)):
            return self._as_one_graph(*using(caches.one_layer(cache, growing)))
        rooms.settle(layer)
        goes_on = x.shape[1] > 1 and bool(layer.get_seq_length() > 0)
        outputs = self._as_one_graph(*using(caches.one_layer(cache, layer)), is_rare=goes_on)
        caches.mark_addresses(layer)
        return outputs


def _replacing(old: Any, args: tuple[Any, ...], kwargs: dict[str, Any], new: Any) -> tuple[Any, dict[str, Any]]:
    named = {name: new if value is old else value for name, value in kwargs.items()}
    return tuple(new if value is old else value for value in args), named


def _plain(value: Any, seen: dict[int, Tensor]) -> Any:
    """The same memory as an ordinary tensor: not a view, not an inference tensor, and with no gradient.

    Lists and dicts stay as they are, since the block may write to them.
    """
    if type(value) is tuple:
        return tuple([_plain(each, seen) for each in value])
    if type(value) is not Tensor:
        return value
    if id(value) not in seen:
        is_aliased = value.is_inference() and value.layout is torch.strided and not value.is_nested
        seen[id(value)] = _alias(value) if is_aliased else value.detach()
    return seen[id(value)]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
