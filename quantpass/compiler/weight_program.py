"""The weight program: quantizes each float parameter once, and again only when it changes."""

import contextlib
import contextvars
import dataclasses
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantpass.core.scopes import holding
from quantpass.errors import ModelError
from quantpass.graph.steps import Step
from quantpass.offloading import ops as offload_ops
from quantpass.runtime.write_detection import CachedCall, alias_of, checksum_of, marks_made, stamp_of, watch

# A step's results, with the further inputs that they were made from.
_Made = tuple[tuple[Tensor, ...], list[Tensor]]


@dataclasses.dataclass
class _Entry:
    """What has been made from one float weight, and how to tell that the weight has changed since."""

    stamp: Any
    alias: Tensor
    checksum: Tensor
    # Its callback drops the entry. A weak reference to the tensor would stop torch.utils.swap_tensors.
    storage: "weakref.ref[Any]"
    results: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The same results, by each step's token, which is quicker to look up.
    served: dict[object, _Made] = dataclasses.field(default_factory=dict)

    def is_current(self, weight: Tensor) -> bool:
        return self.stamp is not None and self.stamp == stamp_of(weight)

    def describes(self, weight: Tensor, checksum: Tensor) -> bool:
        """Whether the results still stand for this weight."""
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (self.alias, weight)]
        return (
            self.storage() is weight.untyped_storage()
            and layouts[0] == layouts[1]
            and torch.equal(self.checksum, checksum)
        )


@dataclasses.dataclass(eq=False)
class _Version:
    """Stands for a watched input among a step's further ones. It is another object once that input has changed."""

    values: Tensor


_entries: dict[int, _Entry] = {}
_programs: "weakref.WeakSet[WeightProgram]" = weakref.WeakSet()
_drops = [0]  # how often an entry has been dropped
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Run(NamedTuple):
    program: "WeightProgram"
    arguments: list[Any]
    outputs: Sequence[Any]


RUNS: contextvars.ContextVar[list[Run] | None] = contextvars.ContextVar("runs", default=None)


def recording(runs: list[Run] | None) -> contextlib.AbstractContextManager[None]:
    """Within this, each graph that Dynamo runs is added to `runs`."""
    return holding(RUNS, runs)


class WeightProgram:
    """Appends the results of each step to the arguments, and runs the main program."""

    _boxed_call = True  # AOTAutograd's mark for a callable that takes one list

    def __init__(self, steps: Sequence[Step], main: Callable[[list[Any]], Any], handles: Sequence[int] = ()) -> None:
        """`handles` are the positions of the main program's offloaded weights."""
        self.steps = [(step, object()) for step in steps]
        self.main, self.handles = main, handles
        self.positions = [position for step in steps for position in (step.position, *step.others, *step.watched)]
        self.cached_calls: dict[tuple[int, ...], CachedCall] = {}  # by the weights' ids, since blocks can share a graph
        _programs.add(self)

    def __call__(self, args: list[Any]) -> Any:
        if self.steps:
            count = len(args)  # Later positions are the results of earlier steps.
            key = tuple([id(args[position]) for position in self.positions if position < count])
            cached = self.cached_calls.get(key)
            if cached is None or not cached.holds(args):
                cached = self._run_steps(list(args), key)
            for position, alias in cached.aliases.items():  # A kernel's launcher asks for writable pointers.
                args[position] = alias
            args.extend(cached.results)
        if not self.handles:
            return self.main(args)
        with offload_ops.sessions([args[position] for position in self.handles]):
            return self.main(args)

    def _run_steps(self, args: list[Any], key: tuple[int, ...]) -> CachedCall:
        given, drops, marks = len(args), _drops[0], marks_made()
        aliases, is_watched = dict[int, Tensor](), True
        for step, token in self.steps:
            weight, others = args[step.position], [args[position] for position in step.others]
            if step.weight_is_offloaded:
                args.extend(_serve_offloaded(weight, step, others)[0])
                continue
            for position in step.watched:
                others.append(version := made_from(args[position], _Version, _Version))
                watched = _entries[id(args[position])]
                version.values = aliases[position] = watched.alias
                is_watched &= watched.stamp is not None
            entry = _entries.get(id(weight))
            made = entry.served.get(token) if entry is not None and entry.is_current(weight) else None
            if entry is None or made is None or not all(map(operator.is_, others, made[1])):
                entry = _serve(weight, step, others, token)
            args.extend(entry.served[token][0])
            aliases |= {step.position: entry.alias} if step.position < given else {}
            is_watched &= entry.stamp is not None
        call = CachedCall(args[given:], {position: args[position] for position in aliases}, aliases)
        # A weight that was marked during this call may share its storage with one that was checked before it.
        is_settled = (drops, marks) == (_drops[0], marks_made())
        if is_watched and is_settled and not any(step.weight_is_offloaded for step, _ in self.steps):
            self.cached_calls[key] = call
        return call


