"""Lets a block skip Dynamo when it follows another block of its kind. At one token, Dynamo costs more than the kernels.

In each pass through a model the first block leads: it goes through Dynamo's guards. A later block follows if it is
given that block's output, its other inputs and torch's settings are alike, and a `Snapshot` shows that all else which
the guards read is as it was when they last gave this block the same program. It then calls that program itself.

From one decode step to the next, often only the cache's length differs. Then the first block follows too, if the guards
on sizes say of the new length just what they said of the old one.
"""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantpass.compiler.in_place import caches, rooms
from quantpass.compiler.in_place.graphs import MISSED
from quantpass.compiler.in_place.snapshots import CONSTANTS, Snapshot
from quantpass.compiler.weight_program import Run
from quantpass.core import compat

_PATIENCE = 64  # A snapshot takes as long as ten guarded calls, so a block that keeps changing seldom gets a new one.


class Call(NamedTuple):
    """A block's inputs, with its layer of the cache."""

    tensors: list[Tensor]
    rest: list[Any]  # all else, and where the tensors go
    growing: rooms.Growing | None
    start: int  # its length before the call

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], holders: list[nn.Module]) -> "Call | None":
        """None if the inputs are of another kind than a shortcut takes."""
        tensors, rest, growing, layer = list[Tensor](), list[Any](kwargs), None, None
        for value in (*args, *kwargs.values()):
            rest.append(kind := type(value))
            if kind is Tensor:
                tensors.append(value)
            elif kind in CONSTANTS:
                rest.append(value)
            elif kind is tuple and set(map(type, value)) == {Tensor}:
                tensors += value
                rest.append(len(value))
            elif layer is None and tensors and (layer := caches.decoding_layer(value, holders, tensors[0])):
                # Only these change nothing but tensors and a length.
                if (growing := rooms.growing(layer)) is None and type(layer).__name__ != "StaticLayer":
                    return None
                rest.append(compat.dict_version(vars(value)))
                if growing:
                    tensors += growing.keys, growing.values
                for held in () if growing else vars(layer).values():
                    (tensors if type(held) is Tensor else rest).append(held)
            else:
                return None
        return Call(tensors, rest, growing, growing.length if growing else 0)


@dataclasses.dataclass
class Lead:
    """A call that Dynamo's guards have passed. It refers to no tensor."""

    program: Any
    sizes: list[Any]  # those of the program's arguments that are not tensors
    are_alike: Callable[..., bool]
    has_same_settings: Callable[[], bool]
    rest: list[Any]
    start: int
    added: int  # to the length of the cache's layer
    output: "weakref.ref[Tensor]"  # of the last block that has led or followed
    place: int  # of that block in the model. A model may be given its own output, and that starts a new pass.
    outcomes: dict[Any, bool] | None = None  # of the guards on sizes
    lengths: list[int] | None = None  # the places of `start` among `sizes`, once two steps have shown them

    @staticmethod
    def of(call: Call, run: Run, result: Any, place: int, outcomes: Any, last: "Lead | None") -> "Lead | None":
        if (output := _last_tensor(result)) is None or not output.is_cpu:
            return None
        tests, sizes = (compat.likeness_test(call.tensors), compat.settings_test()), _sizes(run)
        added = call.growing.length - call.start if call.growing else 0
        lead = Lead(run.program, sizes, *tests, call.rest, call.start, added, weakref.ref(output), place, outcomes)
        if last is not None and last.program is run.program:
            is_same = last.start == call.start and last.is_like(call)
            lead.lengths, lead.outcomes = last.lengths, outcomes or (last.outcomes if is_same else None)
            if outcomes and last.start != call.start:
                moved = {at: pair for at, pair in enumerate(zip(last.sizes, sizes, strict=True)) if pair[0] != pair[1]}
                lead.lengths = list(moved) if set(moved.values()) == {(last.start, call.start)} else None
        return lead

    def is_like(self, call: Call) -> bool:
        """In all but the length of the cache."""
        return call.rest == self.rest and self.are_alike(*call.tensors) and self.has_same_settings()

    def is_next(self, call: Call, place: int) -> bool:
        return place > self.place and call.start == self.start and id(self.output()) in map(id, call.tensors)

    def at_length(self, start: int, outcomes: dict[Any, bool] | None) -> "Lead | None":
        """For a like call in another pass."""
        if not self.lengths or not outcomes or outcomes != self.outcomes:
            return None
        sizes = [start if at in self.lengths else size for at, size in enumerate(self.sizes)]
        return dataclasses.replace(self, sizes=sizes, start=start)


