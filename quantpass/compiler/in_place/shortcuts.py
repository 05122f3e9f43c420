"""Lets a block skip Dynamo when a like call has passed the guards. At one token they cost more than the kernels.

A call that goes through Dynamo's guards leads. Any block of that kind follows it, if its inputs and torch's settings
are alike, and a `Snapshot` shows that all else which the guards read is as it was when they last gave this block the
same program. It then calls that program itself.

From one decode step to the next, often only the cache's length differs. Then a block follows too, if the guards on
sizes say of the new length just what they said of the old one.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place.cache_binding import CacheBinding
from quantpass.compiler.in_place.graphs import MISSED, Graphs
from quantpass.compiler.in_place.snapshots import CONSTANTS, Snapshot
from quantpass.compiler.weight_program import Run
from quantpass.core import compat

_RETRY_INTERVAL = 64  # A snapshot costs ten guarded calls, so a block that keeps changing seldom gets a new one.
MOST_GUARDED_CALLS = 3  # Blocks of one kind may take turns at a sliding layer and a full one.


class Call(NamedTuple):
    """A block's inputs, with its layer of the cache."""

    tensors: list[Tensor]
    rest: list[Any]  # all else, and where the tensors go
    end: int  # of the layer's room
    cached: int  # how many of the tensors, at their end, are the cache's

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], bound: CacheBinding | None) -> "Call | None":
        """None if the inputs are of another kind than a shortcut takes."""
        if bound is None:
            values, rest = (*args, *kwargs.values()), list[Any](kwargs)
        elif (contents := bound.contents()) is not None:
            values, rest = (*bound.named.values(), *contents), [*bound.named, bound.positional, bound.name]
        else:
            return None
        tensors = []
        for value in values:
            rest.append(kind := type(value))
            if kind is Tensor:
                tensors.append(value)
            elif kind in CONSTANTS:
                rest.append(value)
            elif kind is tuple and set(map(type, value)) == {Tensor}:
                tensors += value
                rest.append(len(value))
            else:
                return None
        end = bound.kv.end if bound and bound.kv else 0
        cached = len(bound.tensors()) if bound and bound.kv else 0
        return Call(tensors, rest, end, cached) if tensors and tensors[0].is_cpu else None


@dataclasses.dataclass(eq=False)
class GuardedCall:
    """A call that Dynamo's guards have passed. It refers to no tensor."""

    program: Any
    sizes: list[Any]  # those of the program's arguments that are not tensors
    are_alike: Callable[..., bool]
    has_same_settings: Callable[[], bool]
    rest: list[Any]
    end: int
    outcomes: dict[Any, bool] | None = None  # of the guards on sizes
    lengths: list[int] | None = None  # the places of `end` among `sizes`, once two steps have shown them

    @staticmethod
    def of(call: Call, run: Run, outcomes: Any, last: "GuardedCall | None") -> "GuardedCall":
        """`last` is an earlier lead that is like the call."""
        tests, sizes = (compat.likeness_test(call.tensors), compat.settings_test()), _sizes(run)
        guarded = GuardedCall(run.program, sizes, *tests, call.rest, call.end, outcomes)
        if last is not None and last.program is run.program:
            guarded.lengths, guarded.outcomes = last.lengths, last.outcomes if last.end == call.end else outcomes
            if outcomes and last.end != call.end:
                moved = {at: pair for at, pair in enumerate(zip(last.sizes, sizes, strict=True)) if pair[0] != pair[1]}
                guarded.lengths = list(moved) if set(moved.values()) == {(last.end, call.end)} else None
        return guarded

    def is_like(self, call: Call) -> bool:
        """In all but the length of the cache."""
        return call.rest == self.rest and self.are_alike(*call.tensors) and self.has_same_settings()

    def at_length(self, end: int, outcomes: dict[Any, bool] | None) -> "GuardedCall | None":
        if not self.lengths or not outcomes or outcomes != self.outcomes:
            return None
        sizes = [end if at in self.lengths else size for at, size in enumerate(self.sizes)]
        return dataclasses.replace(self, sizes=sizes, end=end)


class ArgumentMap(NamedTuple):
    arguments: Callable[[list[Any]], Sequence[Any]]  # picks from the call's tensors, the block's, and the sizes
    result: int | tuple[int | None, ...]  # places among the program's outputs, or from the end of the call's tensors
    can_run_ahead: bool  # whether it writes to nothing but the cache, and hands none of that on
    spec: Any = None  # of a result that is a record, such as transformers' outputs. Its fields are then the tuple.

    def run(self, program: Any, sources: list[Any], given: list[Tensor]) -> Any:
        outputs = program(list(self.arguments(sources)))
        if isinstance(self.result, int):
            return outputs[self.result]
        outputs = (*outputs, *given)
        results = tuple([None if place is None else outputs[place] for place in self.result])
        return results if self.spec is None else self.spec.unflatten(results)


