"""The offload plan that `explain` shows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantpass.core import numerics
from quantpass.core.report import Layer, OffloadPlan
from quantpass.offloading.ledger import Use, aligned, total
from quantpass.offloading.planner import plan
from quantpass.offloading.tensor import offload_record
from quantpass.plan import layer_of
from quantpass.tensor import QuantizedTensor


class _Transfer(NamedTuple):
    name: Any
    size: int


def offload_plan(model: nn.Module, layers: Sequence[Layer]) -> OffloadPlan | None:
    """The plan for a step that runs these layers. Other offloaded weights, such as embeddings, count as read first."""
    weights = {
        layer_of(name): (weight, record)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if (record := offload_record(weight)) is not None
    }
    if not weights:
        return None
    stager = next(iter(weights.values()))[1].stager
    stacks = {name: weights.pop(name)[1] for name in list(weights) if weights[name][1].experts}

    def use(weight: Tensor, record: Any, layer: Layer | None) -> Use:
        if layer is not None and layer.scheme is not None and not isinstance(weight, QuantizedTensor):
            codes = aligned(layer.shape[0] * numerics.padded(math.prod(layer.shape[1:])))
            return Use((_Transfer((record, layer.shape), codes),), layer.multiply_adds)
        return Use((_Transfer(record, record.size),), layer.multiply_adds if layer else 0)

    multiplied = {layer.name for layer in layers}
    uses = [use(*weights[name], None) for name in weights if name not in multiplied]
    uses += [use(*weights[layer.name], layer) for layer in layers if layer.name in weights]
    layout, moved, compute, stall = plan(uses, stager.capacity, rates := stager.rates)
    resident = stager.kept + total(layout.resident)
    if stacks:  # Each row is taken to pick another expert, and every expert to be as likely to be there.
        missing = max(1 - stager.experts.capacity / total(stacks.values()), 0)
        picked = [min(layer.multiply_adds, stacks[layer.name].nbytes) for layer in layers if layer.name in stacks]
        resident, read = resident + stager.experts.capacity, round(missing * sum(picked))
        moved, stall = moved + read, stall + read / rates.copied_bytes
    return OffloadPlan(stager.budget, resident, moved, compute, stall, rates.multiply_adds, rates.copied_bytes)
