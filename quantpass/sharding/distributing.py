"""What a stored weight does under `distribute_tensor`, and so under `parallelize_module`.

torch would pad the parts to one size and scatter their float bytes, and there are none. So the source's codes are
broadcast, each rank cuts its own part, and the steps of the scatter hand that part on unchanged.
"""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantpass.core import call_stack
from quantpass.errors import ShardingError
from quantpass.sharding import fsdp
from quantpass.sharding.ranks import together
from quantpass.tensor import RULES, QuantizedTensor, cutting, rules  # noqa: F401 (its rules come first)

aten = torch.ops.aten


def _split(op: Any, weight: QuantizedTensor, step: int, axis: int = 0) -> Any:
    if (mesh := call_stack.mesh_being_distributed_over()) is None or (contents := weight.compact()) is None:
        return NotImplemented
    if call_stack.is_setting_a_state():  # FSDP's shards could not take the parts, and it would stop halfway.
        raise ShardingError("A sharded model cannot take whole quantized weights this way. Use quantpass.load.")
    runs, scatter = torch.arange(weight.shape[axis]).split(step), call_stack.scattering()
    pieces = [[run if other == axis % weight.dim() else None for other in range(weight.dim())] for run in runs]
    with together(mesh) as claims:
        claims[fsdp.OTHER_RECIPES] = weight.shape, contents.scheme, [part is None for part in contents.parts]
        claims[fsdp.OTHER_WEIGHTS] = scatter is None and contents.fingerprint()
        if scatter and (type(scatter[0]).__name__ != "Shard" or len(pieces) != scatter[1].size()):
            raise ShardingError(
                f"A {list(weight.shape)} quantized weight cannot be scattered as {scatter[0]} over "
                f"{scatter[1].size()} ranks. Give src_data_rank=None, or use fewer ranks."
            )
        for places in pieces:
            cutting.check(f"a {list(weight.shape)} weight", contents, places)
    if scatter:
        _, group, source = scatter
        if not weight.is_meta:
            dist.broadcast(QuantizedTensor(contents, weight.dtype), dist.get_global_rank(group, source), group)
        pieces = [pieces[group.rank()]] * len(pieces)
    cuts = [dataclasses.replace(cutting.cut(contents, places), deferred=contents.deferred) for places in pieces]
    return [QuantizedTensor(each, weight.dtype) for each in cuts]


def _broadcast(op: Any, weights: list[QuantizedTensor], *settings: Any, **named: Any) -> Any:
    (weight,) = weights

    def received(part: Tensor) -> Tensor:
        (result,), work = op([part.clone(memory_format=torch.contiguous_format)], *settings, **named)
        dist.Work.unbox(work).wait()  # type: ignore[attr-defined]
        return result

    weight._contents.replace(weight.parts.each(received))
    return weights, op([weight.scales.new_zeros(1)], *settings, **named)[1]


def _scatter(op: Any, outputs: list[Tensor], inputs: list[list[Tensor]], *settings: Any, **named: Any) -> Any:
    if call_stack.scattering() is None:
        return NotImplemented
    token = torch.zeros(1, device=outputs[0].device)  # The caller waits for a real collective.
    return outputs, op([token], [[token.clone() for _ in each] for each in inputs], *settings, **named)[1]


def _hand_on(op: Any, otherwise: Any) -> None:
    def rule(op: Any, part: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
        if call_stack.scattering():
            return part._view(part.shape, part.stride(), part.storage_offset())
        return NotImplemented if otherwise is None else otherwise(op, part, *args, **kwargs)

    RULES[op] = rule


RULES[aten.split.Tensor] = _split
if dist.is_available():
    RULES[torch.ops.c10d.broadcast_.default], RULES[torch.ops.c10d.scatter_.default] = _broadcast, _scatter
    for step in (aten.constant_pad_nd.default, aten.empty_like.default, aten.slice.Tensor):
        _hand_on(step, RULES.get(step))
