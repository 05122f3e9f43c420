"""`quantpass explain --html`: one page, with no script and no outside file, that charts each layer."""

import functools
import statistics
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantpass import QuantizedTensor, Recipe, Report, names, numerics
from quantpass.batches import Batch
from quantpass.calibration.observing import observe
from quantpass.choices import choose, ties
from quantpass.errors import OptionError
from quantpass.report import Layer, decibels
from quantpass.tools import timing

_ROUNDS = 5


class Measured(NamedTuple):
    milliseconds: tuple[float, float]  # float, then quantized
    outliers: tuple[float, float]  # the mean over rows of peak / RMS: as the input arrives, then as it is rounded


def write_page(path: Path, title: str, report: Report, measured: dict[str, Measured]) -> None:
    rows = [_row(layer, measured.get(layer.name)) for layer in report.layers]
    tops = {key: max((v for row in rows for v in row[key] or ()), default=0) or 1 for key in ("error", "time", "peak")}
    # A head can take twenty times as long as any other layer, and would flatten their bars.
    times = sorted(max(row["time"]) for row in rows if row["time"])
    tops["time"] = min(tops["time"], 3 * times[len(times) // 2]) if times else 1
    source = (resources.files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(title=title, report=report, rows=rows, tops=tops)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise OptionError(f"Cannot write {path} ({error.strerror}). Give --html another path.") from error


def _row(layer: Layer, measured: Measured | None) -> dict[str, Any]:
    return {
        "layer": layer,
        "error": None if layer.error is None else (layer.error,),
        "sqnr": None if layer.error is None else decibels(layer.error),
        "time": measured and measured.milliseconds,
        "peak": measured and measured.outliers,
    }


@torch.no_grad()
def measure_layers(model: nn.Module, floats: nn.Module, batch: Batch, recipe: Recipe) -> dict[str, Measured]:
    """`floats` is the model itself, or its float form if its weights are stored."""
    observations, found = observe(floats, [batch]), dict[str, Measured]()
    choices = {} if model is not floats else choose(model, recipe)
    tied = {tie[0]: tie for tie in ties(floats).values()}
    for group in observations.groups:
        for name in group.weights:
            plain, weight = floats.get_parameter(name), model.get_parameter(name)
            if name in choices and choices[name].scheme is not None:
                weight = choices[name].apply(name, plain)  # type: ignore[assignment]
            if isinstance(weight, QuantizedTensor):
                rows = observations.multiply_adds[name] // plain.numel()
                pair = [matrix.t() if observations.transposed[name] else matrix for matrix in (plain, weight)]
                result = Measured(_times(max(rows, 1), pair), _outliers(*group.summary.rows(), weight))
                found |= dict.fromkeys(map(names.layer_of, tied[name]), result)
    return found


def _times(rows: int, weights: Sequence[Tensor]) -> tuple[float, float]:
    x = torch.randn(rows, weights[0].shape[1], dtype=weights[0].dtype, device=weights[0].device)
    times = timing.interleaved({str(i): functools.partial(F.linear, x, w) for i, w in enumerate(weights)}, _ROUNDS)
    return 1e3 * statistics.median(times["0"]), 1e3 * statistics.median(times["1"])


def _outliers(rows: Tensor, counts: Tensor, weight: QuantizedTensor) -> tuple[float, float]:
    def ratio(x: Tensor) -> float:
        return float((x.abs().amax(1) / x.square().mean(1).sqrt().clamp_min(1e-30)) @ counts / counts.sum())

    scaled = rows if weight.pre_scale is None else rows * weight.pre_scale.cpu()
    return ratio(rows), ratio(numerics.transform(scaled, weight.scheme.rotate))
