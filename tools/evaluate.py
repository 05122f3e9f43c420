"""`quantpass eval`: how far the compiled model's answers are from the float model's."""

import dataclasses
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

from quantpass import Backend, Recipe
from quantpass.core.batches import Batch, first_output
from quantpass.core.report import decibels
from quantpass.errors import ModelError
from quantpass.tools.samples import spread
from quantpass.tools.workload import Workload, use_recipes_cache

_LABELS = {
    "batches": ("batches", "{}"),
    "sqnr_db": ("SQNR of the output", "{:.1f} dB"),
    "tokens": ("predicted tokens", "{}"),
    "kl": ("mean KL from float", "{:.5f}"),
    "top1_agreement": ("top-1 agreement", "{:.2%}"),
    "float_perplexity": ("perplexity, float", "{:.3f}"),
    "perplexity": ("perplexity, quantized", "{:.3f}"),
}


@dataclasses.dataclass
class OutputError:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        self.signal += expected.float().square().sum().item()
        self.noise += (actual.float() - expected.float()).square().sum().item()

    @property
    def sqnr(self) -> float:
        if not math.isfinite(self.noise):  # NaN would slip through `min` and through a comparison with a limit.
            return -math.inf
        return decibels(math.sqrt(self.noise / self.signal) if self.signal else math.inf if self.noise else 0.0)


def unpadded(output: Tensor, batch: Batch) -> Tensor:
    """A Hugging Face model's output for each token, without the padding. Any other output stays whole."""
    mask = batch.kwargs.get("attention_mask")
    return output[mask > 0] if mask is not None and output.dim() == 3 and output.shape[:2] == mask.shape else output


def sqnr(expected: Tensor, actual: Tensor) -> float:
    error = OutputError()
    error.add(expected, actual)
    return error.sqnr


@dataclasses.dataclass
class TokenError:
    """Sums over the positions that have a next token."""

    tokens: int = 0
    kl: float = 0.0
    agreements: int = 0
    float_loss: float = 0.0
    loss: float = 0.0

    def add(self, ids: Tensor, expected: Tensor, actual: Tensor) -> None:
        for targets, *logits in zip(ids[:, 1:], expected[:, :-1], actual[:, :-1], strict=True):
            p, q = (scores.float().log_softmax(-1) for scores in logits)
            self.tokens += len(targets)
            self.kl += F.kl_div(q, p, reduction="sum", log_target=True).item()
            self.agreements += int((p.argmax(-1) == q.argmax(-1)).sum())
            self.float_loss += F.nll_loss(p, targets, reduction="sum").item()
            self.loss += F.nll_loss(q, targets, reduction="sum").item()

    def means(self) -> dict[str, float]:
        if not self.tokens:
            raise ModelError("A window of one token predicts nothing. Raise --tokens.")
        return {
            "tokens": self.tokens,
            "kl": self.kl / self.tokens,
            "top1_agreement": self.agreements / self.tokens,
            "float_perplexity": math.exp(self.float_loss / self.tokens),
            "perplexity": math.exp(self.loss / self.tokens),
        }


@torch.no_grad()
def evaluate(workload: Workload, reference: nn.Module, recipe: Recipe, limit: int | None) -> dict[str, Any]:
    batches = spread(workload.batches, limit)
    caching = {"use_cache": True} if use_recipes_cache(workload.model, recipe) else {}
    compiled = torch.compile(workload.model, backend=Backend(recipe))
    outputs, tokens = OutputError(), TokenError()
    print(f"Compiling, then comparing {len(batches)} batch(es)", file=sys.stderr)
    for batch in tqdm(batches, "comparing", leave=False, disable=None):
        expected = first_output(reference, batch)
        actual = first_output(compiled, batch._replace(kwargs=batch.kwargs | caching))
        outputs.add(*(unpadded(output, batch) for output in (expected, actual)))
        if workload.predicts_tokens:
            ids = batch.kwargs["input_ids"]
            for row, length in enumerate(batch.kwargs.get("attention_mask", torch.ones_like(ids)).sum(1).tolist()):
                tokens.add(*(tensor[row : row + 1, :length] for tensor in (ids, expected, actual)))
    return {"batches": len(batches), "sqnr_db": outputs.sqnr, **(tokens.means() if workload.predicts_tokens else {})}


def format_evaluation(result: dict[str, Any]) -> str:
    rows = [(label, form.format(result[key])) for key, (label, form) in _LABELS.items() if key in result]
    return tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)
