"""Folders as the commands meet them: incomplete, unusual, or from another tool."""

import json
import sys
from unittest import mock

import pytest
import torch
import transformers
from command_line import SIZES, result, text_model
from harness import error
from safetensors.torch import load_file, save_file

from quantpass import errors
from quantpass.checkpoints.reader import open_folder
from quantpass.compiler.eager import on_cpu
from quantpass.tools import hub, samples
from quantpass.tools.cli import main
from quantpass.tools.models import load_workload
from quantpass.tools.workload import Request

pytestmark = pytest.mark.by_definition


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_layer_that_the_files_lack_is_not_made_up(tmp_path):
    text_model(tmp_path)
    edit(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(errors.ModelError, match=r"lacks model\.layers\.1\."):
        hub.load_model(str(tmp_path), "auto")


def test_a_head_that_only_the_config_has_is_named(capsys, tmp_path):
    name = text_model(tmp_path / "bert", transformers.BertModel)
    edit(tmp_path / "bert" / "config.json", architectures=["BertForMaskedLM"])
    assert main(["convert", name, str(tmp_path / "out")]) == 0
    assert "converted without its head" in capsys.readouterr().err
    assert not any("cls." in name for name in open_folder(tmp_path / "out").paths)
    assert type(hub.load_model(str(tmp_path / "out"), "auto")) is transformers.BertModel
    edit(tmp_path / "bert" / "config.json", architectures=["BertForSequenceClassification"])
    assert main(["eval", name]) == 2
    assert "random answers. Add --no-head" in capsys.readouterr().err


def test_converting_invents_no_pooler_bias_or_norm(capsys, tmp_path):
    name = text_model(tmp_path / "bert", transformers.BertForMaskedLM)
    result(capsys, "convert", name, str(tmp_path / "out"), "--no-head")
    assert not any("pooler" in name for name in open_folder(tmp_path / "out").paths)
    tensors = load_file(path := tmp_path / "bert" / "model.safetensors")
    save_file({key: t.clone() for key, t in tensors.items() if not key.endswith("query.bias")}, path, {"format": "pt"})
    assert main(["convert", name, str(tmp_path / "other")]) == 2
    assert "lacks bert.encoder.layer.0.attention.self.query.bias" in capsys.readouterr().err


def test_converting_keeps_the_steps_of_a_sentence_transformer(capsys, tmp_path):
    name = text_model(tmp_path / "float", transformers.BertModel)
    steps = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    for path in [*steps, "onnx/model.onnx"]:
        (tmp_path / "float" / path).parent.mkdir(exist_ok=True)
        (tmp_path / "float" / path).write_text(path)
    for _ in range(2):
        result(capsys, "convert", name, str(out := tmp_path / "out"))
    assert [(out / path).read_text() for path in steps] == steps
    assert not (out / "onnx").exists()
    assert main(["convert", text_model(tmp_path / "plain"), str(out)]) == 2
    assert "is not from this model" in capsys.readouterr().err


def test_every_command_gives_the_model_all_of_the_tokenizers_inputs(capsys, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "and"]
    (tokenizer := transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})).save_pretrained(tmp_path)
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=40, initializer_range=0.1, **SIZES)
    (model := transformers.BertForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert list(load_workload(Request(str(tmp_path))).batches[0].kwargs)[:3] == names
    written = result(capsys, "export", str(tmp_path), package := str(tmp_path / "m.pt2"), "--tokens", "16")
    run = torch._inductor.aoti_load_package(package)
    assert written["inputs"] == json.loads(run.get_metadata()["quantpass.inputs"]) == dict.fromkeys(names, "int64")
    pairs = tokenizer(["the a", "of"], ["and", "the a of and " * 5], padding=True, return_tensors="pt")
    ids, mask, segments = (pairs[name] for name in names)
    assert error(scores := run(ids, mask, segments), model(**pairs).logits) < 0.05
    assert torch.equal(run(ids.int(), mask.bool(), segments.t().contiguous().t()), scores)
    for wrong in ([ids.repeat(1, 2), mask.repeat(1, 2), segments.repeat(1, 2)], [ids, mask[:, 1:], segments]):
        with pytest.raises(RuntimeError):
            run(*wrong)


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
    assert main(arguments) == 2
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
    (text := tmp_path / "text.txt").write_text(samples.built_in_text())
    result(capsys, "calibrate", name, recipe, "--text", str(text), "--batches", "1", "--smooth", "0.5")
    arguments = ["convert", name, str(tmp_path / "out"), "--recipe", recipe]
    assert main(arguments) == 2
    assert "add --no-head" in capsys.readouterr().err
    result(capsys, *arguments, "--no-head")
    assert (
        hub.load_model(str(tmp_path / "out"), "auto").encoder.layer[0].intermediate.dense.weight.pre_scale is not None
    )


@pytest.mark.by_definition
def test_generate_compiles_only_when_asked(capsys, tmp_path):
    arguments = ["generate", text_model(tmp_path, num_hidden_layers=2), "The harbour was", "--max-tokens", "4"]
    graphs = torch._dynamo.utils.counters["stats"]
    expected = result(capsys, *arguments)["text"]
    assert not graphs["unique_graphs"]
    assert result(capsys, *arguments, "--compile")["text"] == expected
    assert graphs["unique_graphs"]


@pytest.mark.by_definition
def test_the_commands_take_an_int8_cache(capsys, tmp_path):
    folder, flag = text_model(tmp_path / "float", num_hidden_layers=1), ("--kv-cache", "int8")
    assert 30 < result(capsys, "eval", folder, "--batches", "1", "--skip", "*", *flag)["sqnr_db"] < 90
    for name, more in (("plain", ()), ("coded", flag)):
        result(capsys, "convert", folder, str(tmp_path / name), *more)
    with mock.patch.object(on_cpu, "to_cache", wraps=on_cpu.to_cache) as coding:
        for name, more, is_coded in (("plain", (), False), ("plain", flag, True), ("coded", (), True)):
            coding.reset_mock()
            result(capsys, "generate", str(tmp_path / name), "The harbour was", "--max-tokens", "2", *more)
            assert coding.called == is_coded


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
