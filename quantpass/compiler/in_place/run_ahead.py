"""Runs the later blocks of a decode step speculatively, before the model's loop calls them.

Python between two blocks runs several times slower than elsewhere, since each block's weights evict the processor's
caches. So one block checks all those after it, and runs their programs in a row. It guesses that each will get the
previous block's output, and otherwise the same arguments. A block that is called as guessed returns its pending result.
Any other call drops the pending results. Nothing needs undoing: those blocks wrote only past their cache layers' ends.

Like torch.compile, this checks the blocks only at the start of a step. It therefore runs only where nothing can change
them during the step: the loop is transformers' own, and no hook runs between the blocks.
"""

import contextlib
import contextvars
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.compiler.in_place.cache_binding import CacheBinding
from quantpass.compiler.in_place.graphs import MISSED, in_no_grad_mode
from quantpass.compiler.in_place.growing import GrowingBuffers
from quantpass.compiler.in_place.shortcuts import Call, GuardedCall, as_inference_tensors
from quantpass.core import call_stack

_MOST_ROWS = 64  # With more rows the kernels take far longer than Python, and a wrong guess is costly.
_ALL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
PENDING: contextvars.ContextVar["PendingResults | None"] = contextvars.ContextVar("pending results", default=None)


class PendingResults:
    """The results of consecutive blocks that have already run, each with the buffers that it wrote to."""

    def __init__(
        self, parts: list[Any], buffers: list[GrowingBuffers], results: list[Any], args: Any, kwargs: Any
    ) -> None:
        self.parts, self.buffers, self.results = parts, buffers, results
        self.taken = self.version = 0
        self.names, self.others = list(kwargs), (*args[1:], *kwargs.values())

    def take(self, part: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The next result, if the call is as guessed. Otherwise MISSED, and later steps run ahead only this far."""
        x, others = _hidden_states(self.results[self.taken]), (*args[1:], *kwargs.values())
        is_next = part is self.parts[self.taken + 1] and bool(args) and args[0] is x and x._version == self.version
        if not (is_next and list(kwargs) == self.names and _are_same(others, self.others)):
            first = self.parts[0]
            first.ahead = first.ahead[: self.taken + 1]
            PENDING.set(None)
            return MISSED
        self.taken += 1
        return self.hand_over()

    def hand_over(self) -> Any:
        self.buffers[self.taken].finish()
        if self.taken + 1 == len(self.parts):
            PENDING.set(None)
            return as_inference_tensors(self.results[-1])
        self.version = _hidden_states(self.results[self.taken])._version
        return self.results[self.taken]


def run_blocks(
    first: Any, guarded: GuardedCall, call: Call, bound: CacheBinding, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs `first` and the blocks after it, and returns the first result. If none can run ahead, returns MISSED."""
    kv, x = bound.kv, bound.x
    if type(kv) is not GrowingBuffers or not args or x.numel() > _MOST_ROWS * x.shape[2] or any(_ALL_HOOKS):
        return MISSED
    if not call_stack.is_called_from("transformers.models."):
        return MISSED
    shared = call.tensors[1 : -call.cached]
    parts, buffers, plans, code = list[Any](), list[GrowingBuffers](), list[Any](), None
    for part in first.same_kind[first.ahead.start : first.ahead.stop]:
        if guarded.program not in part.shortcuts.mappings:
            break
        state, (mapping, snapshot) = vars(part.module), part.shortcuts.mappings[guarded.program]
        is_wrapped = (
            state.get("forward") is not part or state["_forward_hooks"] or (parts and state["_forward_pre_hooks"])
        )
        if is_wrapped or mapping is None or not mapping.can_run_ahead or (own := snapshot.tensors(code)) is None:
            break
        found = part.binder.bind_like(bound, first.binder)
        if found is None or not guarded.are_alike(x, *shared, *found[1]):
            break
        parts.append(part)
        buffers.append(found[0])
        plans.append((mapping, found[1] + own + guarded.sizes))
        code = snapshot.code
    if len(parts) < 2:
        return MISSED
    results = list[Any]()
    # Inference tensors have no version counter, which `take` needs to see whether the loop wrote to a result.
    with in_no_grad_mode() if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        for mapping, sources in plans:
            results.append(mapping.run(guarded.program, [x, *shared, *sources], call.tensors))
            given, x = x, _hidden_states(results[-1])
            if len(results) == 1 and (type(x) is not Tensor or _layout(x) != _layout(given)):
                first.ahead, parts[1:] = first.ahead[:1], []
                break
    PENDING.set(pending := PendingResults(parts, buffers, results, args, kwargs))
    return pending.hand_over()


def _hidden_states(result: Any) -> Any:
    return result[0] if type(result) is tuple else result


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.is_contiguous() or tensor.stride()


def _are_same(given: Sequence[Any], expected: Sequence[Any]) -> bool:
    return len(given) == len(expected) and all(map(operator.is_, given, expected))
