"""Files that a release wrote must open in every later one. Never write these files again.

They hold tiny layers with random weights. Commit 9d8d629 wrote `pickles` and `distributed`, and b6d80b6 wrote
`version_2`, `version_3` and `version_4_groups`.
tests/sharding opens the distributed checkpoint.
"""

import pkgutil
from pathlib import Path

import blocks
import pytest
import torch
from harness import error
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantpass as qp
from quantpass.checkpoints.loading import read_checkpoint
from quantpass.checkpoints.reader import open_folder

pytestmark = [pytest.mark.by_definition, pytest.mark.real_sizes]
PICKLES = Path(__file__).with_name("pickles")
EXPECTED, IDS = load_file(PICKLES / "expected.safetensors"), torch.arange(40).view(4, 10)
SCHEMES = [
    "int8 dynamic, rotated",
    "int8 static, rotated, one activation scale",
    "int8 dynamic, one weight scale",
    "fp8 dynamic",
    "fp8 weight-only",
]


def assert_is_the_released_model(model):
    assert [str(layer.weight.scheme) for layer in model] == SCHEMES
    torch.testing.assert_close(model(IDS), EXPECTED["output"], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_state_dict(weights_only):
    """Its last layer is too small for today's plan, and stays as it was stored."""
    model = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 70), Conv1D(64, 70), nn.Linear(64, 64), nn.Linear(64, 6))
    model.load_state_dict(torch.load(PICKLES / "state.pt", weights_only=weights_only), assign=True)
    assert_is_the_released_model(model)
    torch.testing.assert_close(torch.compile(model, backend=qp.int8_backend)(IDS), model(IDS))
    assert qp.explain(model, IDS).coverage == 1


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_parameter(weights_only):
    head = torch.load(PICKLES / "head.pt", weights_only=weights_only)
    assert isinstance(head, nn.Parameter)
    assert head.mean_row is not None
    assert torch.equal(head.dequantize(), EXPECTED["head"])


def test_a_state_dict_fills_a_model_of_todays_plan():
    state = torch.load(PICKLES / "state.pt")
    model = qp.quantize_(
        nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 70), Conv1D(64, 70), nn.Linear(64, 64), nn.Linear(64, 6))
    )
    model.load_state_dict(state)
    assert type(model[4].weight) is nn.Parameter
    assert torch.equal(model[4].weight, state["4.weight"].dequantize())


def test_a_whole_model_with_its_calibrated_recipe(tmp_path):
    assert_is_the_released_model(model := torch.load(PICKLES / "model.pt", weights_only=False))
    qp.save(model, tmp_path)
    assert_is_the_released_model(qp.load(model, tmp_path))


def test_a_whole_model_that_was_quantized_on_meta():
    model = torch.load(PICKLES / "deferred.pt", weights_only=False)
    torch.testing.assert_close(model(torch.ones(1, 64)), EXPECTED["deferred"], atol=1e-6, rtol=1e-5)


def test_the_names_in_pickles_of_library_models():
    """Such a pickle holds the library's own classes too, so no file of one would open for long."""
    names = ["integrations.shared.Method", "recipe.Scheme", "choices.Choice"]
    names += [
        f"integrations.{each}.{name}"
        for each in ("transformers", "diffusers")
        for name in ("_Quantizer", "QuantpassConfig")
    ]
    method, scheme, choice, *_ = (pkgutil.resolve_name(f"quantpass.{name}") for name in names)
    assert method("quantpass")
    assert choice(scheme("int8", "dynamic", "row", "row", True), False, None).scheme.rotate


def version_4_model():
    """It has every layout and a grouped format, which came with versions 3 and 4."""

    def forward(m, x):
        rows = m.patches(m.filters(x)).mT
        return m.plain(torch.bmm(rows @ m.experts.mT, m.flipped))

    layers = {"filters": nn.Conv1d(40, 32, 3), "patches": nn.Conv1d(32, 64, 2, 2), "plain": nn.Linear(64, 64)}
    return blocks.Layers(forward, **layers, experts=torch.randn(2, 64, 64) / 8, flipped=torch.randn(2, 64, 64) / 8)


def test_a_checkpoint_of_version_4(monkeypatch):
    folder = Path(__file__).with_name("version_4")
    model, expected = qp.load(version_4_model(), folder), load_file(folder / "expected.safetensors")
    for name in ("filters.weight", "patches.weight", "experts", "flipped", "plain.weight"):
        assert torch.equal(model.get_parameter(name).dequantize(), expected[name])
    assert error(model(expected["x"]), expected["output"]) < 0.02
    # That release rounded a convolution's input as a GPU still does.
    monkeypatch.setattr("quantpass.runtime.image_ops.takes", lambda *layer: False)
    torch.testing.assert_close(model(expected["x"]), expected["output"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["version_2", "version_3", "version_4_groups"])
def test_the_weights_of_other_checkpoints(name):
    folder = Path(__file__).with_name(name)
    (shards := open_folder(folder)).verify()
    tensors, expected = read_checkpoint(shards).tensors, load_file(folder / "expected.safetensors")
    assert {name for name, tensor in tensors.items() if isinstance(tensor, qp.QuantizedTensor)} == expected.keys()
    assert all(torch.equal(tensors[name].dequantize(), values) for name, values in expected.items())