class Shortcuts:
    """Of one block."""

    def __init__(self) -> None:
        # By the lead's program. With no way, the block cannot follow it for as long as the snapshot holds.
        self.mappings: dict[Any, tuple[ArgumentMap | None, Snapshot]] = {}
        self.misses = 0  # how often it has been found changed since it last followed

    def __deepcopy__(self, memo: Any) -> "Shortcuts":
        return Shortcuts()

    def replay(self, guarded: GuardedCall, call: Call) -> Any:
        mapping, snapshot = self.mappings.get(guarded.program) or (None, None)
        if mapping is None or snapshot is None or (own := snapshot.tensors()) is None:
            return MISSED
        self.misses = 0
        return mapping.run(guarded.program, call.tensors + own + guarded.sizes, call.tensors)

    def record(self, graphs: Graphs, forward: Any, guarded: GuardedCall, call: Call, run: Run, result: Any) -> None:
        """From a call that could have followed `lead`, and went through the guards."""
        if guarded.program in self.mappings:
            if self.mappings[guarded.program][1].tensors() is not None:
                return
            self.misses += 1
            if self.misses > 2 and self.misses % _RETRY_INTERVAL:
                return
        sources = graphs.guarded_sources()
        known = (each for _, each in self.mappings.values() if each.sources is sources and each.tensors() is not None)
        own = (snapshot := next(known, None) or Snapshot(sources, forward)).tensors()
        is_same = snapshot.is_complete and run.program is guarded.program and _sizes(run) == guarded.sizes
        mapping = _argument_map(call, own, run, result) if is_same and own is not None else None
        self.mappings[guarded.program] = mapping, snapshot


def as_inference_tensors(result: Any) -> Any:
    """Graphs run outside inference mode. Within it, this gives their outputs the kind that a follower's have."""
    if not torch.is_inference_mode_enabled():
        return result
    if type(result) is tuple:
        return tuple(map(as_inference_tensors, result))
    if (spec := _fields(result)[1]) is not None and not spec.is_leaf():
        return pytree.tree_map(as_inference_tensors, result)
    is_dense = type(result) is Tensor and result.is_cpu and result.layout is torch.strided and not result.is_nested
    return compat.restrided(result, tuple(result.shape), result.stride()) if is_dense else result


def _argument_map(call: Call, own: list[Tensor], run: Run, result: Any) -> ArgumentMap | None:
    """None if the program has a tensor from elsewhere, or if torch's wrappers did more than pick from its outputs."""
    given, sources = call.tensors, call.tensors + own
    places = {_memory(tensor): place for place, tensor in enumerate(sources)}
    sizes = iter(range(len(sources), len(sources) + len(run.arguments)))
    picks = [places.get(_memory(each)) if isinstance(each, Tensor) else next(sizes) for each in run.arguments]
    outputs = {id(each): place for place, each in enumerate(run.outputs) if isinstance(each, Tensor)}
    result, spec = _fields(result)
    results = result if type(result) is tuple else (result,)
    # A block may hand an input on to the next one, as T5's does with its position bias.
    handed = {
        id(each): place - len(given)
        for each in (results if type(result) is tuple else ())
        if type(each) is Tensor
        and id(each) not in outputs
        and (place := places.get(_memory(each), len(given))) < len(given)
    }
    outputs |= handed
    if (
        None in picks
        or len(places) < len(sources)
        or set(outputs) != {id(each) for each in results if each is not None}
    ):
        return None
    found = tuple(outputs.get(id(each)) for each in results)
    cache = range(len(given) - call.cached, len(given))
    can_run_ahead = all(picks[place] in cache for place in run.written)
    can_run_ahead &= all(0 < place + len(given) < cache.start for place in handed.values())
    return ArgumentMap(
        operator.itemgetter(*picks),
        found if type(result) is tuple else outputs[id(result)],
        can_run_ahead and spec is None,
        spec,
    )


def _fields(result: Any) -> tuple[Any, Any]:
    """A dataclass that holds nothing but its fields becomes a tuple and its form. Anything else stays as it is."""
    if not dataclasses.is_dataclass(result):
        return result, None
    names = {*getattr(result, "__dict__", ()), *(result if isinstance(result, dict) else ())}
    if not names <= {field.name for field in dataclasses.fields(result)}:
        return result, None
    fields, spec = pytree.tree_flatten(result)
    return tuple(fields), spec


def _memory(tensor: Tensor) -> Any:
    strides = tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)
    return compat.storage_address(tensor), tensor.storage_offset(), tensor.shape, strides, tensor.dtype


def _sizes(run: Run) -> list[Any]:
    return [each for each in run.arguments if not isinstance(each, Tensor)]
