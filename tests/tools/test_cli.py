import json
import math
import re
import shlex
from collections import OrderedDict

import pytest
import torch
import transformers
from command_line import result, text_model
from harness import assert_same_state
from PIL import Image
from torch import nn

from quantpass import Recipe, explain, quantize_
from quantpass.core.batches import as_batch
from quantpass.testing import emitter
from quantpass.tools import bench, layer_measurements, samples
from quantpass.tools.arguments import TARGETS
from quantpass.tools.cli import main
from quantpass.tools.evaluate import TokenError
from quantpass.tools.workload import Workload

FACTORIES = """
import torch

def small():
    print("a model may print")
    return torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(8, 64)

def odd_name():
    model, x = torch.nn.Sequential(), torch.randn(8, 64)
    model.add_module("<script>", torch.nn.Linear(64, 64))
    return model, x + 100 * torch.eye(64)[3]

def no_inputs():
    return torch.nn.Linear(4, 4)
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("language"))


def test_bench(capsys):
    rows = result(capsys, "bench", "my_models:small", "--rounds", "2")["results"]
    assert 35 < rows["quantpass"]["sqnr_db"] < 50
    assert rows["torch.compile"]["speedup"] == 1
    torch._dynamo.reset()
    assert main(["bench", "my_models:small", "--rounds", "1"]) == 0
    assert capsys.readouterr().out.count("(cached)") == 2


def test_bench_names_the_layers_that_lose_and_their_skip(monkeypatch):
    times = {64: (1.0, 0.5), 48: (1.0, 1.5)}  # by the layer's outputs
    monkeypatch.setattr(layer_measurements, "_times", lambda rows, weights: times[len(weights[0])])
    model = nn.Sequential(OrderedDict([("wide", nn.Linear(64, 64)), ("narrow[0]", nn.Linear(64, 48))]))
    slower = bench.slower_layers(Workload(model, [as_batch(x := torch.randn(4, 64))]), Recipe())
    text = bench.format_bench({"results": {}, "slower_than_float": slower})
    assert "narrow[0]  1.50x the time" in text
    assert "wide" not in text
    option, pattern = shlex.split(text.rpartition(", or ")[2])
    assert option == "--skip"
    assert [layer.scheme is None for layer in explain(model, x, recipe=Recipe(skip=pattern)).layers] == [False, True]


def test_kernels_shows_each_choice(capsys):
    assert main(["kernels", "my_models:small", "--target", "sm_120"]) == 0
    assert "sm_120-single, over sm_120-paired, sm_120-single-tma, vendor" in capsys.readouterr().out
    assert TARGETS == emitter.TARGETS


def test_bench_and_explain_with_a_budget(capsys, tmp_path):
    offloading = ["my_models:small", "--budget", "8KB", "--offload-folder", str(tmp_path)]
    figures = result(capsys, "bench", *offloading, "--rounds", "2")
    assert figures["results"]["quantpass, offloaded"]["sqnr_db"] == figures["results"]["quantpass"]["sqnr_db"]
    assert figures["offload"]["moved_bytes"] == 0
    assert main(["explain", *offloading]) == 2
    assert "The minimum is 17408 bytes" in capsys.readouterr().err
    assert result(capsys, "explain", "my_models:small", "--budget", "1MB")["offload"]["resident_bytes"] > 64 * 64


def test_eval_of_a_language_model(capsys, language_model):
    figures = result(capsys, "eval", language_model, "--batch", "2", "--tokens", "16", "--batches", "3")
    assert figures["tokens"] == 3 * 2 * 15
    assert 0 < figures["kl"] < 1e-4
    assert figures["perplexity"] == pytest.approx(figures["float_perplexity"], rel=0.01)


def test_calibrate_and_tune_write_recipes_that_the_other_commands_use(capsys, tmp_path, language_model):
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": samples.built_in_text()}), encoding="utf-16")
    given = [language_model, "--text", str(data), "--batch", "2", "--tokens", "16"]
    assert (
        result(capsys, "calibrate", *given, "static.json", "--activations", "static", "--batches", "3")["batches"] == 3
    )
    layers = result(capsys, "explain", *given, "--recipe", "static.json")["layers"]
    assert all(layer["scheme"].startswith("int8 static") for layer in layers)
    result(capsys, "convert", language_model, "stored", "--recipe", "static.json")
    assert [layer["scheme"] for layer in result(capsys, "explain", "stored", *given[1:])["layers"]] == [
        layer["scheme"] for layer in layers
    ]
    tuned = result(capsys, "tune", *given, "tuned.json", "--min-sqnr", "46", "--batches", "4", "--smooth", "none")
    assert tuned["float"]
    assert list(Recipe.load("tuned.json").skip) == tuned["float"]
    for arguments, message in [
        (["explain", *given, "--activations", "static"], "needs calibration"),
        (["explain", *given, "--recipe", "static.json", "--no-rotate"], "cannot go with --rotate"),
        (["calibrate", *given, "out.json", "--dtype", "int4", "--smooth", "none"], "always calibrated with smoothing"),
        (["calibrate", language_model, "out.json"], "needs your data"),
        (["tune", *given, "out.json"], "needs a budget"),
    ]:
        assert main(arguments) == 2
        assert message in capsys.readouterr().err


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    assert main(["explain", "my_models:odd_name", "--html", "page.html"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    before, after = map(float, re.findall(r"</span>([\d.]+)</div>", page))
    assert before > 7 > 3 > after
    assert page.count(" ms<") == 2


def test_export_writes_only_a_package_that_passed_its_check(capsys, monkeypatch, tmp_path, language_model):
    figures = result(capsys, "export", language_model, "a.pt2", "--batch", "1", "--tokens", "8", "--skip", "lm_head")
    assert 30 < figures["sqnr_db"] < 60
    built = (tmp_path / "a.pt2").read_bytes()
    (tmp_path / "a.pt2").write_bytes(old := built + b"old")
    monkeypatch.setattr(
        "quantpass.tools.export.write_package", lambda model, args, path, *rest: path.write_bytes(built)
    )
    assert main(["export", language_model, "a.pt2", "--tokens", "8", "--min-sqnr", "70"]) == 2
    assert "below --min-sqnr 70" in capsys.readouterr().err
    assert (tmp_path / "a.pt2").read_bytes() == old


def test_token_figures_on_a_known_case():
    p, q = torch.tensor([0.9, 0.1]), torch.tensor([0.4, 0.6])
    sums = TokenError()
    sums.add(torch.tensor([[1, 0]]), p.log().expand(1, 2, 2), q.log().expand(1, 2, 2) + 5)
    kl = 0.9 * math.log(0.9 / 0.4) + 0.1 * math.log(0.1 / 0.6)
    expected = {"tokens": 1, "kl": kl, "top1_agreement": 0, "float_perplexity": 1 / 0.9, "perplexity": 1 / 0.4}
    assert sums.means() == pytest.approx(expected, rel=1e-5)


def test_explain_takes_recipe_options(capsys, language_model):
    report = result(capsys, "explain", language_model, "--skip", "lm_head", "--activations", "float", "--no-rotate")
    assert [layer["scheme"] for layer in report["layers"]] == ["int8 weight-only"] * 7 + [None]
    assert report["input"] == "4 x 32"


def test_explain_of_a_picture_model(capsys, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained("vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.new("L", (50, 40), 90).save("grey.png")
    for pictures in ([], ["--image", "grey.png"]):
        assert main(["explain", "vit", "--batch", "2", *pictures]) == 0
        text = capsys.readouterr().out
        assert "input 2 x 3 x 32 x 32" in text
        assert "100.0% of the multiply-adds" in text


@pytest.mark.parametrize(
    ("show", "expected"),
    [
        ("calls", "scaled_mm_1.run("),
        ("rewrite", "quantpass.quantize_weight("),
        ("source", "def call("),
        ("ptx", ".entry"),
    ],
)
def test_kernels(capsys, show, expected):
    assert main(["kernels", "my_models:small", "--target", "sm_90", "--show", show]) == 0
    assert expected in capsys.readouterr().out


def test_every_command_takes_a_converted_folder(capsys, language_model):
    assert result(capsys, "convert", language_model, "int8", "--max-shard-size", "10KB")["bytes"] > 0
    float_model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained("int8"), quantize_(float_model))

    texts = [
        result(capsys, "generate", model, "The harbour was", "--max-tokens", "5") for model in ("int8", language_model)
    ]
    assert texts[0]["text"] == texts[1]["text"] != ""
    report = result(capsys, "explain", "int8")
    assert (report["coverage"], "dequantized" in report["reference"]) == (1, True)
    assert sum("scaled_mm" in name for name in result(capsys, "kernels", "int8", "--target", "sm_80")["launches"]) == 5
    size = ["--batch", "2", "--tokens", "16"]
    own, original = (
        result(capsys, "eval", "int8", *size, "--batches", "1", *more) for more in ([], ["--reference", language_model])
    )
    assert "dequantized" in own["reference"]
    assert 0 < own["kl"] < original["kl"] < 1e-4
    assert result(capsys, "bench", "int8", *size, "--rounds", "1")["results"]["quantpass"]["sqnr_db"] > 35
    assert main(["explain", "int8", "--no-rotate"]) == 2


def test_converting_for_vllm(capsys, language_model):
    result(capsys, "convert", language_model, "vllm", "--format", "compressed-tensors")
    layers = result(capsys, "explain", "vllm")["layers"]
    assert [layer["scheme"] for layer in layers] == ["int8 dynamic"] * 7 + [None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain ./nowhere", "There is no folder ./nowhere"),
        ("explain .", "MODEL is a Hugging Face name"),
        ("explain nothing:here", "Cannot import nothing"),
        ("explain my_models:large", "has no function large"),
        ("explain my_models:no_inputs", "returns (model, inputs)"),
        ("explain my_models:small --batch 2", "makes its own inputs"),
        ("bench my_models:small --skip head", "'head' matches nothing"),
        ("eval my_models:small --activations float --activation-scale tensor", "Drop one of the two"),
        ("kernels my_models:small --show fuse", "fuse_gates"),
        ("kernels my_models:small --show ptx", "no PTX"),
        ("convert LM LM", "would replace the float model"),
        ("convert my_models:small LM", "which quantpass did not write"),
        ("calibrate LM latin.txt --text latin.txt", "would replace latin.txt"),
        ("explain LM --text latin.txt --html ./latin.txt", "would replace latin.txt"),
        ("convert LM out --format compressed-tensors --rotate", "cannot hold rotate"),
        ("convert LM latin.txt", "Cannot write the checkpoint to latin.txt"),
        ("generate LM harbour --max-tokens 31", "at most 32"),
        ("generate my_models:small hello", "needs a tokenizer"),
        ("eval LM --tokens 33", "at most 32 tokens"),
        ("eval LM --text missing.txt", "Cannot read missing.txt"),
        ("eval LM --text empty.txt", "holds 0 tokens"),
        ("eval LM --text latin.txt", "Save it as UTF-8"),
    ],
)
def test_bad_input(capsys, tmp_path, language_model, arguments, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes("Café".encode("latin-1"))
    assert main([language_model if word == "LM" else word for word in arguments.split()]) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
