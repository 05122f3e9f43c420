"""The ops that move offloaded weights.

A graph gets a handle for each: a tensor of one byte on the compute device, which carries its
`Record`. So blocks that share a graph each bring their own weights.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.offloading.stager import Record, Stager

_LIBRARY = torch.library.Library("quantpass", "FRAGMENT")


def new_handle(record: Record) -> Tensor:
    """It has the weight's number of axes, by which the patterns tell a matrix."""
    handle = torch.zeros([1] * len(record.shape), dtype=torch.uint8, device=record.stager.device)
    handle.record = record  # type: ignore[attr-defined]
    return handle


def blank_handle(matrix: Tensor) -> Tensor:
    """What stands for the handle of a fake matrix while tracing."""
    return matrix.new_empty((1, 1), dtype=torch.uint8)


def record_of(handle: Any) -> Record:
    return handle.record


def layout_of(tensor: Any) -> str:
    """The dtype, shape and strides of a tensor or a record. As text, they fit in an op's arguments."""
    stride = tensor.stride() if callable(tensor.stride) else tensor.stride
    return json.dumps([str(tensor.dtype).removeprefix("torch."), list(tensor.shape), list(stride)])


@contextlib.contextmanager
def sessions(handles: Sequence[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stager in sorted(_by_stager(handles), key=id):  # One order, so that threads cannot deadlock.
            stack.enter_context(stager.session())
        yield


@contextlib.contextmanager
def staged(handles: Sequence[Tensor], work: int | None) -> Iterator[list[Tensor]]:
    """The weights of one uncompiled op. Nothing may keep them past the block."""
    with sessions(handles):
        weights = WAIT(handles, [], work, [])
        yield weights
        _release(weights, handles)


def _by_stager(handles: Sequence[Tensor]) -> dict[Stager, list[Record]]:
    found: dict[Stager, list[Record]] = {}
    for record in map(record_of, handles):
        if not record.experts:
            found.setdefault(record.stager, []).append(record)
    return found


def _fetch(handle: Tensor, layout: str) -> Tensor:
    """How an offloaded weight shows in a graph: a copy of its own. The placement pass replaces it."""
    record = record_of(handle)
    return record.read().to(record.stager.device)


def _wait(handles: Sequence[Tensor], layouts: Sequence[str], work: int | None, after: Any) -> list[Tensor]:
    """The weights of one launch, in staging memory. `after` holds those of the launch before, for order."""
    found: dict[Record, Tensor] = {}
    for stager, records in _by_stager(handles).items():
        found.update(zip(records, stager.wait(records, work), strict=True))
    # The budget need not hold a whole stack of experts, so an op that reads one gets a copy of its own.
    return [_fetch(each, "") if record_of(each).experts else found[record_of(each)] for each in handles]


def _prefetch(current: Sequence[Tensor], handles: Sequence[Tensor]) -> None:
    """Starts the next launch's copies. It is declared to change `current`, so their readers come after it."""
    for stager, records in _by_stager(handles).items():
        stager.prefetch(records)


def _release(weights: Sequence[Tensor], handles: Sequence[Tensor]) -> None:
    """Gives up the memory of `weights`. It is declared to change them, so their readers come before it."""
    for stager in _by_stager(handles):
        stager.release()


def _blank(handle: Tensor, layout: str) -> Tensor:
    dtype, shape, stride = json.loads(layout)
    return handle.new_empty_strided(shape, stride, dtype=getattr(torch, dtype))


def _define(schema: str, function: Any, fake: Any) -> Any:
    """torch.library.custom_op would add tens of microseconds to each call."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantpass::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.quantpass, name).default


FETCH = _define("fetch(Tensor handle, str layout) -> Tensor", _fetch, _blank)
WAIT = _define(
    "wait(Tensor[] handles, str[] layouts, SymInt? work, Tensor[] after) -> Tensor[]",
    _wait,
    lambda handles, layouts, work, after: list(map(_blank, handles, layouts)),
)
PREFETCH = _define("prefetch(Tensor(a!)[] current, Tensor[] handles) -> ()", _prefetch, lambda *args: None)
RELEASE = _define("release(Tensor(a!)[] weights, Tensor[] handles) -> ()", _release, lambda *args: None)

# `expert_mm` on a stored stack, of which it reads only the chosen experts. compiler/eager/experts.py implements it.
_LIBRARY.define(
    "offloaded_experts(Tensor x, Tensor experts, Tensor handle, Tensor scales, Tensor? pre_scale, Tensor? scale, "
    "int count, str scheme) -> Tensor"
)
OFFLOADED_EXPERTS = torch.ops.quantpass.offloaded_experts.default


@torch.library.register_fake(OFFLOADED_EXPERTS, lib=_LIBRARY)
def _(
    x: Tensor, experts: Tensor, handle: Tensor, scales: Tensor, pre_scale: Any, scale: Any, count: int, scheme: str
) -> Tensor:
    return x.new_empty((x.shape[0], scales.shape[0] // count))
