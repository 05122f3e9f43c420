import contextlib
import copy

import pytest
import torch
from blocks import Layers
from harness import error
from torch import nn
from torch.autograd import forward_ad

from quantpass import int8_backend, quantize_
from quantpass.errors import GradientError


@pytest.fixture(autouse=True)
def _grad_mode(_fresh_compiler):
    with torch.enable_grad():
        yield


def test_grad_mode_runs_and_backward_says_why_it_cannot():
    layer, x = nn.Linear(64, 64).eval(), torch.randn(8, 64, requires_grad=True)
    y = torch.compile(layer, backend=int8_backend)(x)
    assert 1e-4 < error(y, layer(x)) < 0.02
    y += x  # With this second path, a detached output would give a wrong gradient and no error.
    with pytest.raises(GradientError, match="does not support training"):
        torch.autograd.grad(y.sum(), x)


def test_an_input_that_the_graph_writes_to():
    def forward(m, h):
        h += m.layer(h)

    x = torch.randn(8, 64, requires_grad=True)
    model, h = Layers(forward, layer=nn.Linear(64, 64)), x * 1
    torch.compile(model, backend=int8_backend)(h)
    assert error(h, x + model.layer(x)) < 0.02
    with pytest.raises(GradientError):
        h.sum().backward()


def test_a_frozen_backbone_feeds_a_trainable_head():
    backbone, head = nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 1)
    features = torch.compile(backbone, backend=int8_backend)(torch.randn(8, 64))
    head(features).sum().backward()
    torch.testing.assert_close(head.weight.grad[0], features.sum(0))


def test_a_graph_with_no_weights_keeps_its_gradient():
    x = torch.randn(8, requires_grad=True)
    torch.compile(lambda x: x * x, backend=int8_backend)(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


def dual_tangent(function, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


@pytest.mark.parametrize(
    "derivative",
    [
        dual_tangent,
        lambda f, x, v: torch.func.jvp(f, (x,), (v,))[1],
        lambda f, x, v: torch.func.vjp(f, x)[1](v)[0],
        lambda f, x, v: torch.func.vmap(torch.func.grad(lambda row: f(row).sum()))(x),
        lambda f, x, v: torch.func.jacfwd(f)(x[0]),
        lambda f, x, v: torch.autograd.functional.hvp(lambda y: f(y).square().sum(), x, v)[1],
    ],
    ids=["dual", "jvp", "vjp", "vmap of grad", "jacfwd", "second order"],
)
def test_every_kind_of_derivative_through_a_stored_layer(derivative):
    floats, (x, direction) = nn.Linear(64, 64).requires_grad_(False), torch.randn(2, 8, 64)
    stored = quantize_(copy.deepcopy(floats))
    with torch.enable_grad():
        actual, expected = (derivative(lambda y, layer=layer: y + layer(y), x, direction) for layer in (stored, floats))
    assert error(actual, expected) < 0.02


def test_a_tangent_is_not_dropped_by_a_compiled_model():
    """Where Dynamo leaves such a call uncompiled, the tangent is right."""
    layer, (x, direction) = nn.Linear(64, 64, bias=False).requires_grad_(False), torch.randn(2, 8, 64)
    (compiled := torch.compile(layer, backend=int8_backend))(x)
    with contextlib.suppress(GradientError):
        assert error(dual_tangent(lambda y: y + compiled(y), x, direction), direction + layer(direction)) < 0.02
