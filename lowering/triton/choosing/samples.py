"""Seeded inputs for a site, and the comparison of a kernel's results with those of the op's PyTorch definition.

The rows of every input repeat with a prime period. The definition then has only that many rows to compute,
however many the kernel gets, and a tile that is written to the wrong place is still detected.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantpass.core import formats
from quantpass.lowering.triton.choosing.sites import Operand, Site
from quantpass.runtime import ops

_PERIOD, _WEIGHT_PERIOD = 67, 251
_COMPARED_ELEMENTS = 1 << 22  # at a time, to bound the memory
# A float sum may be off by this fraction of its own magnitude plus the RMS of all the sums. FP8 tensor cores
# that keep 14 bits should stay within a fifth of this bound, and a kernel that skips a step along K exceeds it.
FLOAT_BOUND = 1 / 32
# The share of results that may be wrong after an activation, which may be discontinuous. `Site.raw_product` has none.
_NEAR_A_JUMP = 0.01
# The share of codes that may be one step off: a norm that sums in another order moves values over rounding boundaries.
_ON_A_BOUNDARY = 0.05


class _Limit(NamedTuple):
    result: int
    relative: float
    absolute: float | Tensor
    share: float = 0.0  # of the elements that may be further off


class Samples:
    """One site's inputs and expected results. Uses neither the global random generator nor the model's tensors."""

    def __init__(self, site: Site, device: torch.device) -> None:
        self.site, self.generator = site, torch.Generator("cpu").manual_seed(0)
        self.is_exact = site.op is not ops.QUANTIZE and site.codes.is_integer and site == site.raw_product()
        self.tensors = []
        for operand in site.operands:
            period = _PERIOD if operand.shape[0] is None else min(operand.shape[0], _WEIGHT_PERIOD)
            with torch.device("cpu"):
                drawn = self._draw(operand, (period, *operand.shape[1:]))
            self.tensors.append(_repeated(drawn.to(device), operand.shape[0] or _PERIOD))
        self.expected = list(map(self._values, site.compute(self.tensors)))

    def inputs(self, rows: int) -> list[Tensor]:
        pairs = zip(self.site.operands, self.tensors, strict=True)
        return [_repeated(tensor, rows) if operand.shape[0] is None else tensor for operand, tensor in pairs]

    def disagreement(self, results: Sequence[Tensor]) -> str | None:
        """What is wrong with a kernel's results on `inputs`, if anything."""
        for limit in self._limits():
            actual, expected = results[limit.result], self.expected[limit.result]
            allowed = limit.relative * expected.abs() + limit.absolute
            ignored = self._ignored(limit.result)
            step = _PERIOD * max(_COMPARED_ELEMENTS // expected.numel(), 1)
            wrong = torch.zeros((), dtype=torch.int64, device=actual.device)
            for piece in map(self._values, actual.split(step)):
                right, within, skip = (_repeated(tensor, len(piece)) for tensor in (expected, allowed, ignored))
                agrees = ((piece - right).abs() <= within) | (piece == right) | (piece.isnan() & right.isnan())
                wrong += (~agrees & ~skip).sum()
            if (count := int(wrong)) > math.ceil(limit.share * actual.numel()):
                return f"{count} of {actual.numel()} values of result {limit.result} differ from the definition"
        return None

    def _values(self, result: Tensor) -> Tensor:
        return result.float() if result.is_floating_point() else self.site.codes.decode(result)

    def _limits(self) -> list[_Limit]:
        site = self.site
        if self.is_exact:
            return [_Limit(0, 0.0, 0.0)]
        bounds = [_Limit(i, FLOAT_BOUND, FLOAT_BOUND * _rms(result)) for i, result in enumerate(self.expected)]
        if site.op is not ops.QUANTIZE:
            return [bounds[0]._replace(share=_NEAR_A_JUMP if site.epilogue or site.given.get("activation") else 0.0)]
        if not site.codes.is_quantized:
            return bounds
        one_step = _Limit(0, 0.0, 1.0) if site.codes.is_integer else _Limit(0, 1 / 7, 1.0)
        return [one_step, _Limit(0, 0.0, 0.0, _ON_A_BOUNDARY), _Limit(1, 2**-7, 0.0), *bounds[2:]]

    def _ignored(self, result: int) -> Tensor:
        """The rows not to compare. A non-finite row must get a NaN scale, but its other results may be anything."""
        expected, has_scales = self.expected[result], self.site.codes.has_scales
        if self.site.op is not ops.QUANTIZE or (has_scales and result == 1):
            return torch.zeros(_PERIOD, *[1] * (expected.dim() - 1), dtype=torch.bool, device=expected.device)
        is_finite = self.expected[1].isfinite() if has_scales else self.expected[0].isfinite().all(1)
        return ~is_finite.view(_PERIOD, *[1] * (expected.dim() - 1))

    def _draw(self, operand: Operand, shape: Sequence[int | None]) -> Tensor:
        site, size = self.site, [length or 1 for length in shape]
        normal = torch.randn(size, generator=self.generator, dtype=torch.float32)
        if operand.name == "experts":  # A few distinct experts, as in sorted rows, and an invalid index at each end.
            count = site.given["count"]
            return torch.tensor([-1, 0, count // 2, count - 1, count])[torch.randint(5, size, generator=self.generator)]
        if len(size) > 2:
            return self._draw(operand, (math.prod(size[:-1]), size[-1])).view(size)
        format, is_codes = formats.BY_NAME[site.given["format"]], not operand.dtype.is_floating_point
        if is_codes and operand.name.startswith("weight") and isinstance(format, formats.Grouped):
            values = torch.randn(size[0], format.depth(size[1]), generator=self.generator, dtype=torch.float32)
            sizes = torch.rand(size[0], values.shape[1] // 32, generator=self.generator, dtype=torch.float32)
            return format.encode(
                values * sizes.repeat_interleave(32, 1), torch.full(size[:1], 1 / 64, dtype=torch.float32)
            )
        if is_codes and not format.is_integer:
            return format.encode(normal, torch.full(size[:1], 1 / 64, dtype=torch.float32))
        if is_codes or (operand.name == "x" and site.op is ops.EXPERT_MM):
            lowest = -128 if operand.name.startswith("weight") else -127
            values = torch.randint(lowest, 128, size, generator=self.generator)
            if self.is_exact:  # Rows that give the largest sums, and a row of zeros.
                values[:, 0], values[1:2], values[2:3], values[3:4] = 127, lowest, 127, 0
        elif operand.name in ("scales", "weight_scales"):
            # Powers of two make the rescale exact, whether or not it is fused with the bias. Results come out near 1.
            exponent = -7 - (operand.name == "weight_scales") * round(math.log2(site.depth) / 2)
            values = 2.0 ** (exponent + (normal > 0).float())
        elif operand.name == "x":
            values = normal * (1 + (torch.arange(size[0]) % 3)[:, None] / 2) + 0.25
            values[0, -1], values[1], values[2, 0], values[3, -1] = 20, 0, torch.inf, torch.nan
        elif operand.name == "scale":
            values = torch.full(size, 4 / (site.codes.largest or 1))
        elif operand.name == "codes":
            values = normal * (64 if site.given["scales"] else 1)
        else:
            values = 1 + normal / 4 if operand.name in ("pre_scale", "operands", "epilogue") else normal
        return values.to(operand.dtype)


def _repeated(tensor: Tensor, rows: int) -> Tensor:
    return tensor[torch.arange(rows, device=tensor.device) % len(tensor)]


def _rms(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0).double().square().mean().sqrt().float()
