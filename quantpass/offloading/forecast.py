"""The offload plan that `explain` shows."""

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


class _Weight(NamedTuple):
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

    def use(weight: Tensor, record: Any, layer: Layer | None) -> Use:
        if layer is not None and layer.scheme is not None and not isinstance(weight, QuantizedTensor):
            codes = aligned(layer.shape[0] * numerics.padded(layer.shape[1]))
            return Use((_Weight((record, layer.shape), codes),), layer.multiply_adds)
        return Use((_Weight(record, record.size),), layer.multiply_adds if layer else 0)

    multiplied = {layer.name for layer in layers}
    uses = [use(*weights[name], None) for name in weights if name not in multiplied]
    uses += [use(*weights[layer.name], layer) for layer in layers if layer.name in weights]
    forecast = plan(uses, stager.capacity, stager.rates)
    resident = stager.kept + total(forecast.layout.resident)
    return OffloadPlan(stager.budget, resident, *forecast[1:], stager.rates.multiply_adds, stager.rates.copied_bytes)
