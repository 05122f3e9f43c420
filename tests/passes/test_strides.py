"""Merged siblings and our attention give results other strides, which some ops would notice."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import Definition, error
from torch import nn


def strided_after_a_scatter(m, x):
    a, b = m.a(x), m.b(x)
    b[..., :8] = 0
    return a.sum(-1), b.as_strided((4, 128), (64, 1)) + 1


def strided_after_attention(m, x):
    return (F.scaled_dot_product_attention(m.b(x), x, x) * 2).as_strided((7, 128), (64, 1)) + 1


def complex_beside_an_odd_width(m, x):
    a, b = m.a(x), m.b(x)
    return a.sum(-1), torch.view_as_real(torch.view_as_complex(b.unflatten(-1, (32, 2))) * 1j)


@pytest.mark.parametrize("forward", [strided_after_a_scatter, strided_after_attention, complex_beside_an_odd_width])
def test_ops_that_depend_on_strides_get_those_of_the_float_model(forward):
    model, x = Layers(forward, a=nn.Linear(64, 65), b=nn.Linear(64, 64)), torch.randn(2, 3, 5, 64)
    assert error(Definition(model)(x), model(x)) < 0.02
