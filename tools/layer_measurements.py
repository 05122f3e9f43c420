"""Measures each quantized layer of a model alone: its time beside float, and its input's outliers."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantpass import QuantizedTensor, Recipe
from quantpass.calibration.observing import observe
from quantpass.core import numerics
from quantpass.core.batches import Batch
from quantpass.model.members import ties
from quantpass.model.planning import plan_model
from quantpass.plan import layer_of
from quantpass.tensor import from_float
from quantpass.tools import timing

_ROUNDS = 5


class Measured(NamedTuple):
    milliseconds: tuple[float, float]  # float, then quantized
    outliers: tuple[float, float]  # the mean over rows of peak / RMS: as the input arrives, then as it is rounded


@torch.no_grad()
def measure_layers(model: nn.Module, floats: nn.Module, batch: Batch, recipe: Recipe) -> dict[str, Measured]:
    """`floats` is the model itself, or its float form if its weights are stored."""
    observations, found = observe(floats, [batch]), dict[str, Measured]()
    choices = {} if model is not floats else plan_model(model, recipe)
    tied = {tie[0]: tie for tie in ties(floats).values()}
    times: dict[Any, tuple[float, float]] = {}
    for group in observations.groups:
        for name in group.weights:
            plain, weight = floats.get_parameter(name), model.get_parameter(name)
            if name in choices:
                weight = from_float(plain, choices[name])  # type: ignore[assignment]
            if isinstance(weight, QuantizedTensor):
                rows = observations.multiply_adds[name] // plain.numel()
                pair = list(map(observations.layouts[name].matrix, (plain, weight)))
                if (kind := (rows, pair[0].shape, pair[0].stride(), plain.dtype, weight.scheme)) not in times:
                    times[kind] = _times(max(rows, 1), pair)
                result = Measured(times[kind], _outliers(*group.summary.rows(), weight))
                found |= dict.fromkeys(map(layer_of, tied[name]), result)
    return found


def _times(rows: int, weights: Sequence[Tensor]) -> tuple[float, float]:
    x = torch.randn(rows, weights[0].shape[1], dtype=weights[0].dtype, device=weights[0].device)
    timers = [timing.kernel_timer(functools.partial(F.linear, x, weight), x.device) for weight in weights]
    times = timing.in_turn(dict(enumerate(timers)), _ROUNDS)
    return statistics.median(times[0]), statistics.median(times[1])


def _outliers(rows: Tensor, counts: Tensor, weight: QuantizedTensor) -> tuple[float, float]:
    def ratio(x: Tensor) -> float:
        return float((x.abs().amax(1) / x.square().mean(1).sqrt().clamp_min(1e-30)) @ counts / counts.sum())

    scaled = rows if weight.pre_scale is None else rows * weight.pre_scale.cpu()
    return ratio(rows), ratio(numerics.transform(scaled, weight.scheme.rotate))
