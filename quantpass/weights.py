"""The weight program: quantizes each float parameter once, and again only when it changes."""

import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quantpass.changes import Repeat, checksum_of, probe_of, stamp_of
from quantpass.errors import ModelError
from quantpass.staging import ops as staging


class Step(NamedTuple):
    """Its results are appended to the graph's inputs."""

    compute: Any  # a value from steps.py
    position: int  # of the weight among the inputs
    others: tuple[int, ...]  # of further inputs, which never change in place
    staged: bool  # The weight is offloaded, so the input is its handle.
    offloads: bool  # So is the first result.


# A step's results, with the further inputs that they were made from.
_Made = tuple[tuple[Tensor, ...], list[Tensor]]


@dataclasses.dataclass
class _Entry:
    stamp: tuple[Any, int]
    probe: memoryview
    sample: bytes  # what the probe showed
    checksum: Tensor
    # Its callback drops the entry. A weak reference to the tensor would stop torch.utils.swap_tensors.
    storage: "weakref.ref[Any]"
    results: dict[Any, _Made] = dataclasses.field(default_factory=dict)
    # The steps, by their tokens, that have compared the checksum with the weight, and what each got.
    served: dict[object, _Made] = dataclasses.field(default_factory=dict)

    def is_current(self, weight: Tensor) -> bool:
        return self.stamp == stamp_of(weight) and self.probe.tobytes() == self.sample


_entries: dict[int, _Entry] = {}
_programs: "weakref.WeakSet[WeightProgram]" = weakref.WeakSet()
_drops = [0]  # how often an entry has been dropped
_lock = threading.Lock()


class WeightProgram:
    """Appends the results of each step to the arguments, and runs the main program."""

    _boxed_call = True  # AOTAutograd's mark for a callable that takes one list

    def __init__(self, steps: Sequence[Step], main: Callable[[list[Any]], Any], handles: Sequence[int] = ()) -> None:
        """`handles` are the positions of the main program's offloaded weights."""
        self.steps = [(step, object()) for step in steps]
        self.main, self.handles = main, handles
        self.positions = [position for step in steps for position in (step.position, *step.others)]
        self.repeats: dict[tuple[int, ...], Repeat] = {}  # by the ids of the inputs, since blocks can share a graph
        _programs.add(self)
        # glibc gives freed memory back above a threshold that follows the largest block freed so far, up to
        # 32 MB. Freeing one such block, untouched, spares each call the page faults of its activations.
        np.empty(31 << 20, np.uint8)

    def __call__(self, args: list[Any]) -> Any:
        if self.steps:
            count = len(args)  # Later positions are the results of earlier steps.
            key = tuple([id(args[position]) for position in self.positions if position < count])
            repeat = self.repeats.get(key)
            if repeat is not None and repeat.holds(args):
                args.extend(repeat.results)
            else:
                self._run_steps(args, key)
        if not self.handles:
            return self.main(args)
        with staging.sessions([args[position] for position in self.handles]):
            return self.main(args)

    def _run_steps(self, args: list[Any], key: tuple[int, ...]) -> None:
        given, drops = len(args), _drops[0]
        for step, token in self.steps:
            weight, others = args[step.position], [args[position] for position in step.others]
            entry = _entries.get(id(weight))
            made = entry.served.get(token) if entry is not None and entry.is_current(weight) else None
            if made is None or (others and not all(map(operator.is_, others, made[1]))):
                made = _serve_offloaded(weight, step, others) if step.staged else _serve(weight, step, others, token)
            args.extend(made[0])
        if drops == _drops[0] and not any(step.staged for step, _ in self.steps):
            self.repeats[key] = Repeat(args, given, [step.position for step, _ in self.steps if step.position < given])


def invalidate(model: nn.Module) -> None:
    """Makes the next compiled call quantize the model's weights again.

    torch records ordinary in-place updates and `load_state_dict`, which need no help. Call this
    after an edit that it does not record, such as `p.data[0, 1] += delta`.
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"invalidate() got a {type(model).__name__}. Pass the nn.Module that owns the weights.")
    with _lock:
        for parameter in model.parameters():
            _forget(id(parameter))


def _forget(key: int, storage: Any = None, state: Any = (_entries, _programs, _drops)) -> None:
    """`state` is bound here, since this may run while the interpreter shuts down."""
    entries, programs, drops = state
    if entries.pop(key, None) is not None:
        drops[0] += 1
        for program in list(programs):
            program.repeats.clear()


def _serve(weight: Tensor, step: Step, others: list[Tensor], token: object) -> _Made:
    """The slow path: this step has not seen the weight as it is now.

    Each graph checks the contents once. peft's merge and unmerge edit `.data`, which leaves the
    stamp alone, but they also switch graphs, and the graph switched to then finds the change.
    """
    key = id(weight)
    with _lock, torch.no_grad():
        checksum = checksum_of(weight)
        entry = _entries.get(key)
        if entry is None or not entry.is_current(weight) or not torch.equal(entry.checksum, checksum):
            _forget(key)
            storage = weakref.ref(weight.untyped_storage(), functools.partial(_forget, key))
            probe = probe_of(weight)
            entry = _entries[key] = _Entry(stamp_of(weight), probe, probe.tobytes(), checksum, storage)
        work = (step.compute, *map(id, others))
        if work not in entry.results:
            with torch.inference_mode(False), torch.no_grad():
                entry.results[work] = step.compute(weight, weight, *others), others
        entry.served[token] = entry.results[work]
        return entry.served[token]


def _serve_offloaded(handle: Tensor, step: Step, others: list[Tensor]) -> _Made:
    """An offloaded weight never changes. Its codes go where it is, and only they are copied from then on."""
    record, key = staging.record_of(handle), (step.compute, *map(id, others))
    if key not in record.derived:
        with torch.inference_mode(False), torch.no_grad(), staging.staged([handle], None) as (weight,):
            results = list(step.compute(weight, handle, *others))
            if step.offloads:
                results[0] = staging.new_handle(record.stager.keep(results[0]))
            record.derived[key] = tuple(results), others
    return record.derived[key]
