"""Changes to a stored weight: each is kept, with no more than 8-bit noise, and undone ones leave no trace."""

import copy

import peft
import pytest
import torch
from harness import FORMATS, assert_same_state, error, store_as
from torch import nn

from quantpass import Recipe, errors, quantize_

pytestmark = pytest.mark.by_definition
WRITES = {
    "in place": lambda weight, change: weight.data.add_(change),
    "assigned": lambda weight, change: setattr(weight, "data", weight.data + change),
    "copied into data": lambda weight, change: weight.data.copy_(weight + change),
    "copied": lambda weight, change: weight.copy_(weight + change),
    "by rows": lambda weight, change: weight.__setitem__(torch.arange(len(weight)), weight + change),
    "transposed": lambda weight, change: weight.t().sub_(-change.t()),
}


def stored(name, dtype=torch.float32, sizes=(200, 256)):
    return store_as(name, nn.Sequential(nn.Linear(*sizes)).to(dtype))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [0.002, 0.005, 0.01, 0.05, 1])
def test_a_change_of_any_size_is_kept_however_it_is_written(name, size):
    first = stored(name, sizes=(456, 1024))
    before = first[0].weight.dequantize()
    change = torch.randn_like(before) * size * before.std()
    for way, write in WRITES.items():
        weight = copy.deepcopy(first)[0].weight
        write(weight, change)
        assert weight.scheme.format.bits == 8
        moved = weight.dequantize() - before
        assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05), way
        assert error(before + moved, before + change) < (0.04 if name == "fp8" else 0.011), way


def test_a_tiny_change_adds_far_less_than_a_fresh_rounding():
    weight = stored("int4")[0].weight
    before = weight.dequantize()
    assert 0 < error(weight.add_(torch.randn_like(before) * 1e-4 * before.std()).dequantize(), before) < 0.002


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FORMATS)
def test_its_own_values_and_scaled_rows_keep_the_codes(name, dtype):
    weight, factors = stored(name, dtype)[0].weight, torch.rand(256, 1).to(dtype) + 0.5
    first, codes = weight.dequantize(), weight.codes
    for write in WRITES.values():
        write(weight, torch.zeros_like(first))
    assert torch.equal(weight.dequantize(), first)
    weight.div_(3)
    weight.data = weight.data * factors
    assert torch.equal(weight.codes, codes)
    assert error(weight.dequantize().float(), first.float() / 3 * factors) < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", FORMATS)
def test_new_rows_keep_the_format_and_the_other_rows(name):
    weight, rows = stored(name)[0].weight, torch.randn(3, 200) / 30
    first, scheme = weight.dequantize(), weight.scheme
    weight[:3] = rows
    weight[3].zero_()
    weight.data = torch.cat([weight.dequantize(), rows])
    assert weight.scheme.dtype == scheme.dtype
    assert torch.equal(weight.dequantize()[4:-3], first[4:])
    assert not weight.dequantize()[3].any()
    assert error(weight.dequantize()[[0, 1, 2, -3, -2, -1]], rows.repeat(2, 1)) < 0.13


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("int4"), Recipe("fp8", weight_scale="tensor")])
def test_loading_floats_gives_what_quantizing_them_does(recipe):
    floats, other = nn.Linear(200, 256), nn.Linear(200, 256)
    model = quantize_(copy.deepcopy(floats), recipe)
    for each in (floats, other):
        model.load_state_dict(each.state_dict())
        assert_same_state(model, quantize_(copy.deepcopy(each), recipe))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"), [("int8", torch.bfloat16), *((name, torch.float32) for name in FORMATS)], ids=str
)
def test_swapping_merged_adapters_gives_the_base_back(name, dtype, dora, safe):
    base = stored(name, dtype)
    first, x = copy.deepcopy(base[0]), torch.randn(8, 200, dtype=dtype)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["0"], init_lora_weights=False, use_dora=dora)
    model = peft.get_peft_model(base, config).eval()
    layer = model.base_model.model[0]
    for strength in (0.3, 0.003, 0.03) * 3:
        layer.lora_B["default"].weight.normal_(0, strength)
        expected = model(x)
        layer.merge(safe_merge=safe)
        assert error(model(x), expected) < 0.06
        assert not torch.equal(layer.base_layer.weight.dequantize(), first.weight.dequantize())
        layer.unmerge()
        assert_same_state(layer.base_layer, first)
    assert layer.base_layer.weight._contents.edits is None, "the first codes are not kept twice"


def test_a_merged_state_loads_into_the_base_and_can_be_made_4_bit_again():
    base = stored("int4")
    merged, first = copy.deepcopy(base), copy.deepcopy(base)
    merged[0].weight.add_(torch.randn(256, 200) / 50)
    base.load_state_dict(merged.state_dict())
    assert_same_state(base, merged)
    base.load_state_dict(first.state_dict())
    assert_same_state(base, first)
    values = merged[0].weight.dequantize()
    assert quantize_(merged, Recipe("int4"))[0].weight.scheme == first[0].weight.scheme
    assert error(merged[0].weight.dequantize(), values) < 0.12


def test_a_small_change_is_not_undone_with_a_large_one():
    weight, (large, small) = stored("int8")[0].weight, torch.randn(2, 256, 200) * torch.tensor([[[0.02]], [[0.0004]]])
    first = weight.dequantize()
    moved = weight.add_(large).add_(small).sub_(large).dequantize() - first
    assert (moved * small).sum() / small.square().sum() == pytest.approx(1, abs=0.05)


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


def test_many_changes_that_are_each_far_below_a_step_add_up():
    weight, change = stored("int8")[0].weight, torch.randn(256, 200) * 2e-5
    first = weight.dequantize()
    for _ in range(100):
        weight.add_(change)
    assert error(weight.dequantize() - first, 100 * change) < 0.7
