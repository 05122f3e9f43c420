"""Tensor names on disk are transformers' names on disk, in both directions."""

import json

import architectures
import pytest
import torch
import transformers
from harness import assert_same_state
from safetensors import safe_open

import quantpass as qp
from quantpass.checkpoints import naming
from quantpass.integrations.transformers import QuantpassConfig

pytestmark = [pytest.mark.by_definition, pytest.mark.real_sizes]
MODELS = {
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
}


def names_in(folder):
    return {name for path in folder.glob("*.safetensors") for name in safe_open(path, "pt").keys()}  # noqa: SIM118


def description(folder):
    return json.loads(safe_open(next(folder.glob("*.safetensors")), "pt").metadata()["quantpass"])


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    model = architectures.tiny(request.param, MODELS[request.param])
    model.save_pretrained(tmp_path / "float")
    assert not names_in(tmp_path / "float") <= model.state_dict().keys()
    return model


def beyond_matrices(model):
    return [name.removesuffix(".weight") for name, weight in model.named_parameters() if weight.dim() > 2]


def test_every_reader_and_writer_uses_them(model, tmp_path):
    """But for stacks of experts, which stay whole."""
    architectures.check(model, architectures.inputs_for(model), tmp_path)
    for folder in (tmp_path / "ours", tmp_path / "theirs"):
        written = names_in(folder) - set(description(folder)["transient"])
        written = {name for name in written if not name.endswith((".scales", ".pre_scale", ".mean"))}
        assert all(".experts." in name for name in written ^ names_in(tmp_path / "float"))


def test_vllm_gets_them_too(model, tmp_path):
    skip = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)] + ["*.o_proj"]
    skip += ["*.head"] * (model.config.model_type == "gemma3")  # The format has no nn.MultiheadAttention.
    qp.quantize_(
        model, qp.Recipe(rotate=False, skip=skip + beyond_matrices(model) * (model.config.model_type != "mixtral"))
    )
    qp.save(model, folder := tmp_path / "vllm", format="compressed-tensors")
    floats = names_in(tmp_path / "float")
    assert {name for name in names_in(folder) if not name.endswith(".weight_scale")} == floats
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert {name.removesuffix(".weight") for name in floats if name.endswith("o_proj.weight")} <= set(ignored)
    loaded = qp.load(type(model)(model.config), folder)
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    if model.config.model_type != "mixtral":  # Its stored experts were written as floats.
        assert_same_state(loaded, model)


def test_a_folder_with_the_names_in_memory_still_opens(model, tmp_path, monkeypatch):
    """That is how version 1 has them."""
    with monkeypatch.context() as patch:
        patch.setattr(naming, "NAMINGS", [])
        qp.save(qp.quantize_(model, qp.Recipe(skip=beyond_matrices(model))), folder := tmp_path / "old")
    assert description(folder)["version"] == 1
    assert_same_state(qp.load(type(model)(model.config), folder), model)
    assert_same_state(type(model).from_pretrained(folder), model)


def test_converting_gives_what_quantizing_while_loading_does(model, tmp_path):
    from quantpass.tools.cli import main

    assert main(["convert", str(tmp_path / "float"), str(tmp_path / "int8")]) == 0
    assert description(tmp_path / "int8")["version"] == 3
    expected = type(model).from_pretrained(tmp_path / "float", quantization_config=QuantpassConfig())
    assert_same_state(type(model).from_pretrained(tmp_path / "int8"), expected)


@pytest.mark.parametrize(
    "case", [("marian", "MarianForCausalLM"), ("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration")], ids=str
)
def test_an_initializer_that_reads_the_shape_and_a_weight_that_is_split_on_disk(case, tmp_path):
    if not hasattr(transformers, case[1]):
        pytest.skip("needs a newer transformers")
    (model := architectures.tiny(*case)).save_pretrained(tmp_path / "float")
    architectures.check(model, architectures.inputs_for(model), tmp_path)
