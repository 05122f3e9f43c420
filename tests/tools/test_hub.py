"""Folders as the commands meet them: incomplete, unusual, or from another tool."""

import json
import sys

import pytest
import torch
import transformers
from command_line import SIZES, result, text_model

from quantpass import errors
from quantpass.tools import hub, samples
from quantpass.tools.cli import main
from quantpass.tools.workload import Request, load_workload


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_layer_that_the_files_lack_is_not_made_up(tmp_path):
    text_model(tmp_path)
    edit(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(errors.ModelError, match=r"lacks model\.layers\.1\.mlp"):
        hub.load_model(str(tmp_path), "auto")


def test_a_head_that_only_the_config_has_is_named(capsys, tmp_path):
    name = text_model(tmp_path / "bert", transformers.BertModel)
    edit(tmp_path / "bert" / "config.json", architectures=["BertForMaskedLM"])
    assert main(["convert", name, str(tmp_path / "out")]) == 0
    assert "cls.predictions.transform.dense.weight" in capsys.readouterr().err


@pytest.mark.parametrize(("architecture", "keeps"), [("MyLlama", False), ("FSDPLlamaForCausalLM", True)])
def test_a_head_is_dropped_only_with_a_word(capsys, tmp_path, architecture, keeps):
    text_model(tmp_path)
    edit(tmp_path / "config.json", architectures=[architecture])
    assert hasattr(hub.load_model(str(tmp_path), "auto"), "lm_head") == keeps
    assert ("without its head" in capsys.readouterr().err) != keeps


def test_a_folder_with_no_tokenizer_does_not_get_an_empty_one(capsys, tmp_path):
    transformers.BertModel(transformers.BertConfig(vocab_size=100, **SIZES)).save_pretrained(
        source := tmp_path / "bert"
    )
    assert main(["eval", str(source)]) == 2
    assert "has no tokenizer" in capsys.readouterr().err
    result(capsys, "convert", str(source), str(tmp_path / "out"))
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_converting_over_another_models_chat_template(capsys, tmp_path):
    result(capsys, *(arguments := ["convert", text_model(tmp_path / "float"), str(tmp_path / "out")]))
    (tmp_path / "out" / "chat_template.jinja").write_text("{{ messages }}")
    assert main(arguments) == 0
    assert "chat_template.jinja is not from" in capsys.readouterr().err


@pytest.mark.parametrize("format", [None, "quantpass", "compressed-tensors"])
def test_16_bit_models_keep_their_rotary_frequencies_and_generation_settings(capsys, tmp_path, format):
    name = text_model(tmp_path / "float")
    edit(tmp_path / "float" / "generation_config.json", eos_token_id=[5, 7])
    expected = hub.load_model(name, torch.float32).model.rotary_emb.inv_freq
    if format:
        result(capsys, "convert", name, name := str(tmp_path / "out"), "--format", format)
    model, base = (load_workload(Request(name, head=head, dtype=torch.bfloat16)).model for head in (True, False))
    assert model.dtype == base.dtype == torch.bfloat16
    assert torch.equal(base.rotary_emb.inv_freq, expected)
    assert model.generation_config.eos_token_id == [5, 7]


def test_a_masked_language_models_recipe_converts_it(capsys, tmp_path):
    name, recipe = text_model(tmp_path / "bert", transformers.BertForMaskedLM), str(tmp_path / "recipe.json")
    (text := tmp_path / "text.txt").write_text(samples.read_text(None))
    result(capsys, "calibrate", name, recipe, "--text", str(text), "--batches", "1", "--smooth", "0.5")
    arguments = ["convert", name, str(tmp_path / "out"), "--recipe", recipe]
    assert main(arguments) == 2
    assert "add --no-head" in capsys.readouterr().err
    result(capsys, *arguments, "--no-head")
    assert (
        hub.load_model(str(tmp_path / "out"), "auto").encoder.layer[0].intermediate.dense.weight.pre_scale is not None
    )


def test_generate_is_greedy_whatever_the_folder_says(capsys, tmp_path):
    arguments = ["generate", text_model(tmp_path), "The harbour was", "--max-tokens", "8", "--skip", "*"]
    greedy = result(capsys, *arguments)["text"]
    edit(tmp_path / "generation_config.json", num_beams=8)
    assert result(capsys, *arguments)["text"] == greedy


def test_a_decoder_classifies_a_batch_without_a_pad_token(tmp_path):
    workload = load_workload(Request(text_model(tmp_path, transformers.LlamaForSequenceClassification)))
    ids = workload.batches[0].kwargs["input_ids"]
    torch.testing.assert_close(workload.model(ids).logits[:1], workload.model(ids[:1]).logits)


def test_clip_is_sent_to_a_factory(tmp_path):
    config = transformers.CLIPConfig(text_config=SIZES | {"vocab_size": 99}, vision_config=SIZES)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    with pytest.raises(errors.ModelError, match=r"two inputs.*factory"):
        load_workload(Request(str(tmp_path)))


def test_token_limits():
    assert hub.token_limit(transformers.XLNetConfig()) == sys.maxsize
    assert hub.token_limit(transformers.Gemma3Config(text_config={"max_position_embeddings": 77})) == 77
