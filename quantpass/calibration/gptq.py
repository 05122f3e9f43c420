"""GPTQ (Frantar et al., 2022): rounds a weight column by column, and lets the later columns make up for each error."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantpass.calibration.observing import Group
from quantpass.choices import Choice
from quantpass.core import numerics
from quantpass.core.formats import Stepped

# The statistics that one run of the model may gather. That is about one block's of a model with 8 billion weights.
_PASS_BYTES = 1 << 30
# The share of the mean diagonal that is added to it, since a sample does not show every direction.
_DAMPING = 0.05


def passes(groups: Sequence[Group]) -> Iterator[list[Group]]:
    some, size = list[Group](), 0
    for group in groups:
        own = 4 * len(group.summary.peaks) ** 2
        if some and size + own > _PASS_BYTES:
            yield some
            some, size = [], 0
        some.append(group)
        size += own
    if some:
        yield some


def rounded(matrix: Tensor, moments: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
    """The codes and the row scales of an [N, K] weight. `moments` is the sum of x^T x over its inputs."""
    assert choice.scheme is not None
    (format, rotate, per_row), (pre_scale, _) = choice.scheme.weight_settings, choice.vectors
    assert isinstance(format, Stepped)
    factors = moments.new_ones(len(moments)) if pre_scale is None else pre_scale
    moments = numerics.transform(numerics.transform(moments * factors * factors[:, None], rotate).t(), rotate)
    weight = numerics.transform(matrix.float() / factors.to(matrix.device), rotate)
    scales = numerics.row_scales(weight, format)
    scales = scales if per_row else scales.max().expand(len(scales)).contiguous()
    spread, columns = _spreading(moments.to(matrix.device)), (weight / scales[:, None]).t().contiguous()
    levels, steps = torch.empty_like(columns), []
    for start in range(0, len(columns), format.group):
        end = min(start + format.group, len(columns))
        steps.append(step := format.steps(columns[start:end].t())[:, 0])
        for k in range(start, end):
            levels[k] = format.nearest(columns[k], step)
            columns[k] -= levels[k] * step  # It now holds its error.
            columns[k + 1 : end].addr_(spread[k, k + 1 : end], columns[k], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].t(), columns[start:end], alpha=-1)
    return format.from_levels(levels.t(), torch.stack(steps, 1)).cpu(), scales.cpu()


def _spreading(moments: Tensor) -> Tensor:
    """Row k says how much of column k's error each later column takes."""
    moments = moments / moments.diagonal().mean().clamp_min(numerics.SMALLEST_SCALE)
    moments.diagonal().add_(_DAMPING)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True)
    return upper / upper.diagonal()[:, None]
