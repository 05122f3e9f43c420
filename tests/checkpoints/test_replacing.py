"""No save destroys what cannot be made again from it."""

import json

import blocks
import pytest
import torch
import transformers
from harness import assert_same_state
from torch import nn

import quantpass.integrations.diffusers
import quantpass.integrations.transformers  # noqa: F401
from quantpass import Recipe, errors, load, quantize_, save

pytestmark = pytest.mark.by_definition
WRITERS = {
    "save": save,
    "compressed-tensors": lambda model, folder: save(model, folder, format="compressed-tensors"),
    "save_pretrained": lambda model, folder: model.save_pretrained(folder),
}
RECIPE = Recipe(rotate=False, skip=["lm_head"])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_bin(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "write_floats",
    [
        save,
        WRITERS["save_pretrained"],
        lambda model, folder: model.save_pretrained(folder, max_shard_size="50KB"),
        as_bin,
    ],
    ids=["ours", "one file", "shards", "bin"],
)
def test_a_float_model_is_never_replaced(tmp_path, write_floats, writer):
    write_floats(model := blocks.llama(), tmp_path)
    before = files(tmp_path)
    with pytest.raises(errors.CheckpointError, match="Choose another folder"):
        WRITERS[writer](quantize_(model, RECIPE), tmp_path)
    assert files(tmp_path) == before


def test_nor_by_diffusers(tmp_path):
    (model := blocks.flux()).save_pretrained(tmp_path)
    before = files(tmp_path)
    with pytest.raises(errors.CheckpointError, match="did not write"):
        quantize_(model).save_pretrained(tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("make", [blocks.llama, blocks.flux])
@pytest.mark.parametrize("order", [1, -1])
def test_our_writers_replace_each_other_whole(tmp_path, make, order):
    for writer in ("save", "save_pretrained")[::order]:
        WRITERS[writer](model := quantize_(make()), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    assert_same_state(type(model).from_pretrained(tmp_path), model)
    assert_same_state(load(make(), tmp_path), model)


def test_diffusers_does_not_follow_a_stale_index(tmp_path):
    save(quantize_(blocks.flux()), tmp_path)
    (model := blocks.flux()).save_pretrained(other := tmp_path / "other")
    (other / (name := "diffusion_pytorch_model.safetensors")).rename(tmp_path / name)
    with pytest.raises(errors.CheckpointError, match="two checkpoints"):
        type(model).from_pretrained(tmp_path)


def test_a_save_pretrained_that_was_cut_off_does_not_mix_two_models(tmp_path):
    for scale, name in enumerate(("old", "new"), 1):
        for weight in (model := blocks.llama()).parameters():
            weight.data *= scale
        quantize_(model).save_pretrained(tmp_path / name, max_shard_size="50KB")
    first = min((tmp_path / "new").glob("*.safetensors"))
    first.replace(tmp_path / "old" / first.name)
    with pytest.raises(errors.CheckpointError, match="different saves"):
        load(blocks.llama(), tmp_path / "old")


def test_save_pretrained_writes_the_state_that_it_is_given(tmp_path):
    model, other = (quantize_(blocks.llama()) for _ in range(2))
    other.model.norm.weight.fill_(3)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), other)


@pytest.mark.parametrize("format", ["quantpass", "compressed-tensors"])
def test_a_users_config_keeps_its_keys(tmp_path, format):
    (path := tmp_path / "config.json").write_text(json.dumps(mine := {"labels": ["cat", "dog"]}))
    for _ in range(2):
        save(model := quantize_(nn.Sequential(nn.Linear(64, 64)), Recipe(rotate=False)), tmp_path, format=format)
    assert json.loads(path.read_text()).items() >= mine.items()
    assert_same_state(load(nn.Sequential(nn.Linear(64, 64)), tmp_path), model)


def test_a_config_that_cannot_be_merged_is_refused(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"dtype": "mine", "labels": []}))
    plain = quantize_(nn.Sequential(nn.Linear(64, 64)), Recipe(rotate=False))
    for model, key in ((plain, "dtype"), (quantize_(blocks.llama(), RECIPE), "labels")):
        with pytest.raises(errors.CheckpointError, match=f"its own value for '{key}'"):
            save(model, tmp_path, format="compressed-tensors")
    assert list(tmp_path.iterdir()) == [path]


def test_a_recipe_replaces_only_a_recipe(tmp_path):
    Recipe().save(path := tmp_path / "recipe.json")
    Recipe("fp8").save(path)
    path.write_text('{"hidden_size": 64}')
    with pytest.raises(errors.RecipeError, match="is not a recipe"):
        Recipe().save(path)
    assert path.read_text() == '{"hidden_size": 64}'
