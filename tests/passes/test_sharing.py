"""Shared inputs, merged siblings and gated pairs: the numbers, the matches, and near misses."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import Definition, dynamic, error
from torch import nn

from quantpass import Recipe, int8_backend
from quantpass.runtime import ops


def heads(y):
    return y.unflatten(-1, (4, 8)).transpose(1, 2)


def launches(forward, recipe=None, x=None):
    """The number of quantize ops, and the weights of each GEMM. A gated one counts as "gated"."""
    model = Layers(forward, **{name: nn.Linear(32, 32) for name in "abcde"})
    x = dynamic(torch.randn(3, 5, 32), 1) if x is None else x
    compiled = Definition(model, recipe)
    assert error(compiled(x), model(x)) < 0.025
    gemms = ["gated" if node.kwargs.get("gated") else len(node.args[2]) for node in compiled.calls(ops.SCALED_MM)]
    return len(compiled.calls(ops.QUANTIZE)), gemms


def qkv(m, x):
    return F.scaled_dot_product_attention(heads(m.a(x) * 0.5), heads(m.b(x)), heads(m.c(x)))


def silu_kept(m, x):
    gate = F.silu(m.a(x))
    return gate * m.b(x), gate


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        pytest.param(qkv, (1, [3]), id="qkv"),
        pytest.param(lambda m, x: qkv(m, x.transpose(0, 1)), (1, [1, 1, 1]), id="biases added outside the matmul"),
        pytest.param(lambda m, x: [f(x).view(-1).cumsum(0) for f in (m.a, m.b)], (1, [2]), id="flattened"),
        pytest.param(lambda m, x: [heads(f(x)).sum(0) for f in (m.a, m.b, m.c, m.d, m.e)], (1, [4, 1]), id="five"),
        pytest.param(lambda m, x: heads(m.a(x)) + heads(m.b(x + 1)), (2, [1, 1]), id="other input"),
        pytest.param(lambda m, x: heads(m.a(x[:, 1:])) + heads(m.b(x[:, :-1])), (2, [1, 1]), id="other slice"),
        pytest.param(lambda m, x: (qkv(m, x), F.gelu(m.d(x))), (1, [3, 1]), id="own epilogue"),
        pytest.param(lambda m, x: heads(m.b(m.a(x))) + heads(m.c(x)), (2, [1, 1, 1]), id="far apart"),
        pytest.param(lambda m, x: (m.a(x).as_strided((9,), (7,)) * 2, m.b(x).sum(0)), (1, [1, 1]), id="as_strided"),
        pytest.param(lambda m, x: F.silu(m.a(x)) * m.b(x), (1, ["gated"]), id="gated"),
        pytest.param(lambda m, x: m.b(x) * ((h := m.a(x)) * h.sigmoid()), (1, ["gated"]), id="gated by hand"),
        pytest.param(lambda m, x: m.a(x).sigmoid() * m.b(x), (1, ["gated"]), id="GLU"),
        pytest.param(lambda m, x: F.silu(m.a(x)) + m.b(x), (1, [1, 1]), id="a sum"),
        pytest.param(lambda m, x: F.silu(m.a(x)) * m.b(x + 1), (2, [1, 1]), id="gate of another input"),
        pytest.param(lambda m, x: F.silu(m.a(x)) * m.b(x).flip(0), (1, [1, 1]), id="rows out of line"),
        pytest.param(silu_kept, (1, [1, 1]), id="gate read again"),
    ],
)
def test_launches(forward, expected):
    assert launches(forward) == expected


def test_layers_with_other_schemes_do_not_share():
    assert launches(qkv, Recipe(overrides={"c": {"rotate": False}})) == (2, [2, 1])


def test_one_tensor_scale_is_measured_once():
    assert launches(qkv, Recipe(activation_scale="tensor")) == (2, [3])


def test_autocasts_copies_of_an_input_are_one_input():
    with torch.autocast("cpu", torch.bfloat16):
        assert launches(qkv) == (1, [3])


def test_a_weight_used_twice_is_quantized_once():
    model = Layers(lambda m, x: m.a(m.a(x)) @ m.a.weight, a=nn.Linear(32, 32))
    compiled, x = Definition(model), torch.randn(5, 32)
    assert error(compiled(x), model(x)) < 0.025
    assert [step.compute.view for step in compiled.units[0].weight_steps] == [(32, 32, 32, 1, 0), (32, 32, 1, 32, 0)]


def test_siblings_that_are_returned_keep_their_layout():
    model = Layers(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    x = torch.randn(2, 4, 64)
    first, second = torch.compile(model, backend=int8_backend)(x)
    assert first.is_contiguous()
    assert second.is_contiguous()
    assert error((first, second), model(x)) < 0.02
