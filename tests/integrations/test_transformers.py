import copy
from unittest import mock

import blocks
import pytest
import torch
import transformers
from harness import assert_same_state

from quantpass import QuantizedTensor, Recipe, calibrate, errors, load, quantize_, save
from quantpass.integrations.transformers import QuantpassConfig

pytestmark = pytest.mark.by_definition
IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2])
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(),
        Recipe(skip=["lm_head"]),
        Recipe(overrides={"lm_head": {"activations": "float"}, "*": {"rotate": False}}),
    ],
)
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, make, recipe):
    (model := make()).save_pretrained(tmp_path)
    assert_same_state(from_pretrained(tmp_path, quantization_config=QuantpassConfig(recipe)), quantize_(model, recipe))


def test_an_older_transformers_tensor_parallelism_is_refused(tmp_path, monkeypatch):
    save(quantize_(blocks.llama()), tmp_path)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_device_mesh", mock.Mock(size=lambda: 2), raising=False)
    with pytest.raises(errors.ShardingError, match="without DTensors"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2, lambda: blocks.llama(tied=False).bfloat16()])
@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_each_writer_with_each_reader(tmp_path, make, shard):
    model = quantize_(make())
    save(model, tmp_path / "ours", max_shard_size=shard)
    model.save_pretrained(tmp_path / "theirs", max_shard_size=shard)
    from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "again", max_shard_size=shard)
    for folder in tmp_path.iterdir():
        loaded, info = from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        assert all(torch.equal(a, b) for a, b in zip(loaded.parameters(), model.parameters(), strict=True))
        assert type(loaded.lm_head.weight) is QuantizedTensor
        assert all(
            torch.equal(a, b)
            for a, b in zip(load(blocks.on_meta(make), folder).parameters(), model.parameters(), strict=True)
        )


def test_a_calibrated_recipe_applies_while_loading_and_is_not_needed_afterwards(tmp_path):
    (model := blocks.llama(tied=True)).save_pretrained(tmp_path / "float")
    recipe = calibrate(model, [IDS], Recipe(activations="static", smooth=0.5))
    loaded = from_pretrained(tmp_path / "float", quantization_config=QuantpassConfig(recipe))
    assert_same_state(loaded, quantize_(model, recipe))
    loaded.save_pretrained(tmp_path / "stored")
    assert_same_state(from_pretrained(tmp_path / "stored"), model)


def test_generate(tmp_path):
    save(model := quantize_(blocks.llama()), tmp_path)
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (m.generate(IDS, **settings) for m in (from_pretrained(tmp_path), copy.deepcopy(model)))
    assert torch.equal(torch.cat(actual.logits), torch.cat(expected.logits))


def test_the_base_model_and_another_dtype(tmp_path):
    save(model := quantize_(blocks.llama()), tmp_path)
    weight = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16).layers[1].mlp.up_proj.weight
    assert weight.dtype == torch.bfloat16
    assert torch.equal(weight.scales, model.model.layers[1].mlp.up_proj.weight.scales)


def test_a_model_whose_keys_transformers_renames(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(tmp_path / "float")
    model = transformers.ViTModel.from_pretrained(tmp_path / "float", quantization_config=QuantpassConfig())
    model.save_pretrained(tmp_path / "int8")
    assert_same_state(transformers.ViTModel.from_pretrained(tmp_path / "int8"), model)


def test_bad_checkpoints(tmp_path):
    save(quantize_(blocks.llama()), tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(tmp_path, intermediate_size=80)
    with pytest.raises(errors.CheckpointError, match=r"lacks model\.layers\.2"):
        from_pretrained(tmp_path, num_hidden_layers=3)
    with pytest.raises(errors.OptionError, match="Put settings in a Recipe"):
        QuantpassConfig(rotate=False)


@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2])
def test_a_base_models_checkpoint_gives_a_tied_head_its_weight(tmp_path, make):
    save(base := quantize_(make().base_model), tmp_path)
    model = from_pretrained(tmp_path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert torch.equal(model.lm_head.weight, base.get_input_embeddings().weight)


def test_a_float_model_with_a_quantized_ones_config_saves_and_opens(tmp_path):
    (floats := transformers.LlamaForCausalLM(quantize_(blocks.llama()).config)).save_pretrained(tmp_path)
    assert_same_state(from_pretrained(tmp_path), floats)
    assert_same_state(load(blocks.llama(), tmp_path), floats)
