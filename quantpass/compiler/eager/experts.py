"""Sends a product with a stored stack of experts to the kernels, one expert at a time, or as `expert_mm` in a graph."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from quantpass.compiler.eager import kernels
from quantpass.core.layouts import STACKS, WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.offloading.ops import OFFLOADED_EXPERTS
from quantpass.offloading.tensor import graph_input, offload_record
from quantpass.plan import beyond_kernels
from quantpass.recipe import Scheme
from quantpass.runtime import ops
from quantpass.tensor import QuantizedTensor, is_stored_stack
from quantpass.tensor.contents import Contents


def grouped(is_traced: bool, x: Tensor, stack: Any, offs: Any = None, *others: Any, **named: Any) -> Any:
    """`grouped_mm` of rows by a stack [E, K, N], or NotImplemented."""
    is_simple = x.dim() == 2 and offs is not None and all(each is None for each in (*others, *named.values()))
    if (
        not is_simple
        or not _fits(is_traced, x, stack, WeightLayout.TRANSPOSED_EXPERTS)
        or offs.shape != stack.shape[:1]
    ):
        return NotImplemented
    return _multiplied(is_traced, x, (offs <= torch.arange(x.shape[0], device=x.device)[:, None]).sum(1), stack)


def batched(is_traced: bool, left: Any, right: Any) -> Any:
    """`bmm` with a stack on either side, or NotImplemented."""
    is_first = not isinstance(right, QuantizedTensor)
    x, stack = (right.mT, left) if is_first else (left, right)
    if x.dim() != 3 or not _fits(is_traced, x, stack, STACKS[not is_first]) or x.shape[0] != stack.shape[0]:
        return NotImplemented
    experts = torch.arange(x.shape[0], device=x.device)[:, None].expand(x.shape[:2]).flatten()
    y = _multiplied(is_traced, x.flatten(0, 1), experts, stack).unflatten(0, x.shape[:2])
    return y.mT.contiguous() if is_first else y


def picked(stack: Any, indices: Sequence[Any]) -> Any:
    """`stack[ids]` as a stack of its own, so that a `bmm` can take its codes. Otherwise NotImplemented."""
    ids, *others = indices
    if not is_stored_stack(stack) or others or ids.dim() != 1 or ids.itemsize < 4:
        return NotImplemented
    if type(ids.shape[0]) is not int or not len(ids):
        return NotImplemented
    count, parts = stack.shape[0], stack.parts
    scales = parts.scales.view(count, -1)[ids].flatten()  # This checks the ids.
    if offload_record(stack) is not None:
        wanted = (ids % count).tolist()
        with contextlib.closing(_codes_of(graph_input(stack), count, distinct := sorted(set(wanted)))) as staged:
            found = {expert: codes.clone() for expert, codes in zip(distinct, staged, strict=True)}
        codes = torch.cat([found[expert] for expert in wanted])
    else:
        codes = parts.codes.unflatten(0, (count, -1))[ids].flatten(0, 1)
    shape = (len(ids), *stack.shape[1:])
    return QuantizedTensor(
        Contents.of(parts._replace(codes=codes, scales=scales), shape, stack.scheme, stack.whole_layout()), stack.dtype
    )


def _fits(is_traced: bool, x: Tensor, stack: Any, layout: WeightLayout) -> bool:
    if type(stack) is not QuantizedTensor or stack.whole_layout() is not layout:
        return False
    n, k = layout.ordered(stack.shape[1:])
    is_plain = not is_traceable_wrapper_subclass(x) if is_traced else type(x) in (Tensor, nn.Parameter)
    is_alike = (x.shape[-1], x.dtype, x.device) == (k, stack.dtype, stack.device)
    return is_plain and is_alike and x.device.type in ("cpu", "cuda") and not beyond_kernels(n, k, x.dtype)


def _multiplied(is_traced: bool, x: Tensor, experts: Tensor, stack: Any) -> Tensor:
    scheme, count = kernels.runnable(stack.scheme.for_experts(), x), stack.shape[0]
    codes, (_, scales, pre_scale, _, static, _) = graph_input(stack), stack.parts
    if not is_traced or codes is not stack.codes:
        run = OFFLOADED_EXPERTS if is_traced else _in_turn
        return run(x, experts, codes, scales, pre_scale, static, count, scheme.encode())
    given = kernels.traced_settings(scheme, x)
    settings = count, scheme.dtype, given["rows"].name, scheme.rotate, x.dtype
    return ops.expert_mm(x, experts, codes, scales, *settings, pre_scale, static, kernel=given["kernel"])


def _in_turn(
    x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, pre_scale: Any, static: Any, count: int, scheme: str
) -> Tensor:
    """`expert_mm`, with a launch for each chosen expert. `codes` may be a handle."""
    n, settings, (ids, order) = len(scales) // count, Scheme.decode(scheme), experts.sort(stable=True)
    runs = {expert: len(list(same)) for expert, same in itertools.groupby(ids.tolist())}
    results, known = [], [expert for expert in runs if 0 <= expert < count]
    with contextlib.closing(_codes_of(codes, count, known)) as staged:
        for expert, rows in zip(runs, x[order].split(list(runs.values())), strict=False):
            if 0 <= expert < count:
                parts = QuantizedWeight(next(staged), scales[expert * n : (expert + 1) * n], pre_scale, None, static)
                results.append(kernels.multiply(rows, parts, None, None, settings))
            else:
                results.append(x.new_zeros(len(rows), n))
    y = x.new_empty(len(x), n)
    return y.index_copy_(0, order, torch.cat(results)) if results else y


def _codes_of(codes: Tensor, count: int, experts: Sequence[int]) -> Generator[Tensor, None, None]:
    if (record := offload_record(codes)) is not None:
        yield from record.stager.experts.each(record, experts)
    else:
        yield from map(codes.unflatten(0, (count, -1)).__getitem__, experts)


torch.library.impl(OFFLOADED_EXPERTS.name(), "default", _in_turn)
