import copy

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers, residual_block
from grids import slow
from harness import DEVICES, Definition, by_gemms, dynamic, error, on_target
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import FileCheck

from quantpass import Recipe, explain, quantize_
from quantpass.runtime import ops
from quantpass.testing import emit

FORMS = {
    "1 x 1": (lambda: nn.Conv2d(8, 20, 1, stride=2, bias=False), (7, 8)),
    "patches": (lambda: nn.Conv2d(8, 20, (2, 3), stride=(2, 3)), (9, 14)),
    "3-D patches": (lambda: nn.Conv3d(8, 20, (1, 2, 2), stride=(2, 2, 2)), (3, 4, 6)),
    "padded 1 x 1": (lambda: nn.Conv2d(8, 20, 1, padding=1), (5, 5)),
    "3 x 3": (lambda: nn.Conv2d(70, 20, 3, padding=1), (5, 6)),
    "channels last": (lambda: nn.Conv2d(64, 20, 3, 2).to(memory_format=torch.channels_last), (7, 6)),
    "1-D": (lambda: nn.Conv1d(8, 20, 5, padding="same", dilation=3), (9,)),
    "3-D": (lambda: nn.Conv3d(8, 20, (3, 1, 2), (1, 2, 1), (1, 0, 2)), (3, 4, 5)),
    "reflected": (lambda: nn.Conv2d(8, 20, 2, 2, padding=1, padding_mode="reflect"), (5, 5)),
    "groups": (lambda: nn.Conv1d(16, 20, 3, groups=2), (9,)),
}


@pytest.mark.by_definition
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_quantized_alike_as_floats_and_stored(name):
    layer = FORMS[name][0]()
    x, stored = torch.randn(2, layer.in_channels, *FORMS[name][1]), quantize_(copy.deepcopy(layer))
    run, again = Definition(layer), Definition(stored)
    assert 1e-3 < error(run(x), layer(x)) < 0.02
    assert run(x).stride() == layer(x).stride()
    assert torch.equal(again(x), run(x))
    assert torch.equal(stored(x), run(x))
    assert run.reasons == again.reasons == [None]
    for model in (layer, stored):
        (row,) = explain(model, x).layers
        assert (row.shape, row.multiply_adds) == (layer.weight.shape, layer(x).numel() * layer.weight[0].numel())
        assert 1e-3 < row.error < 0.02


@pytest.mark.real_sizes
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv2d(3, 64, 7), "each filter reads too few channels to gain"),
        (nn.Conv2d(64, 64, 3, groups=64), "each filter reads too few channels to gain"),
        (nn.Conv2d(64, 3, 3), "too small to gain"),
        (nn.ConvTranspose2d(64, 64, 3), "a transposed convolution"),
    ],
)
def test_those_that_cannot_gain_stay_in_float(layer, reason):
    assert [row.reason for row in explain(layer, torch.randn(1, layer.in_channels, 8, 8)).layers] == [reason]
    assert type(quantize_(layer).weight) is nn.Parameter


def test_an_image_does_not_depend_on_its_batch():
    layer, x = quantize_(nn.Conv2d(64, 20, 3, padding=1)), torch.randn(3, 64, 5, 5)
    x[1] *= 1000
    x[2, 0, 0, 0] = torch.inf
    y = layer(x)
    assert torch.equal(y[:1], layer(x[:1]))
    assert y[2].isnan().all()


def test_a_quiet_part_of_a_clip_keeps_its_precision_at_any_length():
    layer = nn.Conv1d(64, 20, 3, 2, padding=1, bias=False)
    run = on_target("cpu", layer, dynamic(torch.randn(2, 64, 30), 2))
    for length in (29, 64, 67):
        x = torch.randn(2, 64, length)
        x[..., 10:] /= 1000
        assert error(run(x)[..., 8:], layer(x)[..., 8:]) < 0.02


