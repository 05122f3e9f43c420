"""The convolution kernels equal the definition, at any size, stride, padding and dilation."""

from unittest import mock

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from harness import FLOATS, by_gemms, error, on_target
from hypothesis import strategies as st
from torch import nn

from quantpass import Recipe, quantize_
from quantpass.core import formulas
from quantpass.core.geometry import Axis, Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.runtime import image_kernels, image_ops
from quantpass.runtime.image_ops import IMAGE_CHAIN, one_step

AXES = st.builds(Axis, st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 3))
MANY = hypothesis.settings(max_examples=8 * hypothesis.settings.default.max_examples)


@st.composite
def images(draw, channels=(3, 64, 70, 130)):
    axes = draw(st.lists(AXES, min_size=1, max_size=3))
    sizes = [max(axis.span - 2 * axis.padding, 1) + draw(st.integers(0, 300 // len(axes) ** 4 + 2)) for axis in axes]
    x = torch.randn(draw(st.integers(1, 3)), *sizes, draw(st.sampled_from(channels))).movedim(-1, 1)
    return x if draw(st.booleans()) else x.contiguous(), Geometry(tuple(axes))


@st.composite
def convolutions(draw, groups=(1,)):
    (x, geometry), groups = draw(images()), draw(st.sampled_from(groups))
    groups = 1 if x.shape[1] % groups else groups
    settings = x.shape[1], groups * draw(st.integers(1, 100)), *zip(*geometry.axes, strict=True), groups
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[x.dim() - 3](*settings), x, geometry


@hypothesis.given(convolutions())
def test_the_windows_are_torchs(case):
    layer, x, geometry = case
    images = F.pad(x.movedim(1, -1), (0, -x.shape[1] % 64))
    y = geometry.windows(images) @ WeightLayout.FILTERS.matrix(layer.weight).t() + layer.bias
    assert error(y, layer(x).movedim(1, -1).flatten(0, -2)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "dtypes", "tolerance"),
    [
        (Recipe(), FLOATS, 0),
        (Recipe(rotate=False, activation_scale="tensor"), FLOATS, 0),
        pytest.param(Recipe("fp8"), FLOATS[:1], 1e-5, marks=pytest.mark.slow),
        pytest.param(Recipe(overrides={"*": {"dtype": "int4"}}), FLOATS, 0, marks=pytest.mark.slow),
        pytest.param(Recipe(activations="float"), FLOATS[:1], 1e-5, marks=pytest.mark.slow),
        pytest.param(Recipe(activations="float"), FLOATS[1:], 2e-3, marks=pytest.mark.slow),
    ],
)
@MANY
@hypothesis.given(case=convolutions((1, 2)), data=st.data())
def test_the_cpu(recipe, dtypes, tolerance, case, data):
    dtype = data.draw(st.sampled_from(dtypes))
    layer, x = quantize_(case[0].to(dtype), recipe), case[1].to(dtype)
    torch.set_num_threads(data.draw(st.sampled_from([1, 3])))
    with mock.patch.object(image_kernels, "run", IMAGE_CHAIN):
        expected = layer(x)
    assert error(layer(x), expected) <= tolerance
    assert layer(x).stride() == expected.stride()


def assert_runs_as_defined(name, **given):
    (actual,), (expected,) = (run(*one_step(name, **given)) for run in (image_kernels.run, IMAGE_CHAIN))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5, equal_nan=True)
    return expected


@MANY
@hypothesis.given(images((1, 6, 40)), st.sampled_from([(1, 1), (1, 37), (2, 20), None]), st.data())
def test_float_and_depthwise_filters(case, kind, data):
    format, channels_last = data.draw(st.sampled_from(["float32", "bfloat16"])), data.draw(st.booleans())
    (x, geometry), (groups, n) = case, kind or (case[0].shape[1], 1)
    hypothesis.assume(x.shape[1] % groups == 0)
    filters = torch.randn(groups * n, x.shape[1] // groups, *(axis.taps for axis in geometry.axes)) / 9
    matrix = image_ops.filter_matrix(filters.to(getattr(torch, format)), filters.shape, format)
    layer = {"weight": matrix, "bias": torch.randn(groups * n)}
    layer |= {"weight_scales": torch.rand(groups * n), "pre_scale": None, "scale": None, "filters": groups * n}
    layer |= {"groups": groups, "format": format, "rows": format, "rotate": False, "scaling": "none"}
    assert_runs_as_defined("convolve", x=x, geometry=geometry.encode(), channels_last=channels_last, **layer)


@MANY
@hypothesis.given(images((1, 6, 70)), st.booleans(), st.data())
def test_the_steps_that_take_each_channel_alone(case, has_nan, data):
    x, geometry = case
    x[(0,) * x.dim()] = torch.nan if has_nan else 0
    for is_maximum in (False, True):
        assert_runs_as_defined("pool", x=x, geometry=geometry.encode(), is_maximum=is_maximum)
    assert_runs_as_defined("upsample", x=x, factors=[data.draw(st.sampled_from([1, 2, 4])) for _ in geometry.axes])
    assert_runs_as_defined("mean", x=x)
    groups = data.draw(st.sampled_from([1, 2 - x.shape[1] % 2, x.shape[1]]))
    assert_runs_as_defined("group_norm", x=x, groups=groups, eps=0.1)


def test_a_norm_of_large_images_far_from_zero_has_the_same_bits_in_any_batch():
    x = torch.randn(3, 6, 101, 67) + 1000

    def norm(x):
        return image_kernels.run(*one_step("group_norm", x=x, groups=3, eps=1e-5))[0]

    assert error(norm(x), F.group_norm(x.double(), 3).float()) < 1e-4
    assert torch.equal(norm(x)[2:], norm(x[2:]))


@pytest.mark.parametrize("name", formulas.STEPS)
def test_each_step_of_a_formula(name):
    binary = name in ["add", "sub", "mul", "truediv", "maximum", "minimum"]
    formula = "gt v0 0.5; where v1 v0 -1.0" if name == "where" else f"{name} v0" + " 0.5" * binary
    formula = f"{name} v0 0.5; where v1 v0 2.0" if name in ("ge", "gt", "le", "lt") else formula
    assert_runs_as_defined("map", x=(torch.randn(2, 37, 19) * 4).round() / 2, formula=formula)


@pytest.mark.parametrize("target", ["sm_90", pytest.param("sm_75", marks=pytest.mark.slow)])
@hypothesis.settings(max_examples=hypothesis.settings.default.max_examples // 3)
@hypothesis.given(case=convolutions().filter(lambda case: case[1].numel() < 10_000))
def test_a_gpu(target, case):
    layer, x, _ = case
    torch._dynamo.reset()
    assert error(on_target(target, layer, x)(x), by_gemms(layer)(x)) < 1e-5
