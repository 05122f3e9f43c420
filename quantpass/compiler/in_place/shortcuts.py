"""Lets a block skip Dynamo when a like call has passed the guards. At one token they cost more than the kernels.

A call that passes Dynamo's guards is kept as a `GuardedCall`. Any block of the same kind can replay it, by calling the
compiled program directly, on two conditions. The inputs and torch's settings must match the guarded call's. And a
`Snapshot` must show that nothing else that the guards read has changed since they last gave this block that program.

From one decode step to the next, often only the cache's length differs. The call is then replayed too, if the guards
on sizes give the same answers for the new length as for the old one.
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
from quantpass.core import compat, dynamo

_RETRY_INTERVAL = 64  # Snapshot a block that keeps changing once in this many misses. Each costs ten guarded calls.
MOST_GUARDED_CALLS = 3  # Blocks of one kind may alternate between sliding and full attention.


class Call(NamedTuple):
    """A block's inputs, with its layer of the cache."""

    tensors: list[Tensor]
    rest: list[Any]  # the arguments' names and types, and the values that are not tensors
    end: int  # the cache's `KVBuffers.end`, or 0
    cached: int  # how many of the last tensors belong to the cache

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], bound: CacheBinding | None) -> "Call | None":
        """None unless the inputs are constants, tensors and tuples of tensors, with the first tensor on the CPU."""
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
    """A call that passed Dynamo's guards: the program that ran, and tests for a matching call. It holds no tensor."""

    program: Any
    sizes: list[Any]  # those of the program's arguments that are not tensors
    are_alike: Callable[..., bool]
    has_same_settings: Callable[[], bool]
    rest: list[Any]
    end: int
    outcomes: dict[Any, bool] | None = None  # for each graph, whether its guards on sizes passed
    lengths: list[int] | None = None  # where `end` is in `sizes`, found by comparing two steps

    @staticmethod
    def of(call: Call, run: Run, outcomes: Any, last: "GuardedCall | None") -> "GuardedCall":
        """`last` is an earlier guarded call that matches `call`, except perhaps in the cache's length."""
        tests, sizes = (dynamo.likeness_test(call.tensors), dynamo.settings_test()), _sizes(run)
        guarded = GuardedCall(run.program, sizes, *tests, call.rest, call.end, outcomes)
        if last is not None and last.program is run.program:
            guarded.lengths, guarded.outcomes = last.lengths, last.outcomes if last.end == call.end else outcomes
            if outcomes and last.end != call.end:
                moved = {at: pair for at, pair in enumerate(zip(last.sizes, sizes, strict=True)) if pair[0] != pair[1]}
                guarded.lengths = list(moved) if set(moved.values()) == {(last.end, call.end)} else None
        return guarded

    def is_like(self, call: Call) -> bool:
        """Whether `call` and torch's settings match this call's, apart from the cache's length."""
        return call.rest == self.rest and self.are_alike(*call.tensors) and self.has_same_settings()

    def at_length(self, end: int, outcomes: dict[Any, bool] | None) -> "GuardedCall | None":
        """This call for another cache length. None unless the guards on sizes give the same answers there."""
        if not self.lengths or not outcomes or outcomes != self.outcomes:
            return None
        sizes = [end if at in self.lengths else size for at, size in enumerate(self.sizes)]
        return dataclasses.replace(self, sizes=sizes, end=end)


class ArgumentMap(NamedTuple):
    """How a block's call maps to its compiled program's arguments, and the program's outputs to the block's result."""

    arguments: Callable[[list[Any]], Sequence[Any]]  # picks from the call's tensors, the block's, and the sizes
    result: int | tuple[int | None, ...]  # indices into the outputs. Negative ones index the call's tensors.
    can_run_ahead: bool  # whether the program writes only to the cache, and the block returns no part of the cache
    spec: Any = None  # the pytree spec of a dataclass result, such as a `ModelOutput`. `result` then gives its leaves.

    def run(self, program: Any, sources: list[Any], given: list[Tensor]) -> Any:
        outputs = program(list(self.arguments(sources)))
        if isinstance(self.result, int):
            return outputs[self.result]
        outputs = (*outputs, *given)
        results = tuple([None if place is None else outputs[place] for place in self.result])
        return results if self.spec is None else self.spec.unflatten(results)


class Shortcuts:
    """What one block needs in order to replay guarded calls."""

    def __init__(self) -> None:
        # By program. A map of None means that the block cannot replay that program until its snapshot goes stale.
        self.mappings: dict[Any, tuple[ArgumentMap | None, Snapshot]] = {}
        self.misses = 0  # how often a snapshot was found stale since the last replay

    def __deepcopy__(self, memo: Any) -> "Shortcuts":
        return Shortcuts()

    def replay(self, guarded: GuardedCall, call: Call) -> Any:
        mapping, snapshot = self.mappings.get(guarded.program) or (None, None)
        if mapping is None or snapshot is None or (own := snapshot.tensors()) is None:
            return MISSED
        self.misses = 0
        return mapping.run(guarded.program, call.tensors + own + guarded.sizes, call.tensors)

    def record(self, graphs: Graphs, forward: Any, guarded: GuardedCall, call: Call, run: Run, result: Any) -> None:
        """Stores a snapshot and an argument map, from a call that matched `guarded` but went through Dynamo."""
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
    """In inference mode, aliases a graph's CPU outputs as inference tensors, which is what a replayed call returns."""
    if not torch.is_inference_mode_enabled():
        return result
    if type(result) is tuple:
        return tuple(map(as_inference_tensors, result))
    if (spec := _fields(result)[1]) is not None and not spec.is_leaf():
        return pytree.tree_map(as_inference_tensors, result)
    is_dense = type(result) is Tensor and result.is_cpu and result.layout is torch.strided and not result.is_nested
    return compat.restrided(result, tuple(result.shape), result.stride()) if is_dense else result


def _argument_map(call: Call, own: list[Tensor], run: Run, result: Any) -> ArgumentMap | None:
    """None if the program reads a tensor of unknown origin, or torch's wrappers did more than pick from its outputs."""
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
    """Flattens a dataclass that holds only its fields to (leaves, spec). Anything else gives (result, None)."""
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