@pytest.mark.parametrize("target", [*DEVICES, slow("sm_75")])
def test_a_residual_block_at_any_size(target):
    model = residual_block()
    run = on_target(target, model, dynamic(torch.randn(2, 64, 6, 7), [0, 2, 3]))
    for size in ((2, 64, 3, 2), (3, 64, 9, 5)):
        x = torch.randn(size)
        assert error(run(x), (Definition if target == "cpu" else by_gemms)(model)(x)) < 2e-3
        assert error(run(x), model(x)) < 0.02
        assert run(x).is_contiguous()


@pytest.mark.parametrize(
    ("target", "name", "recipe", "dtype"),
    [
        ("cpu", "groups", Recipe("fp8"), torch.bfloat16),
        ("sm_89", "3-D", Recipe("fp8"), torch.bfloat16),
        ("sm_90", "1-D", Recipe(activations="float"), torch.float16),
        slow("cpu", "3-D", Recipe(activations="float"), torch.float16),
        slow("sm_80", "patches", Recipe(activation_scale="tensor"), torch.float32),
        slow("portable", "3 x 3", Recipe(activation_scale="tensor"), torch.float32),
    ],
)
def test_other_schemes(target, name, recipe, dtype):
    layer = FORMS[name][0]().to(dtype)
    x = torch.randn(2, layer.in_channels, *FORMS[name][1], dtype=dtype)
    definition = (by_gemms if target.startswith("sm_") else Definition)(layer, recipe)
    assert error(on_target(target, layer, x, recipe=recipe)(x), definition(x)) < 5e-3


def test_the_gpus_launches():
    """Each convolution takes the scale of its images, quantizes them, and is one GEMM with its norm and its ReLU."""
    x = torch.randn(8, 64, 56, 56, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    program = emit(residual_block().bfloat16(), x, target="sm_90")
    gemms = [kernel for kernel in program.kernels if "tl.dot" in kernel.source]
    check = FileCheck()
    for _ in range(2):
        check.check("quantize").check("amax").check("quantize").check("scaled_mm")
    check.check_not("triton_").run(program.calls)
    assert "relu" in gemms[0].name
    assert "sqrt" not in program.source
    assert all("s32.s8.s8" in gemm.ptx and gemm.spill_bytes == 0 for gemm in gemms)


def test_a_folded_batch_norm_follows_its_statistics():
    model, x = residual_block(), torch.randn(2, 64, 4, 4)
    run = Definition(model)
    for change in (lambda: None, lambda: model.norms[0].running_var.mul_(9), lambda: model.norms[1].bias.data.add_(3)):
        change()
        assert error(run(x), model(x)) < 0.02
    assert len(run.units) == 1
    assert "sqrt" not in run.graphs["choose_kernels"]
    assert error(run.compiled.train()(x), model(x)) < 0.03


def masked(layer):
    prune.random_unstructured(layer, "weight", 0.5)
    return layer, lambda: layer.weight_mask.copy_(1 - layer.weight_mask)


def normed(layer):
    parametrizations.weight_norm(layer)
    return layer, lambda: layer.parametrizations.weight.original0.data.mul_(-2)


@pytest.mark.parametrize("wrap", [masked, normed])
@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 32), lambda: nn.Conv1d(8, 20, 3)])
def test_a_computed_weight_is_quantized_once_and_again_when_a_part_changes(wrap, make, monkeypatch):
    from quantpass.core import numerics

    (layer, change), x, calls, quantize = wrap(make()), torch.randn(2, 8, 64), [], numerics.quantize_weight
    monkeypatch.setattr(numerics, "quantize_weight", lambda *args: calls.append(1) or quantize(*args))
    run = Definition(layer)
    for expected in (1, 2):
        assert all(1e-3 < error(run(x), layer(x)) < 0.02 for _ in range(3))
        assert (len(calls), run.reasons) == (expected, [None])
        change()


def test_a_random_weight_is_not_kept():
    run = Definition(Layers(lambda m, x: F.linear(x, F.dropout(m.w)), w=torch.randn(32, 64)))
    run(torch.randn(2, 64))
    assert run.reasons == ["the weight is computed in the graph"]
    assert not run.calls(ops.SCALED_MM)
