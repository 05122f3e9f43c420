import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from quantpass import Recipe, calibrate, errors, quantize_


def layer():
    return nn.Sequential(nn.Linear(64, 8))


@pytest.fixture
def saved(tmp_path):
    calibrate(layer(), [torch.randn(50, 64)], Recipe(activations="static", smooth=0.5)).save(tmp_path / "r.json")
    return tmp_path / "r.json"


def test_settings_alone_are_one_file_and_keep_their_order(tmp_path):
    recipe = Recipe(smooth="auto", skip=["é"], overrides={"z*": {"rotate": False}, "*": {"smooth": 0.25}})
    recipe.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.json"]
    assert Recipe.load(tmp_path) == recipe


def test_saving_again_leaves_no_old_vectors(saved):
    (other := calibrate(layer(), [torch.randn(50, 64)])).save(saved)
    assert len(list(saved.parent.iterdir())) == 2
    assert Recipe.load(saved) == other


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_an_editor_saved(saved, encoding):
    expected = Recipe.load(saved)
    saved.write_bytes(("\n" + saved.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert Recipe.load(saved) == expected


def test_version_1_still_opens():
    model = layer()
    model[0].weight.copy_(torch.arange(512).view(8, 64).sin())
    weight = quantize_(model, Recipe.load(Path(__file__).parent / "recipe_version_1"))[0].weight
    assert str(weight.scheme) == "int8 static, rotated, one activation scale"
    assert weight.pre_scale[0] > 5 * weight.pre_scale[-1]
    assert weight.input_scale.item() == pytest.approx(0.0466835, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("", "as JSON"),
        ("[]", "not a JSON object"),
        ('{"version": 3}', "Upgrade quantpass"),
        ('{"version": "1"}', "up to 2. Correct it"),
        ('{"smoth": 0.5}', "Did you mean 'smooth'"),
        ('{"smooth": 2}', r"In .*r\.json: smooth=2"),
        ('{"skip": [], "skip": ["a"]}', "given twice"),
        ('{"calibration": {"tensors": "../x.safetensors"}}', "damaged"),
        ('{"calibration": {"tensors": "x.safetensors"}}', "Copy both files"),
    ],
)
def test_bad_files(tmp_path, text, match):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(errors.RecipeError, match=match):
        Recipe.load(tmp_path / "r.json")


@pytest.mark.parametrize("vector", [torch.ones(63), torch.zeros(64), torch.full((64,), torch.nan)])
def test_vectors_that_kernels_could_not_trust(saved, vector):
    path = saved.with_name(json.loads(saved.read_text())["calibration"]["tensors"])
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()) | {"pre_scale.0": vector}))
    with pytest.raises(errors.RecipeError, match="statistics of 0 do not fit"):
        Recipe.load(saved)
