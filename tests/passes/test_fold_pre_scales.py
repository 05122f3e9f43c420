import copy

import blocks
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Definition, error, on_target
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, calibrate, quantize_
from quantpass.runtime import ops
from quantpass.testing import emit

RECIPE = Recipe(overrides={"last": {"smooth": 0.5}})


def gemma(m, x):
    return m.last(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + m.gain))


# Each forward, and whether the vector of `last` can be folded.
CASES = {
    "layer norm": (lambda m, x: m.last(m.norm(x)), True),
    "rms norm": (lambda m, x: m.last(m.rms(x)), True),
    "linear": (lambda m, x: m.last(m.first(x)), True),
    "relu": (lambda m, x: m.last(m.first(x).relu()), True),
    "product": (lambda m, x: m.last(x.tanh() * m.first(x)), True),
    "gemma": (gemma, False),
    "norm with a residual": (lambda m, x: m.last(h := m.norm(x)) + h, False),
    "norm that is returned": (lambda m, x: (m.last(h := m.norm(x)), h), False),
    "gain used twice": (lambda m, x: m.last(m.rms(x)) + m.rms(x + 1), False),
    "square": (lambda m, x: m.last((h := m.first(x)) * h), False),
    "gelu": (lambda m, x: m.last(F.gelu(m.first(x))), False),
    "sum with an input": (lambda m, x: m.last(m.first(x) + x), False),
    "one layer used twice": (lambda m, x: m.last(m.first(x)) + m.first(x + 1), False),
    "regrouped columns": (lambda m, x: m.last(m.wide(x).view(-1, 64)), False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_vector_is_folded_only_where_that_is_safe(case):
    forward, folds = CASES[case]
    norms = {"norm": blocks.trained(nn.LayerNorm(64)), "rms": blocks.LlamaNorm(64), "gain": torch.randn(64)}
    layers = {"first": nn.Linear(64, 64), "wide": nn.Linear(64, 128), "last": nn.Linear(64, 64)}
    used = {name: layer for name, layer in layers.items() if name in forward.__code__.co_names}
    model = blocks.Layers(forward, **used, **norms)
    x = torch.randn(2, 50, 64) * torch.logspace(-1, 1, 64)
    recipe = calibrate(model, [x], RECIPE)
    assert bool(recipe.calibration.layers["last"].input.producers) == folds
    for run in (Definition(model, recipe), Definition(quantize_(copy.deepcopy(model), recipe))):
        assert error(run(x), model(x)) < 0.03
        assert any("pre_scale" in node.kwargs for node in run.calls(ops.QUANTIZE)) != folds


@pytest.mark.parametrize("k", [64, 20])
def test_a_vector_is_folded_into_the_rows_of_a_float_layer(k):
    model, x = nn.Sequential(nn.Linear(k, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(200, k)
    model[0].weight.mul_(torch.logspace(-1, 1, 64)[:, None])
    recipe = calibrate(model, [x], Recipe(smooth=0.5, skip="0"))
    for run in (Definition(model, recipe), Definition(quantize_(copy.deepcopy(model), recipe))):
        assert error(run(x), model(x)) < 0.02
        assert ["pre_scale" in node.kwargs for node in run.calls(ops.QUANTIZE)] == [False]


def test_a_folded_gain_follows_its_parameter():
    model, x = blocks.gelu_block(64), torch.randn(50, 64)
    run = Definition(model, calibrate(model, [x], Recipe(smooth=0.5)))
    run(x)
    model.norm.weight.neg_()
    assert error(run(x), model(x)) < 0.02


@pytest.mark.parametrize("stored", [False, True], ids=["float", "stored"])
@pytest.mark.parametrize("make", [blocks.llama_mlp, blocks.projections])
def test_calibration_adds_no_launch_and_static_scales_leave_no_absmax(make, stored):
    model, x = make(), torch.randn(50, 128)
    recipe = calibrate(model, [x], Recipe(activations="static", smooth=0.5))
    plain = emit(model, x, target="sm_90")
    program = emit(quantize_(model, recipe) if stored else model, x, target="sm_90", recipe=recipe)
    assert len(program.kernels) == len(plain.kernels)
    FileCheck().check("tl.max(").run(plain.kernels[0].source)
    FileCheck().check("FIXED_SCALE").check_not("tl.max(").run(program.kernels[0].source)
    assert "PRE_SCALE" not in program.source


@pytest.mark.parametrize("target", DEVICES)
def test_the_kernels_run_a_calibrated_recipe(target):
    inner = {"mlp": blocks.with_outliers(blocks.llama_mlp()), "last": nn.Linear(128, 40)}
    model, x = blocks.Layers(lambda m, x: m.last(m.mlp(x)), **inner), torch.randn(50, 128)
    recipe = calibrate(model, [x], Recipe(activations="static", smooth=0.5))
    assert error(on_target(target, model, x, recipe=recipe)(x), Definition(model, recipe)(x)) < 2e-3
