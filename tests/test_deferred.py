"""`quantize_` on the meta device."""

import copy

import blocks
import pytest
import torch
from harness import assert_same_state
from torch import nn

from quantpass import Recipe, calibrate, errors, load, quantize_, save

pytestmark = pytest.mark.by_definition


def make():
    return nn.Sequential(blocks.gelu_block(100), nn.Linear(100, 2000))


def by_load(blank, floats, folder):
    save(floats, folder)
    load(blank, folder)


def by_budget(blank, floats, folder):
    save(floats, folder)
    load(blank, folder, budget="1MB", device="cpu")


def by_copying(blank, floats, folder):
    blank.to_empty(device="cpu").load_state_dict(floats.state_dict())


def by_assigning(blank, floats, folder):
    for block, source in zip(blank, floats, strict=True):
        block.load_state_dict(source.state_dict(), assign=True)


@pytest.mark.parametrize("fill", [by_load, by_budget, by_copying, by_assigning])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe("fp8", "static", smooth=0.5)], ids=["int8", "calibrated fp8"])
def test_values_are_quantized_when_they_arrive(fill, recipe, tmp_path):
    floats = make()
    recipe = calibrate(floats, [torch.randn(9, 100)], recipe) if recipe.smooth else recipe
    blank = copy.deepcopy(quantize_(blocks.on_meta(make), recipe))
    fill(blank, floats, tmp_path)
    assert_same_state(blank, quantize_(floats, recipe))


def test_a_weight_with_no_values_is_not_mistaken_for_one_that_has_them(tmp_path):
    layer = quantize_(nn.Linear(64, 8, False, "meta")).to_empty(device="cpu")
    assert layer.weight.dequantize().isnan().all()
    with pytest.raises(errors.CheckpointError, match="no values yet"):
        save(layer, tmp_path)
    with pytest.raises(errors.WeightError, match="no values yet"):
        quantize_(nn.Linear(64, 8, False)).weight.copy_(layer.weight)
