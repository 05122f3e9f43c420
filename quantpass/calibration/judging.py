"""Measures how far a model with some quantized weights is from the float model, against a budget."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantpass.calibration.padding import real_rows, token_masks
from quantpass.core.batches import Batch, first_output
from quantpass.errors import CalibrationError, OptionError

_CACHE_BYTES = 1 << 30


class Loss(NamedTuple):
    kl: float  # the mean over positions
    noise: float  # as a share of the signal's energy


class Budget:
    def __init__(self, max_kl: Any, min_sqnr: Any) -> None:
        if max_kl is None and min_sqnr is None:
            raise OptionError(
                "tune() needs a budget. Give max_kl, such as 0.002, min_sqnr in dB, such as 30, or max_bytes."
            )
        for name, given, least in (("max_kl", max_kl, 0), ("min_sqnr", min_sqnr, -100)):
            if given is not None and not (type(given) in (int, float) and least < given < 1000):
                raise OptionError(f"{name}={given!r} cannot be used. Give a number above {least} and below 1000.")
        self.max_kl, self.min_sqnr = max_kl, min_sqnr

    def used(self, loss: Loss) -> float:
        """The share of the budget, or of the tighter of two. A loss that is not finite uses it all."""
        shares = [] if self.max_kl is None else [loss.kl / self.max_kl]
        shares += [] if self.min_sqnr is None else [loss.noise * 10 ** (self.min_sqnr / 10)]
        return max(shares) if all(map(math.isfinite, shares)) else math.inf

    def describe(self, loss: Loss) -> str:
        parts = [] if self.max_kl is None else [f"KL {loss.kl:.3g} against max_kl={self.max_kl:g}"]
        if self.min_sqnr is not None:
            parts.append(f"{-10 * math.log10(loss.noise or 1e-300):.1f} dB against min_sqnr={self.min_sqnr:g}")
        return " and ".join(parts)


class Judge:
    """Compares the first float output. For KL, its last axis holds logits."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch], budget: Budget) -> None:
        self.model, self.batches, self.wants_kl = model, batches, budget.max_kl is not None
        self.expected: dict[int, Tensor] = {}

    def loss(self, weights: Mapping[str, Tensor]) -> Loss:
        """The loss when these weights take the place of the model's own."""
        kl = noise = signal = positions = 0.0
        for index, batch in enumerate(self.batches):
            expected, actual = self._expected(index), self._output(batch, weights)
            for p, q in zip(expected.split(64), actual.split(64), strict=True):  # Pieces stay in cache.
                p, q = p.float(), q.float()
                noise, signal = noise + float((q - p).square().sum()), signal + float(p.square().sum())
                if self.wants_kl:
                    kl += float(F.kl_div(q.log_softmax(1), p.log_softmax(1), reduction="sum", log_target=True))
            positions += len(expected)
        return Loss(kl / max(positions, 1), noise / signal if signal else noise and math.inf)

    def _expected(self, index: int) -> Tensor:
        if index in self.expected:
            return self.expected[index]
        output = self._output(self.batches[index], {})
        if not output.isfinite().all():
            raise CalibrationError("The float model's output holds NaN or infinity. Remove the batch that causes it.")
        if self.wants_kl and output.shape[1] < 2:
            raise CalibrationError("max_kl needs logits, and the model's first output has one column. Use min_sqnr.")
        if output.nbytes + sum(kept.nbytes for kept in self.expected.values()) <= _CACHE_BYTES:
            self.expected[index] = output
        return output

    def _output(self, batch: Batch, weights: Mapping[str, Tensor]) -> Tensor:
        def run(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self.model, dict(weights), args, kwargs)

        return real_rows(torch.atleast_1d(first_output(run, batch)), token_masks(self.model, batch))
