"""What the tests of offloading share."""

import copy
import re

import pytest
import torch
from torch.utils import _pytree as pytree

from quantpass import errors, offload
from quantpass.offloading import stager
from quantpass.offloading.tensor import offload_record

COMPUTE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def minimum(model):
    """The smallest budget, as the error gives it."""
    with pytest.raises(errors.OffloadError) as refusal:
        offload(model, 1, "cpu")
    return int(re.search(r"minimum is (\d+) bytes", str(refusal.value))[1])


def budgets(model):
    """The smallest, a middling one, and one that holds everything."""
    whole = 2 * sum(weight.numel() * weight.itemsize for weight in model.parameters())
    return minimum(model), minimum(model) * 2, whole


def offloaded_copy(model, budget=None, device="cpu", folder=None):
    return offload(copy.deepcopy(model), budget or minimum(model), device, folder)


def stager_of(model):
    return next(filter(None, map(offload_record, model.parameters()))).stager


def same_bits(actual, expected):
    pairs = list(zip(*(pytree.tree_leaves(side) for side in (actual, expected)), strict=True))
    return bool(pairs) and all(torch.equal(*pair) for pair in pairs)


class SlowCopies:
    """The worst legal transport: a copy spoils its target at once, and fills it only when it is waited for."""

    is_capturing = False

    def __init__(self, capacity, device):
        self.memory = torch.zeros(capacity, dtype=torch.uint8)

    def enter(self):
        pass

    leave = enter

    def start(self, pieces):
        pending = [(piece, self.memory[piece.target : piece.target + piece.size].fill_(0x7F)) for piece in pieces]
        pending = [(piece, target) for piece, target in pending if not piece.is_mapped]

        def wait():
            while pending:
                piece, target = pending.pop()
                piece.source.read_into(target, piece.offset)

        return wait


def slow_copies(monkeypatch):
    monkeypatch.setitem(stager.TRANSPORTS, "cpu", SlowCopies)
