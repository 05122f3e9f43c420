"""The convolution kernels equal the definition, at any size, stride, padding and dilation."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from harness import Definition, error, on_target
from hypothesis import strategies as st
from torch import nn

from quantpass import Recipe, quantize_
from quantpass.core.formats import FLOATS
from quantpass.core.geometry import Axis, Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.runtime import layers

AXES = st.builds(Axis, st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 3))


@st.composite
def convolutions(draw):
    axes, channels = draw(st.lists(AXES, min_size=1, max_size=3)), draw(st.sampled_from([3, 64, 70]))
    sizes = [max(axis.span - 2 * axis.padding, 1) + draw(st.integers(0, 18 // len(axes) ** 2 + 2)) for axis in axes]
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(axes) - 1](
        channels, draw(st.integers(1, 100)), *zip(*axes, strict=True)
    )
    return layer, torch.randn(draw(st.integers(1, 3)), channels, *sizes), Geometry(tuple(axes))


@hypothesis.given(convolutions())
def test_the_windows_are_torchs(case):
    layer, x, geometry = case
    images = F.pad(x.movedim(1, -1), (0, -x.shape[1] % 64))
    y = geometry.windows(images) @ WeightLayout.FILTERS.matrix(layer.weight).t() + layer.bias
    assert error(y, layer(x).movedim(1, -1).flatten(0, -2)) < 1e-5


@hypothesis.settings(max_examples=4 * hypothesis.settings.default.max_examples)
@hypothesis.given(convolutions(), st.sampled_from([Recipe(), Recipe("fp8"), Recipe(activations="float")]))
def test_the_cpu(case, recipe):
    layer, x, geometry = case
    weight = quantize_(layer, recipe).weight
    rows = FLOATS[x.dtype] if recipe.activations == "float" else weight.scheme.format

    def multiply(*args):
        return layers.linear(*args, scheme=weight.scheme, rows=rows)

    expected = layers.convolution(x.movedim(1, -1), weight.parts, layer.bias, geometry, 1, geometry.layout, multiply)
    assert error(layer(x), expected.movedim(-1, 1)) < 1e-5


@pytest.mark.parametrize("target", ["sm_90", pytest.param("sm_75", marks=pytest.mark.slow)])
@hypothesis.settings(max_examples=hypothesis.settings.default.max_examples // 3)
@hypothesis.given(case=convolutions())
def test_a_gpu(target, case):
    layer, x, _ = case
    torch._dynamo.reset()
    assert error(on_target(target, layer, x)(x), Definition(layer)(x)) < 1e-5
