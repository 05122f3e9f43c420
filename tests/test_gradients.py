import pytest
import torch
from blocks import Layers
from harness import error
from torch import nn

from quantpass import int8_backend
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