class _Way(NamedTuple):
    arguments: Callable[[list[Any]], Sequence[Any]]  # picks from the call's tensors, the block's, and the sizes
    result: int | tuple[int | None, ...]  # places among the program's outputs


class Shortcuts:
    """Of one block."""

    def __init__(self) -> None:
        # By the lead's program. With no way, the block cannot follow it for as long as the snapshot holds.
        self.ways: dict[Any, tuple[_Way | None, Snapshot]] = {}
        self.misses = 0  # how often it has been found changed since it last followed

    def __deepcopy__(self, memo: Any) -> "Shortcuts":
        return Shortcuts()

    def follow(self, lead: Lead, call: Call) -> Any:
        way, snapshot = self.ways.get(lead.program) or (None, None)
        if way is None or snapshot is None or (own := snapshot.tensors()) is None:
            return MISSED
        self.misses = 0
        outputs = lead.program(list(way.arguments(call.tensors + own + lead.sizes)))
        if call.growing:
            call.growing.length += lead.added
        if isinstance(way.result, int):
            lead.output = weakref.ref(outputs[way.result])
            return outputs[way.result]
        result = tuple([None if place is None else outputs[place] for place in way.result])
        lead.output = weakref.ref(_last_tensor(result))  # type: ignore[arg-type]
        return result

    def learn(self, take_snapshot: Callable[[], Snapshot], lead: Lead, call: Call, run: Run, result: Any) -> None:
        """From a call that could have followed `lead`, and went through the guards."""
        if lead.program in self.ways:
            if self.ways[lead.program][1].tensors() is not None:
                return
            self.misses += 1
            if self.misses > 2 and self.misses % _PATIENCE:
                return
        own = (snapshot := take_snapshot()).tensors()
        is_same = snapshot.is_complete and run.program is lead.program and _sizes(run) == lead.sizes
        way = _way(call.tensors + own, run, result) if is_same and own is not None else None
        self.ways[lead.program] = way, snapshot


def for_this_mode(result: Any) -> Any:
    """Graphs run outside inference mode. Within it, this gives their outputs the kind that a follower's have."""
    if not torch.is_inference_mode_enabled():
        return result
    if type(result) is tuple:
        return tuple(map(for_this_mode, result))
    is_dense = type(result) is Tensor and result.is_cpu and result.layout is torch.strided and not result.is_nested
    return compat.restrided(result, tuple(result.shape), result.stride()) if is_dense else result


def _way(sources: list[Tensor], run: Run, result: Any) -> _Way | None:
    """None if the program has a tensor from elsewhere, or if torch's wrappers did more than pick from its outputs."""
    places = {_memory(tensor): place for place, tensor in enumerate(sources)}
    sizes = iter(range(len(sources), len(sources) + len(run.arguments)))
    picks = [places.get(_memory(each)) if isinstance(each, Tensor) else next(sizes) for each in run.arguments]
    outputs = {id(each): place for place, each in enumerate(run.outputs) if isinstance(each, Tensor)}
    results = result if type(result) is tuple else (result,)
    if (
        None in picks
        or len(places) < len(sources)
        or set(outputs) != {id(each) for each in results if each is not None}
    ):
        return None
    found = tuple(outputs.get(id(each)) for each in results)
    return _Way(operator.itemgetter(*picks), found if type(result) is tuple else outputs[id(result)])


def _memory(tensor: Tensor) -> Any:
    return compat.storage_address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _sizes(run: Run) -> list[Any]:
    return [each for each in run.arguments if not isinstance(each, Tensor)]


def _last_tensor(result: Any) -> Tensor | None:
    results = result if type(result) is tuple else (result,)
    return next((each for each in reversed(results) if type(each) is Tensor), None)
