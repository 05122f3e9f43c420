"""`emit_codes` and `chain_rows`: the numbers, the steps of each chain, and near misses."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers, LlamaNorm, trained
from harness import Definition, dynamic, error
from torch import nn

from quantpass import Recipe
from quantpass.runtime.fused_ops import CHAIN, Chain

_LETTERS = {"quantize": "q", "mm_to_codes": "c", "mm_to_floats": "f"}


def chains(forward, recipe=None, width=64):
    """A word for each chain, with a letter for each step. A norm that no layer follows is an n."""
    layers = {name: nn.Linear(width, width) for name in "abcde"}
    vectors = {"gain": torch.rand(width), "table": torch.randn(5, width)}
    model = Layers(forward, norm=trained(nn.LayerNorm(width)), rms=LlamaNorm(width), **layers, **vectors)
    x, compiled = dynamic(torch.randn(3, 5, width)), Definition(model, recipe)
    assert error(compiled(x), model(x)) < (0.07 if recipe and recipe.dtype == "fp8" else 0.03)
    found = [Chain.decode(node.args[1]).steps for node in compiled.units[0].calls(CHAIN)]
    return [
        "".join(
            "n" if given["format"] == "float32" and not given.get("rotate", True) else _LETTERS[name]
            for name, given in own
        )
        for own in found
    ]


def mlp(m, x):
    return m.b(F.gelu(m.a(x)))


def hidden_is_returned(m, x):
    return m.b(hidden := F.gelu(m.a(x))), hidden


def product_is_returned(m, x):
    return m.b(F.gelu(product := m.a(x))), product


def read_in_between(m, x):
    total = (hidden := m.a(x).relu()).cumsum(0)
    return m.c(m.b(hidden).relu()) + total


def viewed_in_between(m, x):
    part = (hidden := m.a(x).relu())[:, 1:]
    return m.b(hidden), part.sum(0)


CASES = {
    "an MLP": (mlp, ["qcf"]),
    "no activation": (lambda m, x: m.b(m.a(x)), ["qcf"]),
    "a gate": (lambda m, x: m.c(F.gelu(m.a(x)) * m.b(x)), ["qcf"]),
    "a BERT layer's end": (lambda m, x: m.norm((h := m.norm(x + m.c(x))) + mlp(m, h)), ["qfqcfn"]),
    "a Llama layer's end": (lambda m, x: m.rms((h := x + m.c(x)) + mlp(m, m.rms(h))), ["qfqcfn"]),
    "a gain, and a gate for each item": (lambda m, x: x + mlp(m, x) * m.gain * x[:, :1], ["qcf"]),
    "five layers": (lambda m, x: m.e(m.d(m.c(m.b(m.a(x))))), ["qcccc"]),
    "the hidden values are returned": (hidden_is_returned, ["qfqf"]),
    "a view of them is read": (viewed_in_between, ["qfqf"]),
    "an operand before the quantize": (lambda m, x: m.b(m.a(x) * x), ["qfqf"]),
    "a norm before it": (lambda m, x: m.b(m.norm(m.a(x))), ["qfqf"]),
    "one layer": (lambda m, x: x + m.a(m.norm(x)), []),
    "the product is returned": (product_is_returned, []),
    "rows are mixed": (lambda m, x: m.b(m.a(x).cumsum(1)), []),
    "rows are reordered": (lambda m, x: m.b(m.a(x).transpose(0, 1).relu()), []),
    "rows are cut anew": (lambda m, x: m.b(m.a(x).view(-1, 64, 5).transpose(1, 2).relu()), []),
    "a reader in between": (read_in_between, ["qcf"]),
    "work that only Inductor fuses": (lambda m, x: mlp(m, x).sin(), ["qc"]),
    "a factor that is a size": (lambda m, x: mlp(m, x) * x.new_full((x.shape[0], 5, 1), x.shape[0]), ["qc"]),
    "a divisor that is a size": (lambda m, x: mlp(m, x) / x.new_full((), x.shape[0]), ["qc"]),
    "an operand for each position": (lambda m, x: mlp(m, x) + m.table, ["qc"]),
    "an operand from the chain's other rows": (lambda m, x: m.b(h := m.a(x).relu()) + h[:, :1], []),
}


@pytest.mark.parametrize("name", CASES)
def test_chains_and_near_misses(name):
    forward, expected = CASES[name]
    assert chains(forward) == expected


@pytest.mark.parametrize(
    ("settings", "width", "expected"),
    [
        ({"dtype": "fp8"}, 64, ["qfqf"]),
        ({"activations": "float"}, 64, ["qfqf"]),
        ({"activation_scale": "tensor"}, 64, []),
        ({}, 72, ["qfqf"]),
    ],
)
def test_only_whole_blocks_of_int8_with_their_own_scales_are_emitted(settings, width, expected):
    assert chains(mlp, Recipe(**settings), width) == expected
