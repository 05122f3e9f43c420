"""Shapes and strides that break kernels, through the whole pipeline."""

import blocks
import pytest
import torch
import torch.nn.functional as F
from grids import crossed, slow
from harness import DEVICES, FLOATS, Definition, dynamic, error, on_target
from torch import nn

from quantpass import Recipe

pytestmark = pytest.mark.parametrize("target", DEVICES)


def check(target, model, *inputs, recipe=None, bound=5e-4):
    y = on_target(target, model, *inputs, recipe=recipe)(*inputs)
    assert error(y, Definition(model, recipe)(*inputs)) < bound
    assert error(y, model(*inputs)) < 0.025


def bound_for(dtype):
    return max(5e-4, torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (), (1,), (2, 1, 3)], ids=str)
def test_ranks_and_static_row_counts(target, shape):
    check(target, blocks.gelu_block(70), torch.randn(*shape, 70))


def test_no_rows_with_one_activation_scale(target):
    check(target, nn.Linear(70, 8), torch.randn(0, 70), recipe=Recipe(activation_scale="tensor"))


@pytest.mark.parametrize(("dtype", "most"), [*((dtype, 130) for dtype in FLOATS), slow(torch.bfloat16, 4097)], ids=str)
def test_one_program_serves_every_row_count(target, dtype, most):
    layer = nn.Linear(15, 15, dtype=dtype)
    run, definition = on_target(target, layer, dynamic(torch.randn(9, 15, dtype=dtype))), Definition(layer)
    for m in (2, 16, 17, most if target == "sm_90" else 4097):  # The interpreter takes milliseconds a row.
        x = torch.randn(m, 15, dtype=dtype)
        assert error(run(x), definition(x)) < bound_for(dtype)


@pytest.mark.parametrize(
    ("sizes", "dtype"), crossed([(17, 1368, 15), (3, 13653, 15), (17, 15, 13653), (1, 1368, 1368)], FLOATS)
)
def test_odd_widths(target, sizes, dtype):
    m, k, n = sizes
    model = nn.Sequential(blocks.trained(nn.LayerNorm(k)), nn.Linear(k, n)).to(dtype)
    check(target, model, (torch.randn(m, k) + 3).to(dtype), bound=bound_for(dtype))


def test_a_vocabulary(target):
    check(target, nn.Linear(64, 50257), torch.randn(17, 64))


def test_the_widest_row_and_a_narrow_one(target):
    model = blocks.Layers(lambda m, x: m.b(m.a(x)), a=nn.Linear(32768, 1), b=nn.Linear(1, 1))
    check(target, model, torch.randn(2, 32768))


CUTS = {
    "sliced": lambda x: x[:, 0, 3:73],
    "stepped": lambda x: x[:, 1::2, :140:2],
    "transposed": lambda x: x[..., :70].transpose(0, 1),
    "column-major": lambda x: x.flatten()[: 70 * 9].view(70, 9).t(),
    "expanded rows": lambda x: x[0, 0, :70].expand(3, 5, 70),
    "expanded columns": lambda x: x[0, :, :1].expand(6, 70),
}


@pytest.mark.parametrize(("name", "inside"), crossed(CUTS, [False, True]))
def test_strided_inputs(target, name, inside):
    cut = CUTS[name]
    layer, x = nn.Linear(70, 24), torch.randn(4, 6, 150)
    if inside:
        check(target, blocks.Layers(lambda m, x: m.layer(cut(x)), layer=layer), x)
    else:
        check(target, layer, cut(x))


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, x: (y, y.relu()),
        lambda y, x: (y.sin(), y.cos() + 1, y.sum(-1)),
        lambda y, x: y.transpose(1, 2).contiguous().exp(),
        lambda y, x: (y.unflatten(-1, (4, 16)).transpose(1, 2) * x[0, 0, :16]).tanh(),
        lambda y, x: y[..., :32] * F.gelu(y[..., 32:]),
        lambda y, x: (y.double() * 2, (y * x[:, :1]).half()),
        lambda y, x: x.clone().add_(y) * torch.arange(64, device=x.device),
    ],
    ids=["product kept", "several readers", "transposed", "heads", "halves", "other dtypes", "index"],
)
def test_epilogues(target, tail):
    model = blocks.Layers(lambda m, x: tail(m.layer(x), x), layer=nn.Linear(64, 64))
    check(target, model, dynamic(torch.randn(3, 11, 64), 1))


def slices_assigned(y):
    y[:, :2] = y[:, :2].sigmoid()
    y[:, 4:] *= 3
    return y


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, x: (y.t() * x[0], y.view(32, 128) * x.view(-1)[:128], y.view(4, 16, 64) * x[1], y.sigmoid()),
        lambda y, x: (F.pad(y[:, :60], (0, 4)) + x, slices_assigned(y.clone()), F.pad(x[:, 2:] > 0, (2, 0)) * y),
        lambda y, x: (h := (y + x).erf().exp().sin().tanh(), (h.t() + x.t()).contiguous()),
    ],
    ids=["readers of several shapes", "masked reads", "a reader that is read transposed"],
)
def test_epilogues_of_a_square_product(target, tail):
    check(target, blocks.Layers(lambda m, x: tail(m.layer(x), x), layer=nn.Linear(64, 64)), torch.randn(64, 64))


def test_an_input_whose_bits_are_read_as_another_type(target):
    model = blocks.Layers(lambda m, x: m.layer(x.view(torch.bfloat16)), layer=nn.Linear(64, 64).bfloat16())
    check(target, model, torch.randn(5, 64).bfloat16().view(torch.float16), bound=bound_for(torch.bfloat16))


def test_a_depth_that_is_a_product_of_dynamic_sizes(target):
    model = blocks.Layers(lambda m, x: m.layer(F.layer_norm(x, x.shape[-1:]).flatten(2)), layer=nn.Linear(128, 64))
    x = torch.randn(2, 3, 8, 16)
    torch._dynamo.maybe_mark_dynamic(x, [2, 3])
    check(target, model, x)


def test_a_stride_that_is_a_sum_and_modulation_rows_that_are_a_product(target):
    def forward(m, x, scale):
        h = torch.cat([x[:, :1], m.a(F.layer_norm(x, (64,)) * (1 + scale))], 1).cumsum(1)
        return m.b(h[:, 1]) + h[:, 2]

    model = blocks.Layers(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    check(target, model, *(dynamic(torch.randn(3, 5, 64), [0, 1]) for _ in range(2)), bound=5e-3)


def test_a_single_output(target):
    check(target, nn.Linear(64, 1), torch.rand(1, 64))


def test_a_norm_that_also_feeds_the_residual(target):
    def forward(m, x):
        h = m.norm(x)
        return h + m.layer(h), h

    model = blocks.Layers(forward, norm=blocks.trained(nn.LayerNorm(70)), layer=nn.Linear(70, 70))
    check(target, model, dynamic(torch.randn(2, 9, 70), 1))
