"""`Part` replaces a compiled module's `forward`. It runs each call on a graph, or on the kernels with no graph."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.compiler import gradients, tracing
from quantpass.compiler.in_place import run_ahead, uncompiled
from quantpass.compiler.in_place.blocks import is_layer
from quantpass.compiler.in_place.cache_binder import CacheBinder
from quantpass.compiler.in_place.cache_binding import CacheBinding
from quantpass.compiler.in_place.graphs import MISSED, Graphs, in_no_grad_mode, in_the_callers_mode
from quantpass.compiler.in_place.shortcuts import MOST_GUARDED_CALLS, Call, GuardedCall, Shortcuts, as_inference_tensors
from quantpass.compiler.weight_cache import Owner
from quantpass.compiler.weight_program import Run, recording
from quantpass.core import call_stack, compat, dynamo
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor

_NOT_WARMED_UP, _BREAKS = "the warm-up had no call of this kind", "its code cannot be traced as one graph"


@dataclasses.dataclass
class ModelState:
    """What all the parts of a model share."""

    root: nn.Module
    recipe: Recipe
    is_warm: bool = False  # After a warm-up, a call that no graph serves runs uncompiled where it can.
    owner: Owner = dataclasses.field(default_factory=Owner)
    # How many calls have run with no graph, by the block's class and the reason.
    without_graph: collections.Counter[tuple[str, str]] = dataclasses.field(default_factory=collections.Counter)


class Part:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], state: ModelState, graphs: Graphs) -> None:
        self.__wrapped__ = forward  # `generate` reads the signature through this.
        self.module, self.state, self.graphs = module, state, graphs
        self.is_layer, self.float_layers = is_layer(module), uncompiled.FloatLayers(module)
        self.binder, self.shortcuts = CacheBinder(module, forward, graphs), Shortcuts()
        self.same_kind: list[Part] = []  # the adjacent blocks of its kind
        self.ahead = range(0)  # indices into `same_kind`, from this block on, expected to be called in a row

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
        pending = run_ahead.PENDING.get()
        if pending is not None and (outputs := pending.take(self, args, kwargs)) is not MISSED:
            return outputs
        if tracing.OBSERVING.get() or compat.is_tracing():
            return self.__wrapped__(*args, **kwargs)
        is_plain = not (torch.is_grad_enabled() or compat.dispatcher_has_work())
        bound = self.binder.bind(args, kwargs)
        if self.is_layer or isinstance(bound, str):
            if is_plain and self.float_layers.now() == []:
                self._count(bound)
                return self.__wrapped__(*args, **kwargs)
        elif is_plain and not self.graphs.has_break and (call := Call.of(args, kwargs, bound)) is not None:
            return self._by_shortcut(call, args, kwargs, bound)
        return self._guarded(args, kwargs, bound)

    def _by_shortcut(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], bound: CacheBinding | None
    ) -> Any:
        """Skips Dynamo if a like call has passed its guards. Otherwise goes through them, and records the call."""
        graphs, root, last, outcomes = self.graphs, self.state.root, None, None
        for each in graphs.guarded_calls:
            if each.is_like(call):
                last = each
                break
        guarded = last
        if last is not None and bound is not None and last.end != call.end:
            inputs = dict(zip(("args", "kwargs", "traced"), bound.for_tracing(lambda value: value), strict=True))
            outcomes = dynamo.size_guard_outcomes(graphs.entry, inputs | {"forward": self.__wrapped__})
            if (guarded := last.at_length(call.end, outcomes)) is not None:
                self._keep(guarded, last)
        if guarded is not None and bound is not None and len(self.ahead) > 1:
            outputs = call_stack.call_as(root, run_ahead.run_blocks, self, guarded, call, bound, args, kwargs)
            if outputs is not MISSED:
                return outputs
        outputs = MISSED if guarded is None else call_stack.call_as(root, self.shortcuts.replay, guarded, call)
        if outputs is not MISSED:
            if bound is not None:
                bound.finish()
            return outputs
        with recording(runs := list[Run]()):
            outputs = self._guarded(args, kwargs, bound)
        if len(runs) != 1 or graphs.with_breaks or getattr(self.__wrapped__, "__self__", None) is not self.module:
            return outputs
        self._keep(new := GuardedCall.of(call, runs[0], outcomes, last), guarded or last)
        if last is not None:
            self.shortcuts.record(graphs, self.__wrapped__, guarded or new, call, runs[0], outputs)
        return as_inference_tensors(outputs)

    def _keep(self, guarded: GuardedCall, replaced: GuardedCall | None) -> None:
        others = (each for each in self.graphs.guarded_calls if each is not replaced)
        self.graphs.guarded_calls = [guarded, *others][:MOST_GUARDED_CALLS]

    def _stays_quantized_when_traced(self) -> bool:
        """Whether tracing into the module keeps it quantized. Float weights need our backend, and stored ones don't."""
        if torch.compiler.is_exporting() or dynamo.is_traced_for_quantpass():
            return True
        return all(isinstance(weight, QuantizedTensor) or weight.dim() < 2 for weight in self.module.parameters())

    def _guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: CacheBinding | str | None) -> Any:
        gradients.refuse_tangents((*args, *kwargs.values()))
        with in_no_grad_mode():
            outputs = self._run(args, kwargs, bound)
        if not torch.is_grad_enabled():
            return outputs
        given = (*pytree.tree_leaves((args, kwargs)), *self.module.parameters())
        return gradients.tied_to(outputs, [each for each in given if isinstance(each, Tensor) and each.requires_grad])

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: CacheBinding | str | None) -> Any:
        graphs, normalize = self.graphs, functools.partial(_normalized, seen={})
        if self.is_layer and (outputs := self._uncompiled(args, kwargs)) is not MISSED:
            return outputs

        def normal_form() -> tuple[Any, ...]:
            return normalize(args), {name: normalize(value) for name, value in kwargs.items()}

        if not isinstance(bound, str):
            outputs = self._as_one_graph(*((*normal_form(), None) if bound is None else bound.for_tracing(normalize)))
            if outputs is not MISSED:
                if bound is not None:
                    with in_the_callers_mode():
                        bound.finish()
                return outputs
        reason = bound if isinstance(bound, str) else _BREAKS if graphs.has_break else _NOT_WARMED_UP
        if isinstance(bound, CacheBinding):
            self.binder.refuse(bound, reason)
        if (bound is not None or not graphs.has_break) and (outputs := self._uncompiled(args, kwargs)) is not MISSED:
            self._count(reason)
            return outputs
        return call_stack.call_as(self.state.root, graphs.run_with_breaks, self.__wrapped__, *normal_form())

    def _as_one_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any], traced: Any) -> Any:
        graphs, call = self.graphs, (self.__wrapped__, args, kwargs, traced)
        outputs = call_stack.call_as(self.state.root, graphs.run, *call)
        if outputs is not MISSED or graphs.has_break or self._avoids_compiling():
            return outputs
        with uncompiled.building_libraries(self.module, self.state.recipe):
            is_general = traced is None or self._is_on_cpu()
            return call_stack.call_as(self.state.root, graphs.compile, *call, serves_size_one=is_general)

    def _avoids_compiling(self) -> bool:
        """Whether to run a new kind of call uncompiled. Not on a GPU, where uncompiled layers build kernels too."""
        return self.state.is_warm and self.float_layers.now() is not None and self._is_on_cpu()

    def _is_on_cpu(self) -> bool:
        return all(weight.is_cpu for weight in self.module.parameters())

    def _uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (layers := self.float_layers.now()) is None:
            return MISSED
        state = self.state
        with (
            in_the_callers_mode(),
            uncompiled.OnKernels(layers, state.root, state.recipe, state.owner) if layers else contextlib.nullcontext(),
        ):
            return self.__wrapped__(*args, **kwargs)

    def _count(self, reason: Any) -> None:
        if not self.is_layer:
            self.state.without_graph[self.graphs.name, reason] += 1


def _normalized(value: Any, seen: dict[int, Tensor]) -> Any:
    """Aliases each tensor as an ordinary one: not a view, not an inference tensor, and with no gradient.

    Lists and dicts stay as they are, since the block may write to them.
    """
    if type(value) is tuple:
        return tuple([_normalized(each, seen) for each in value])
    if type(value) is not Tensor:
        return value
    if id(value) not in seen:
        is_dense = value.layout is torch.strided and not value.is_nested
        strides = _usual_strides(value) if is_dense else ()
        is_aliased = is_dense and (value.is_inference() or strides != value.stride())
        seen[id(value)] = _alias(value, strides) if is_aliased else value.detach()
    return seen[id(value)]


def _usual_strides(tensor: Tensor) -> tuple[int, ...]:
    """Canonical strides for a contiguous tensor. An axis of size one may have any stride, and Dynamo guards on it."""
    if 1 not in tensor.shape or not tensor.is_contiguous() or not tensor.numel():
        return tensor.stride()
    return tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.dim()))


def _alias(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, strides)
