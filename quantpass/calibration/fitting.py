"""Chooses a group's pre-scale and static scale, by the error that they leave in its layers' outputs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantpass.calibration.summary import Summary
from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.formats import Format
from quantpass.statistics import InputStatistics, Settings

_ALPHAS = (0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
_RMS_ALPHAS = (0.35, 0.5, 0.65)
_CLIPS = tuple(2 ** (-step / 2) for step in range(-1, 9))  # as shares of the largest value seen
_FLOAT_MARGIN = 2.0  # over the largest value seen
_WEIGHT_ROWS = 1024
_RANGE = 2.0**12  # No column is scaled by more than this, nor by less than its inverse.
_FLOOR = 1e-5  # A column that was zero in the batches is assumed to reach this share of the largest.


class GroupSample:
    """Some input rows and weight rows of the layers that share an input, on which scales are tried."""

    def __init__(self, matrices: Sequence[Tensor], summary: Summary, choice: Choice) -> None:
        """Each matrix is [N, K]. A head is never grouped with other layers."""
        assert choice.scheme is not None
        self.scheme, self.format, device = (
            choice.scheme,
            choice.scheme.format.rows or choice.scheme.format,
            matrices[0].device,
        )
        self.rows, self.counts = (part.to(device) for part in summary.rows())
        self.input_peaks, self.input_rms = summary.peaks.to(device), summary.energy.sqrt().float().to(device)
        self.spread = mean = None
        if choice.centred:
            mean, spread = numerics.column_statistics(matrices[0])
            self.spread = torch.where(spread > 0, spread, _FLOOR * spread.max().clamp_min(_FLOOR))
        ends = torch.stack([end.float() for matrix in matrices for end in matrix.aminmax(dim=0)])
        self.weight_peaks = (ends if mean is None else ends - mean).abs().amax(0)
        step = -(-sum(map(len, matrices)) // _WEIGHT_ROWS)
        self.weight = torch.cat([matrix[::step].float() for matrix in matrices]) - (0 if mean is None else mean)
        self.exact = self.rows @ self.weight.t()

    def pre_scales(self, smooth: float | str | None) -> Iterator[tuple[str, Tensor | None]]:
        """SmoothQuant's rule balances the columns' peaks. After a rotation, their RMS is what sets the error."""
        by_peaks = () if self.scheme.format.bits == 4 else _ALPHAS  # At 4 bits nearly all the error is the weights'.
        if smooth in (None, "auto"):
            yield "none", self.spread
        for alpha in by_peaks if smooth == "auto" else () if smooth is None else (float(smooth),):
            yield f"alpha {alpha:g}", _balanced(self.input_peaks, self.weight_peaks, alpha)
        for alpha in _RMS_ALPHAS if smooth == "auto" else ():
            yield f"alpha {alpha:g}, by RMS", _balanced(self.input_rms, self.weight.norm(dim=0), alpha)

    def best(self, pre_scale: Tensor | None) -> tuple[float, Tensor | None]:
        """The least error with this pre-scale, and the static scale that gives it."""
        factor = 1.0 if pre_scale is None else pre_scale
        rows = numerics.transform(self.rows * factor, self.scheme.rotate)
        weight = numerics.transform(self.weight / factor, self.scheme.rotate)
        weight = self._rounded(
            weight, self._scales(weight, self.scheme.weight_scale, self.scheme.format), self.scheme.format
        )
        if self.scheme.activations == "float":
            return self._error(rows, weight), None
        if self.scheme.activations == "dynamic":
            return self._error(self._rounded(rows, self._scales(rows, self.scheme.activation_scale)), weight), None
        top = self._scales(rows, "tensor")[:1]
        if not self.scheme.rotate:  # Then the true peak is known, and not only the sample's.
            top = top.maximum(self._scales((self.input_peaks * factor)[None], "row"))
        if not self.format.is_integer:  # Clipping gains a float code no precision, and spare range costs it none.
            return self._error(self._rounded(rows, top * _FLOAT_MARGIN), weight), top * _FLOAT_MARGIN
        best = torch.inf, top
        for clip in _CLIPS:
            if (error := self._error(self._rounded(rows, top * clip), weight)) > 1.5 * best[0]:
                break
            best = min(best, (error, top * clip), key=lambda pair: pair[0])
        return best

    def _scales(self, rows: Tensor, kind: str, format: Format | None = None) -> Tensor:
        scales = numerics.row_scales(rows, format or self.format)
        return scales if kind == "row" else scales.max().expand(len(rows))

    def _rounded(self, rows: Tensor, scales: Tensor, format: Format | None = None) -> Tensor:
        format = format or self.format
        return format.decode(format.encode(rows, scales)) * scales[:, None]

    def _error(self, rows: Tensor, weight: Tensor) -> float:
        return float((rows @ weight.t() - self.exact).double().square().sum(1) @ self.counts.double())


def fit(sample: GroupSample, settings: Settings, producers: tuple[str, ...]) -> InputStatistics:
    choices = list(sample.pre_scales(settings.smooth))
    results = [sample.best(vector) if len(choices) > 1 or settings.static else (0, None) for _, vector in choices]
    index = min(range(len(choices)), key=lambda index: results[index][0])
    (rule, pre_scale), input_scale = choices[index], results[index][1]
    unsmoothed = sample.best(None)[1] if settings.static and pre_scale is not None else input_scale
    vectors = (None if vector is None else vector.cpu() for vector in (pre_scale, input_scale, unsmoothed))
    return InputStatistics(settings, rule, next(vectors), next(vectors), next(vectors), producers)


def _balanced(inputs: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """The input is multiplied by this, and the weight divided. Its geometric mean is one."""
    inputs, weights = (side.clamp_min(_FLOOR * side.max().clamp_min(1e-20)).log() for side in (inputs, weights))
    exponent = (1 - alpha) * weights - alpha * inputs
    return (exponent - exponent.mean()).exp().clamp(1 / _RANGE, _RANGE)
