import copy
import dataclasses

import blocks
import pytest
import torch
from harness import Definition, assert_same_state, error
from torch import nn

import quantpass as qp
from quantpass import Recipe, errors
from quantpass.calibration import gptq
from quantpass.tools.cli import main

pytestmark = pytest.mark.by_definition


@pytest.fixture
def correlated():
    """A model, and batches whose columns are far from independent and differ in size."""
    mixing = torch.randn(24, 128) * torch.randn(128).exp()
    return nn.Sequential(nn.Linear(128, 70), nn.Tanh(), nn.Linear(70, 64)), list(torch.randn(4, 200, 24) @ mixing / 9)


def error_with(recipe, model, x):
    return error(qp.quantize_(copy.deepcopy(model), recipe)(x), model(x))


def test_a_pre_scale_helps_and_gptq_helps_more(correlated, monkeypatch):
    model, (x, *batches) = correlated
    monkeypatch.setattr(gptq, "_PASS_BYTES", 1)
    recipes = [qp.calibrate(model, iter(batches), Recipe("int4", rounding=way)) for way in ("nearest", "gptq")]
    bare, scaled, fitted = (error_with(recipe, model, x) for recipe in (Recipe("int4"), *recipes))
    assert fitted < 0.8 * scaled < 0.72 * bare
    assert error_with(dataclasses.replace(recipes[1], rounding="nearest"), model, x) == scaled


def test_gptqs_codes_serve_every_way_in_and_no_other_weight(correlated, tmp_path):
    model, (x, *batches) = correlated
    qp.calibrate(model, batches, Recipe("int4", rounding="gptq", group_size=32)).save(tmp_path)
    recipe = Recipe.load(tmp_path)
    expected = qp.quantize_(copy.deepcopy(model), recipe)(x)
    assert error(Definition(model, recipe)(x), expected) < 1e-3
    assert qp.explain(model, x, recipe=recipe).layers[0].scheme == "int4g32 dynamic, rotated, smoothed"
    with pytest.raises(errors.RecipeError, match="no GPTQ codes"):
        qp.quantize_(model, dataclasses.replace(recipe, group_size=64))
    model[0].weight[0, 1] += 0.01
    with pytest.raises(errors.RecipeError, match="chose the codes of 0 for other values"):
        qp.quantize_(model, recipe)


def test_settings_that_cannot_apply():
    with pytest.raises(errors.RecipeError, match="only to 4-bit weights"):
        Recipe(group_size=32)
    with pytest.raises(errors.RecipeError, match="rounding='gptq', which needs calibration"):
        qp.quantize_(nn.Linear(64, 64), Recipe("int4", rounding="gptq"))


def test_heads_embeddings_and_convolutions_keep_8_bits_unless_named():
    def dtypes(model, **fields):
        weights = qp.quantize_(model, Recipe("int4", **fields)).parameters()
        return [weight.scheme.dtype for weight in weights if weight.dim() > 1]

    assert dtypes(blocks.llama(tied=False, num_hidden_layers=1)) == ["int8", *["int4"] * 7, "int8"]
    assert dtypes(blocks.llama(num_hidden_layers=1), overrides={"lm_head": {"dtype": "int4"}}) == ["int4"] * 8
    assert dtypes(nn.Conv1d(64, 64, 3)) == ["int8"]


def test_tune_fills_its_bytes_where_they_gain_most(correlated):
    model, batches = correlated
    sizes, found = [], []
    for limit in (12_600, 16_000, 21_000):
        recipe = qp.tune(model, batches, max_bytes=limit)
        weights = qp.quantize_(copy.deepcopy(model), recipe).parameters()
        sizes.append(sum(each._contents.nbytes if each.dim() > 1 else each.nbytes for each in weights))
        found.append(error_with(recipe, model, batches[0]))
        assert sizes[-1] <= limit
    assert found[0] > found[1] > found[2]
    with pytest.raises(errors.CalibrationError, match="bytes at least"):
        qp.tune(model, batches, max_bytes="1KB")
    with pytest.raises(errors.CalibrationError, match="That accuracy takes"):
        qp.tune(model, batches, max_bytes=12_600, min_sqnr=30)
    tuned = qp.tune(model, batches, min_sqnr=30, recipe=Recipe("int4"))
    assert [fields["dtype"] for fields in tuned.overrides.values()] == ["int8"] * 2


def test_convert_makes_its_own_sample(tmp_path, capsys):
    model, ids = blocks.with_outliers(blocks.llama()), torch.randint(1100, (2, 30))
    model.save_pretrained(tmp_path / "float")
    command = ["convert", str(tmp_path / "float"), str(tmp_path / "int4"), "--dtype", "int4"]
    assert main([*command, "--rounding", "gptq"]) == 2
    assert "Give it --text" in capsys.readouterr().err
    assert main(command) == 0
    converted, expected = type(model).from_pretrained(tmp_path / "int4"), model(ids).logits
    assert_same_state(qp.load(blocks.on_meta(blocks.llama), tmp_path / "int4"), converted)
    bare = qp.quantize_(model, Recipe("int4"))
    assert error(converted(ids).logits, expected) < 0.8 * error(bare(ids).logits, expected)


def test_lora_on_top():
    import peft

    base = qp.quantize_(blocks.llama(), Recipe("int4"))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with torch.enable_grad():
        model(ids := torch.randint(1100, (2, 9)), labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    assert error(Definition(blocks.logits(model))(ids), model(ids).logits) < 0.01
