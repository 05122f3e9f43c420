"""A summary of all the rows that a layer's input has had, in bounded memory."""

import torch
from torch import Tensor

# The largest rows are kept exactly: a few tokens in a thousand can be a hundred times the rest.
# Half are chosen by their raw values, and half by their values relative to each column's usual size.
_LARGEST, _SAMPLED = 64, 256


class Summary:
    def __init__(self, k: int) -> None:
        self.count = 0
        self.peaks = torch.zeros(k)  # each column's largest magnitude
        self.energy = torch.zeros(k, dtype=torch.float64)  # its sum of squares, over rows scaled to unit length
        self._largest = self._sampled = torch.empty(0, k)
        self._tickets = torch.empty(0)  # The sample is the other rows with the lowest random tickets.
        self._random = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        rows = rows.float()
        self.count += len(rows)
        self.peaks = self.peaks.maximum(rows.abs().amax(0).cpu())
        self.energy += torch.nn.functional.normalize(rows, dim=1).square().sum(0).cpu()
        rest = self._keep_largest(rows)
        self._keep_sample(rest, torch.rand(len(rest), generator=self._random))

    def merge(self, other: "Summary") -> None:
        self.count += other.count
        self.peaks, self.energy = self.peaks.maximum(other.peaks), self.energy + other.energy
        rest = self._keep_largest(other._largest)
        tickets = torch.cat([torch.rand(len(rest), generator=self._random), other._tickets])
        self._keep_sample(torch.cat([rest, other._sampled]), tickets)

    def rows(self) -> tuple[Tensor, Tensor]:
        """Some rows, and how many of all the rows each stands for."""
        share = (self.count - len(self._largest)) / max(len(self._sampled), 1)
        counts = torch.cat([torch.ones(len(self._largest)), torch.full((len(self._sampled),), share)])
        return torch.cat([self._largest, self._sampled]), counts

    def _keep_largest(self, rows: Tensor) -> Tensor:
        """Updates the largest rows, and returns all the other rows."""
        rows = torch.cat([self._largest.to(rows.device), rows])
        usual = self.energy.sqrt().clamp_min(1e-30).to(rows)
        ranks = [(rows.abs() / size).amax(1).argsort(descending=True, stable=True).argsort() for size in (1, usual)]
        order = torch.minimum(*ranks).argsort(stable=True)
        self._largest = rows[order[:_LARGEST]].cpu()
        return rows[order[_LARGEST:]]

    def _keep_sample(self, rows: Tensor, tickets: Tensor) -> None:
        tickets, order = (part[:_SAMPLED] for part in tickets.sort())
        self._tickets, kept = (part[:_SAMPLED] for part in torch.cat([self._tickets, tickets]).sort())
        self._sampled = torch.cat([self._sampled, rows[order].cpu()])[kept]