def invalidate(model: nn.Module) -> None:
    """Makes the next compiled call quantize the model's weights again.

    Every write through torch is seen without it. Call this after a write that goes round torch:
    through a NumPy array or a raw pointer that was taken before the last compiled call.

    Example:
        array[0] = 0  # where array = model.linear.weight.detach().numpy()
        invalidate(model)
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"invalidate() got a {type(model).__name__}. Pass the nn.Module that owns the weights.")
    with _lock:
        for parameter in model.parameters():
            _forget(id(parameter))


def _forget(key: int, storage: Any = None, state: Any = (_entries, _programs, _drops)) -> None:
    """Drops a weight's codes. `state` is a default argument, since globals may be gone at shutdown."""
    entries, programs, drops = state
    if entries.pop(key, None) is not None:
        drops[0] += 1
        for program in list(programs):
            program.cached_calls.clear()


def made_from(weight: Tensor, key: Hashable, make: Callable[[Tensor], Any]) -> Any:
    """`make(values)`, which is kept under `key` until the weight changes. It must not refer to the weight."""
    entry = _entries.get(id(weight))
    if entry is not None and entry.is_current(weight) and key in entry.results:
        return entry.results[key]
    with _lock, torch.inference_mode(False), torch.no_grad():
        current = _current_entry(weight)
        if key not in current.results:
            current.results[key] = make(current.alias)
        return current.results[key]


def result_of(compute: Any, weight: Tensor, others: list[Tensor]) -> tuple[Tensor, ...]:
    """What a step gives for a weight. Graphs with an equal step share it."""
    return made_from(weight, *_work(compute, weight, others))[0]


def _work(compute: Any, weight: Tensor, others: list[Tensor]) -> tuple[Hashable, Callable[[Tensor], _Made]]:
    def make(values: Tensor) -> _Made:
        return compute(
            values, weight, *(each.values if isinstance(each, _Version) else each for each in others)
        ), others

    return (compute, *map(id, others)), make


def _serve(weight: Tensor, step: Step, others: list[Tensor], token: object) -> _Entry:
    """The slow path: this step has not seen the weight, or something may have written to the weight."""
    with _lock:
        made = made_from(weight, *_work(step.compute, weight, others))
        entry = _entries[id(weight)]
        if (earlier := entry.served.get(token)) is not None and earlier is not made and step.watched:
            entry.results.pop(_work(step.compute, weight, earlier[1])[0], None)
        entry.served[token] = made
        return entry


def _current_entry(weight: Tensor) -> _Entry:
    """The weight's entry, which is a new one if its values have changed."""
    entry = _entries.get(key := id(weight))
    if entry is None or not entry.is_current(weight):
        watch(weight)  # First, so that a write from here on shows at the next call.
        stamp, checksum = stamp_of(weight), checksum_of(alias := alias_of(weight))
        if entry is None or not entry.describes(weight, checksum):
            _forget(key)
            storage = weakref.ref(weight.untyped_storage(), functools.partial(_forget, key))
            entry = _entries[key] = _Entry(stamp, alias, checksum, storage)
        entry.stamp, entry.alias = stamp, alias
    return entry


def _serve_offloaded(handle: Tensor, step: Step, others: list[Tensor]) -> _Made:
    """An offloaded weight never changes. Its codes are offloaded beside it, and only they are copied in."""
    record, key = offload_ops.record_of(handle), (step.compute, *map(id, others))
    if key not in record.derived:
        with torch.inference_mode(False), torch.no_grad(), offload_ops.staged([handle], None) as (weight,):
            results = list(step.compute(weight, handle, *others))
            if step.result_is_offloaded:
                results[0] = offload_ops.new_handle(record.stager.keep(results[0]))
            record.derived[key] = tuple(results), others
    return record.derived[key]
