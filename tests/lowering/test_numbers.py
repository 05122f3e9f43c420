"""Values that break quantizers, through the whole pipeline."""

import blocks
import pytest
import torch
from grids import crossed, slow
from harness import DEVICES, FLOATS, Definition, dynamic, error, on_target
from torch import nn

from quantpass import Recipe
from quantpass.core import numerics

WEIGHT_ONLY = Recipe(activations="float")
# A kernel and the definition may round a 16-bit output, or a code on a boundary, differently.
CLOSE = {torch.float32: 5e-4, torch.bfloat16: 8e-3, torch.float16: 2e-3}

pytestmark = pytest.mark.parametrize("target", DEVICES)


@pytest.mark.parametrize(("n", "dtype"), crossed([72, 1200], FLOATS))  # A layer, and a head.
def test_zeros_stay_exact_and_faults_stay_in_their_row(target, dtype, n):
    layer = nn.Linear(70, n, dtype=dtype)
    layer.weight[3] = 0
    x = dynamic(torch.randn(20, 70, dtype=dtype))
    x[1] = 0
    run = on_target(target, layer, x)
    clean = run(x)
    assert error(clean, Definition(layer)(x)) < CLOSE[dtype]
    assert torch.equal(clean[1], layer.bias)
    assert torch.equal(clean[:, 3], layer.bias[3].expand(20))

    x[0, 69], x[2, 0], x[17, 5] = torch.nan, torch.inf, -torch.inf
    for rows in (20, 4):
        y, bad = run(x[:rows]), ~x[:rows].isfinite().all(1)
        assert not y[bad].isfinite().any()
        assert torch.equal(y[~bad], clean[:rows][~bad])


@pytest.mark.parametrize("recipe", [Recipe(), WEIGHT_ONLY], ids=["dynamic", "weight-only"])
def test_large_fp16_activations_stay_finite(target, recipe):
    layer = nn.Linear(1024, 40, dtype=torch.float16)
    x = (torch.randn(6, 1024) * 50).half()
    x[0, :64] = numerics.rotate(torch.eye(64)[:1] * 160_000)  # Rotation sums these past fp16's largest value.
    expected = layer(x)
    assert expected.isfinite().all()
    assert error(on_target(target, layer, x, recipe=recipe)(x), expected) < 0.03


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_row_does_not_depend_on_its_batch(target, dtype):
    layer, x = nn.Linear(200, 100, dtype=dtype), dynamic(torch.randn(70, 200, dtype=dtype))
    run = on_target(target, layer, x)
    whole = run(x)
    for rows in (2, 4, 5, 16, 17):
        assert torch.equal(run(x[-rows:].clone()), whole[-rows:])
    assert torch.equal(on_target(target, layer, x[:1].clone())(x[:1].clone()), whole[:1])


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_scales_keep_fp32_precision_in_a_16_bit_model(target, dtype):
    # A scale of 2e-8 is zero in fp16, and bf16 would round it by up to 0.4%.
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.copy_(torch.eye(64) * 3e-6)
    layer.to(dtype)
    x = (torch.randint(-1, 2, (8, 64)) * 1024).to(dtype)
    assert torch.equal(on_target(target, layer, x, recipe=Recipe(rotate=False))(x), layer(x))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_autocast_gives_the_eager_dtype(target, dtype):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), torch.randn(2, 5, 64)
    with torch.autocast("cpu", dtype):
        y, expected = on_target(target, model, x)(x), model(x)
    assert y.dtype == dtype
    assert 0 < error(y, expected) < 0.03


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (Recipe(rotate=False, weight_scale="tensor"), torch.float32),
        (Recipe(activation_scale="tensor"), torch.float32),
        slow(WEIGHT_ONLY, torch.float32),
        (WEIGHT_ONLY, torch.bfloat16),
    ],
    ids=["plain", "tensor scale", "weight-only", "weight-only bf16"],
)
def test_recipes(target, recipe, dtype):
    model = nn.Sequential(blocks.llama_mlp(64, 100), nn.Linear(64, 1100)).to(dtype)
    x = dynamic(torch.randn(19, 64, dtype=dtype))
    run = on_target(target, model, x, recipe=recipe)
    for rows in (x, x[:3]):
        assert error(run(rows), Definition(model, recipe)(rows)) < 2 * CLOSE[dtype]
        assert error(run(rows), model(rows)) < 0.025


@pytest.mark.parametrize(("name", "dtype"), crossed(["gelu_block", "llama_mlp", "projections", "ada_block"], FLOATS))
def test_fused_blocks(target, name, dtype):
    model = getattr(blocks, name)(128).to(dtype)
    extra = [torch.randn(3, 384, dtype=dtype)] if name == "ada_block" else []
    run = on_target(target, model, dynamic(torch.randn(3, 7, 128, dtype=dtype), 1), *extra)
    for length in (3, 23):
        x = (torch.randn(3, length, 128) + 1).to(dtype)
        assert error(run(x, *extra), Definition(model)(x, *extra)) < CLOSE[dtype]
        assert error(run(x, *extra), model(x, *extra)) < 0.02
