"""`quantpass convert` on whole pipelines, and the card that it writes."""

import re

import blocks
import diffusers
import pytest
import torch
import transformers
from harness import assert_same_state

from quantpass import QuantizedTensor, Recipe, quantize_
from quantpass.tools.cli import main

pytestmark = pytest.mark.by_definition


def opened_by_its_card(folder, capsys):
    (lines,) = re.findall(r"```python\n(.*)\n```", (folder / "README.md").read_text(), re.S)
    assert lines in capsys.readouterr().out
    exec(lines, scope := {})
    return scope.get("model") or scope["pipeline"]


def test_the_card_opens_the_folder_and_a_users_own_readme_stays(tmp_path, capsys):
    (model := blocks.llama()).save_pretrained(tmp_path / "float")
    arguments = ["convert", str(tmp_path / "float"), str(out := tmp_path / 'it\'s "int8"')]
    for _ in range(2):
        assert main(arguments) == 0
    assert_same_state(opened_by_its_card(out, capsys), quantize_(model))
    (out / "README.md").write_text("mine")
    assert main(arguments) == 0
    assert (out / "README.md").read_text() == "mine"


@pytest.fixture
def pipeline(tmp_path):
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_attention_heads=2, **sizes))
    vae = diffusers.AutoencoderKL(block_out_channels=(64,), latent_channels=16, shift_factor=0.0)
    parts = dict.fromkeys(("tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    made = diffusers.FluxPipeline(
        scheduler=scheduler, vae=vae, text_encoder=encoder, transformer=blocks.flux(), **parts
    )
    made.save_pretrained(tmp_path / "float")
    return made


def test_a_whole_pipeline(pipeline, tmp_path, capsys):
    arguments = ["convert", str(tmp_path / "float"), str(out := tmp_path / "int8"), "--skip", "transformer.proj_out"]
    assert main(arguments) == 0
    assert "DiffusionPipeline.from_pretrained" in (out / "README.md").read_text()
    absent = dict.fromkeys(("tokenizer", "text_encoder_2", "tokenizer_2"))
    opened = diffusers.DiffusionPipeline.from_pretrained(out, **absent)
    assert_same_state(opened.transformer, quantize_(pipeline.transformer, Recipe(skip="proj_out")))
    assert_same_state(opened.text_encoder, quantize_(pipeline.text_encoder))
    assert_same_state(opened.vae, pipeline.vae)
    assert not isinstance(opened.transformer.proj_out.weight, QuantizedTensor)
    embeddings = {"prompt_embeds": torch.randn(1, 4, 64), "pooled_prompt_embeds": torch.randn(1, 64)}
    assert opened(**embeddings, height=8, width=8, num_inference_steps=1).images[0].size == (8, 8)
    assert main(arguments) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_a_mistyped_pattern_or_a_part_outside_the_pipeline_writes_nothing(pipeline, tmp_path, capsys):
    arguments = ["convert", str(tmp_path / "float"), str(out := tmp_path / "int8")]
    assert main([*arguments, "--skip", "proj_out"]) == 2
    assert "Did you mean '*.proj_out'" in capsys.readouterr().err
    index = tmp_path / "float" / "model_index.json"
    index.write_text(index.read_text().replace('"vae"', '"../float"'))
    assert main(arguments) == 2
    assert "not a folder beside it" in capsys.readouterr().err
    assert not list(out.iterdir())
