"""Every spelling of a linear layer, and beside each a near miss that must stay in float."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import Definition, error
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantpass.core import numerics
from quantpass.patterns.linear import MATMULS, MIXED
from quantpass.runtime import ops

# Each takes x [3, 5, 32], w [48, 32] and b [48].
SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "vector": lambda x, w, b: F.linear(x[0, 0], w),
    "transposed input": lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
    "matmul": lambda x, w, b: x @ w.t(),
    "stored as [K, N]": lambda x, w, b: x @ w.view(32, 48),
    "addmm": lambda x, w, b: torch.addmm(b, x[0], w.T, alpha=0.5, beta=-2),
    "addmm, beta 0": lambda x, w, b: torch.addmm(b * torch.nan, x[0], w.T, beta=0),
    "addmm of a matrix": lambda x, w, b: torch.addmm(x[1], x[0], w[:32].T),
    "addmm of a scalar": lambda x, w, b: torch.addmm(b[:1], x[0], w.T),
    "bmm": lambda x, w, b: torch.bmm(x, w.T.expand(3, -1, -1)),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x, w.T.expand(3, -1, -1), alpha=2),
    "einsum": lambda x, w, b: torch.einsum("bsk,nk->bsn", x, w),
    "einsum, weight first": lambda x, w, b: torch.einsum("nk,bsk->bns", w, x),
    "einsum with heads": lambda x, w, b: torch.einsum("bsk,hdk->bshd", x, w.view(6, 8, 32)),
    "tensordot": lambda x, w, b: torch.tensordot(x, w, ([2], [1])),
    "weight first": lambda x, w, b: (w @ x[0].T).view(-1),
    "weight first, batched": lambda x, w, b: w @ x.mT,
    "mv": lambda x, w, b: torch.mv(w, x[0, 0]),
    "addmv": lambda x, w, b: torch.addmv(b, w, x[0, 0], beta=3),
    "rows": lambda x, w, b: F.linear(x, w[5:30:2], b[5:30:2]),
    "columns": lambda x, w, b: F.linear(x[..., :20], w[:, 7:27]),
    "chunk": lambda x, w, b: F.linear(x, w.chunk(3)[1], b.chunk(3)[1]),
    "one of a stack": lambda x, w, b: F.linear(x, w.view(2, 24, 32)[1]),
    "cast": lambda x, w, b: F.linear(x.bfloat16(), w.bfloat16()).float(),
    "cast of a slice": lambda x, w, b: F.linear(x[..., :20].half(), w[3:, 7:27].half()[4:]).float(),
    "contiguous": lambda x, w, b: x @ w.t().contiguous(),
}


def run(model, *inputs):
    compiled = Definition(model)
    difference = error(compiled(*inputs), model(*inputs))
    return difference, len(compiled.calls(ops.SCALED_MM)), sum(len(compiled.calls(op)) for op in MATMULS), compiled


def operands():
    return torch.randn(3, 5, 32), torch.randn(48, 32), torch.randn(48)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_quantized(name):
    x, w, b = operands()
    difference, quantized, left, _ = run(Layers(lambda m, x: SPELLINGS[name](x, m.w, m.b), w=w, b=b), x)
    assert (quantized, left) == (1, 0)
    assert 1e-3 < difference < 0.015


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_same_spelling_with_the_callers_matrix_is_not(name):
    difference, quantized, left, compiled = run(lambda *inputs: SPELLINGS[name](*inputs), *operands())
    assert (quantized, left, compiled.reasons) == (0, 1, [])
    assert difference < 1e-6


def changes_its_weight(m, x):
    y = F.linear(x, m.w)
    m.w.mul_(1)
    return y


def with_buffer():
    model = Layers(lambda m, x: x @ m.table)
    model.register_buffer("table", torch.randn(32, 8))
    return model


def with_filter():
    model = Layers(lambda m, x: F.conv1d(x, m.blur))
    model.register_buffer("blur", torch.randn(4, 5, 3))
    return model


def one(forward, *shape):
    return lambda: Layers(forward, w=torch.randn(shape or (48, 32)))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (one(changes_its_weight), "the graph changes the weight"),
        (one(lambda m, x: F.linear(x, m.w.repeat(2, 1).tanh())), "the weight is computed in the graph"),
        (one(lambda m, x: x @ m.w.t().reshape(48, 32).t()), "the weight is rearranged by a copy"),
        (one(lambda m, x: F.linear(x.double(), m.w.double())), "torch.float64 is not supported"),
        (one(lambda m, x: F.linear(x, m.w[:0])), "the weight is empty"),
        (lambda: nn.ConvTranspose1d(5, 4, 3), "a transposed convolution"),
        (with_buffer, "a buffer, not a parameter"),
        (with_filter, "a buffer, not a parameter"),
        (one(lambda m, x: F.linear(x, m.w * x[0, 0] * 2)), MIXED),
        (one(lambda m, x: x @ m.w[x[0].argmax(1)].t()), MIXED),
        (one(lambda m, x: F.conv1d(x, (m.w * x[:, None, :, :1]).flatten(0, 1)), 4, 5, 3), MIXED),
    ],
)
def test_what_stays_in_float_has_a_reason(make, reason):
    difference, quantized, _, compiled = run(make(), torch.randn(3, 5, 32))
    assert (quantized, compiled.reasons) == (0, [reason])
    assert difference < 1e-6


def test_limits_have_reasons():
    k = numerics.MAX_DEPTH + 1
    assert "could overflow" in run(nn.Linear(k, 1), torch.randn(k))[3].reasons[0]
    assert run(nn.Linear(4, 4).double(), torch.randn(4).double())[3].reasons == ["torch.float64 is not supported"]


def test_a_slice_that_depends_on_the_input():
    x = torch.randn(5, 32)
    torch._dynamo.mark_dynamic(x, 0)
    assert run(one(lambda m, x: x @ m.w[: len(x)].t())(), x)[3].reasons == [
        "the slice of the weight depends on the input"
    ]


def test_activation_times_activation_is_not_a_layer():
    _, quantized, left, compiled = run(
        Layers(lambda m, x: m.q(x) @ (x * m.w).mT, q=nn.Linear(32, 32), w=torch.randn(5, 32)), torch.randn(3, 5, 32)
    )
    assert (quantized, left, compiled.reasons) == (1, 1, [None])


def test_a_matrix_kept_as_a_vector():
    model = one(lambda m, x: x @ m.w[8:].view(32, 8), 264)()
    difference, quantized, left, _ = run(model, torch.randn(3, 5, 32))
    assert (quantized, left) == (1, 0)
    assert difference < 0.015


def test_gpt2s_conv1d():
    difference, quantized, left, _ = run(Conv1D(48, 32), torch.randn(3, 5, 32))
    assert (quantized, left) == (1, 0)
    assert difference < 0.015


def test_each_expert_of_a_stacked_weight():
    model = one(lambda m, x: sum(F.linear(x[i], m.w[i]) for i in range(3)), 3, 8, 32)()
    difference, quantized, left, _ = run(model, torch.randn(3, 5, 32))
    assert (quantized, left) == (3, 0)
    assert difference < 0.015
