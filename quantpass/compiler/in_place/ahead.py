"""Runs the later blocks of a decode step at once, before the model's loop asks for them.

Python between two blocks runs several times slower than elsewhere, since each block's weights empty the processor's
caches. So one block checks all those after it, and runs their programs in a row. It guesses that each will be given the
output before it, and otherwise the same arguments. A block that is called so hands its result over. After any other
call the results are dropped, which costs nothing: until then they have written only past the ends of their layers.

Like torch.compile, this checks the blocks at the start of a step. So it is done only where nothing can change them
during one: the loop is transformers' own, and no hook runs between the blocks.
"""

import contextlib
import contextvars
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.compiler.in_place.graphs import MISSED, in_one_mode
from quantpass.compiler.in_place.growing import Growing
from quantpass.compiler.in_place.loans import Loan
from quantpass.compiler.in_place.shortcuts import Call, Lead, for_this_mode
from quantpass.core import call_stack

_MOST_ROWS = 64  # Beyond this the kernels take far longer than Python, and a wrong guess is dear.
_ALL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
WAITING: contextvars.ContextVar["Results | None"] = contextvars.ContextVar("results that wait", default=None)


class Results:
    """Those of a first block and of the blocks after it, each with the room that it wrote to."""

    def __init__(self, parts: list[Any], rooms: list[Growing], results: list[Any], args: Any, kwargs: Any) -> None:
        self.parts, self.rooms, self.results = parts, rooms, results
        self.taken = self.version = 0
        self.names, self.others = list(kwargs), (*args[1:], *kwargs.values())

    def take(self, part: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, others = _hidden(self.results[self.taken]), (*args[1:], *kwargs.values())
        is_next = part is self.parts[self.taken + 1] and bool(args) and args[0] is x and x._version == self.version
        if not (is_next and list(kwargs) == self.names and _are_same(others, self.others)):
            first = self.parts[0]
            first.run = first.run[: self.taken + 1]
            WAITING.set(None)
            return MISSED
        self.taken += 1
        return self.hand_over()

    def hand_over(self) -> Any:
        self.rooms[self.taken].finish()
        if self.taken + 1 == len(self.parts):
            WAITING.set(None)
            return for_this_mode(self.results[-1])
        self.version = _hidden(self.results[self.taken])._version
        return self.results[self.taken]


def run(first: Any, lead: Lead, call: Call, loan: Loan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first block's result, or MISSED if no later block can run ahead. Nothing has then run."""
    room, x = loan.room, loan.x
    if type(room) is not Growing or not args or x.numel() > _MOST_ROWS * x.shape[2] or any(_ALL_HOOKS):
        return MISSED
    if not call_stack.is_called_from("transformers.models."):
        return MISSED
    shared = call.tensors[1 : -call.cached]
    parts, rooms, plans, code = list[Any](), list[Growing](), list[Any](), None
    for part in first.alike[first.run.start : first.run.stop]:
        if lead.program not in part.shortcuts.ways:
            break
        state, (way, snapshot) = vars(part.module), part.shortcuts.ways[lead.program]
        is_wrapped = (
            state.get("forward") is not part or state["_forward_hooks"] or (parts and state["_forward_pre_hooks"])
        )
        if is_wrapped or way is None or not way.can_run_ahead or (own := snapshot.tensors(code)) is None:
            break
        if (found := part.borrower.beside(loan, first.borrower)) is None or not lead.are_alike(x, *shared, *found[1]):
            break
        parts.append(part)
        rooms.append(found[0])
        plans.append((way, found[1] + own + lead.sizes))
        code = snapshot.code
    if len(parts) < 2:
        return MISSED
    results = list[Any]()
    # Outside inference mode, a tensor shows whether the loop has written to it.
    with in_one_mode() if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        for way, sources in plans:
            results.append(way.run(lead.program, [x, *shared, *sources], call.tensors))
            given, x = x, _hidden(results[-1])
            if len(results) == 1 and (type(x) is not Tensor or _form(x) != _form(given)):
                first.run, parts[1:] = first.run[:1], []
                break
    WAITING.set(waiting := Results(parts, rooms, results, args, kwargs))
    return waiting.hand_over()


def _hidden(result: Any) -> Any:
    return result[0] if type(result) is tuple else result


def _form(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.is_contiguous() or tensor.stride()


def _are_same(given: Sequence[Any], expected: Sequence[Any]) -> bool:
    return len(given) == len(expected) and all(map(operator.is_, given, expected))
