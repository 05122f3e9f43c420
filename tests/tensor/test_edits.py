"""Changes to a stored weight: undone ones leave no trace, and ones that rounding would lose are refused."""

import peft
import pytest
import torch
from harness import assert_same_state, error
from torch import nn

from quantpass import Recipe, errors, quantize_
from quantpass.tensor import edits

pytestmark = pytest.mark.by_definition


@pytest.mark.parametrize(
    ("dtype", "recipe", "settings", "safe"),
    [
        (torch.float32, Recipe(), {}, False),
        (torch.bfloat16, Recipe(), {}, True),
        (torch.float32, Recipe("fp8"), {}, False),
        (torch.float32, Recipe(), {"use_dora": True}, False),
    ],
    ids=["int8", "bf16, safely", "fp8", "DoRA"],
)
def test_swapping_merged_adapters_gives_the_base_back(dtype, recipe, settings, safe):
    base = quantize_(nn.Sequential(nn.Linear(128, 128)).to(dtype), recipe)
    first, x = base[0].weight.dequantize(), torch.randn(8, 128, dtype=dtype)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["0"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config).eval()
    layer = model.base_model.model[0]
    for _ in range(3 * edits.MOST_CHANGES):
        layer.lora_B["default"].reset_parameters()
        expected = model(x)
        layer.merge(safe_merge=safe)
        assert error(model(x), expected) < 0.06
        assert error(layer.base_layer.weight.dequantize(), first) > 0.1
        layer.unmerge()
        assert torch.equal(layer.base_layer.weight.dequantize(), first)
    assert layer.base_layer.weight._contents.edits is None, "the first codes are not kept twice"


def test_two_changes_undone_in_any_order():
    weight, (one, other) = quantize_(nn.Linear(64, 64)).weight, torch.randn(2, 64, 64) / 50
    first = weight.dequantize()
    weight.add_(one).add_(other).sub_(one)
    assert error(weight.dequantize(), first + other) < 0.02
    assert torch.equal(weight.sub_(other).dequantize(), first)


def test_a_change_that_is_only_mostly_undone_stays():
    weight, change = quantize_(nn.Linear(64, 64)).weight, torch.randn(64, 64) / 50
    expected, change[3] = weight.dequantize(), 0
    expected[3] += 0.02
    weight.add_(change).sub_(change.index_fill(0, torch.tensor(3), -0.02))
    assert error(weight.dequantize()[3], expected[3]) < 0.02


@pytest.mark.parametrize(
    "step",
    [
        lambda weight: torch.optim.Adam([weight], lr=2e-5).step(),
        lambda weight: torch.optim.Adam([weight], lr=2e-5, foreach=True).step(),
        lambda weight: weight.data.add_(weight.grad, alpha=-1e-5),
        lambda weight: setattr(weight, "data", weight.data - 1e-5 * weight.grad),
    ],
    ids=["Adam", "foreach", "through data", "assigned"],
)
def test_training_steps_are_refused_and_change_nothing(step):
    layer = quantize_(nn.Linear(64, 64, bias=False))
    before = nn.Linear(64, 64, bias=False)
    before.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    layer.requires_grad_(True).weight.grad = torch.randn(64, 64)
    with pytest.raises(errors.WeightError):
        step(layer.weight)
    assert_same_state(layer, before)


def test_roundings_cannot_pile_up():
    weight = quantize_(nn.Linear(64, 64)).weight
    for _ in range(edits.MOST_CHANGES):
        weight.add_(torch.randn(64, 64) / 50)
    with pytest.raises(errors.WeightError, match="each rounds it again"):
        weight.add_(torch.randn(64, 64) / 50)
    weight.copy_(values := torch.randn(64, 64))
    assert error(weight.add_(1).dequantize(), values + 1) < 0.02
