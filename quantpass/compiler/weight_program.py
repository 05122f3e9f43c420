"""The weight program: quantizes each float parameter once, and again only when it changes."""

import contextlib
import contextvars
import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.compiler import weight_cache
from quantpass.compiler.weight_cache import Entry, Owner, made_from
from quantpass.core.scopes import holding
from quantpass.graph.steps import Step
from quantpass.offloading import ops as offload_ops
from quantpass.runtime.write_detection import CachedCall, marks_made

# A step's results, with the further inputs that they were made from.
_Made = tuple[tuple[Tensor, ...], list[Any]]


@dataclasses.dataclass(eq=False)
class _Version:
    """Stands for a watched input among a step's further ones. It is another object once that input has changed."""

    values: Tensor


class Run(NamedTuple):
    program: "WeightProgram"
    arguments: list[Any]
    outputs: Sequence[Any]
    written: Sequence[int]  # the places of the arguments that it writes to


RUNS: contextvars.ContextVar[list[Run] | None] = contextvars.ContextVar("runs", default=None)


def recording(runs: list[Run] | None) -> contextlib.AbstractContextManager[None]:
    """Within this, each graph that Dynamo runs is added to `runs`."""
    return holding(RUNS, runs)


class WeightProgram:
    """Appends the results of each step to the arguments, and runs the main program."""

    _boxed_call = True  # AOTAutograd's mark for a callable that takes one list

    def __init__(self, steps: Sequence[Step], main: Callable[[list[Any]], Any], handles: Sequence[int] = ()) -> None:
        """`handles` are the positions of the main program's offloaded weights."""
        self.steps = [(step, Owner()) for step in steps]
        self.main, self.handles = main, handles
        self.positions = {position for step in steps for position in (step.position, *step.others, *step.watched)}
        self.given: list[int] | None = None  # those of them that are not the results of earlier steps
        self.cached_calls = weight_cache.Calls()  # Blocks can share a graph.

    def __call__(self, args: list[Any]) -> Any:
        if self.steps:
            if self.given is None:
                self.given = sorted(position for position in self.positions if position < len(args))
            key = tuple(map(id, map(args.__getitem__, self.given)))
            cached = self.cached_calls.get(key)
            if cached is None or not cached.holds(list(map(args.__getitem__, cached.aliases))):
                cached = self._run_steps(list(args), key)
            for position, alias in cached.aliases.items():  # A kernel's launcher asks for writable pointers.
                args[position] = alias
            args.extend(cached.results)
        if not self.handles:
            return self.main(args)
        with offload_ops.sessions([args[position] for position in self.handles]):
            return self.main(args)

    def _run_steps(self, args: list[Any], key: tuple[int, ...]) -> CachedCall:
        given, before = len(args), (weight_cache.drops(), marks_made())
        entries: dict[int, Entry] = {}
        for step, owner in self.steps:
            weight, others = args[step.position], [args[position] for position in step.others]
            if step.weight_is_offloaded:
                args.extend(_serve_offloaded(weight, step, others)[0])
                continue
            for position in step.watched:
                watched = entries[position] = weight_cache.current(args[position])
                others.append(version := made_from(watched, owner, _Version, _Version, _Version))
                version.values = watched.alias
            entry = entries[step.position] = weight_cache.current(weight)
            last = entry.kept_for(owner, None)  # Working out a step's key takes longer than this.
            is_last = last is not None and all(map(operator.is_, others, last.value[1]))
            args.extend(last.value[0] if last and is_last else result_of(step.compute, weight, others, owner, entry))
        own = {position: entry for position, entry in entries.items() if position < given}
        aliases, stamps = {at: entry.alias for at, entry in own.items()}, [entry.stamp for entry in own.values()]
        call = CachedCall(args[given:], aliases, stamps, marks=before[1])
        is_watched = all(entry.stamp for entry in entries.values())
        if is_watched and not any(step.weight_is_offloaded for step, _ in self.steps):
            self.cached_calls[key] = call
        # A weight that was marked during this call may share its storage with one that was checked before it.
        if before != (weight_cache.drops(), marks_made()):
            self.cached_calls.pop(key, None)
        return call


def result_of(compute: Any, weight: Tensor, others: list[Any], owner: Owner, entry: Entry) -> tuple[Tensor, ...]:
    """What a step gives for a weight. Graphs with an equal step share it."""

    def make(values: Tensor) -> _Made:
        inputs = (each.values if isinstance(each, _Version) else each for each in others)
        return compute(values, weight, *inputs), others

    key: Hashable = (compute, compute.layer(weight) if hasattr(compute, "layer") else None, *map(id, others))
    return made_from(entry, owner, None, key, make)[0]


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
