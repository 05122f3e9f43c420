"""Every way in gives a weight the same scheme."""

import copy

import blocks
import pytest
import torch
import transformers
from harness import Definition
from torch import nn

import quantpass as qp
from quantpass import Recipe
from quantpass.exporting import package, program
from quantpass.integrations.transformers import QuantpassConfig

pytestmark = [pytest.mark.by_definition, pytest.mark.real_sizes]


def classifier():
    """Its last layer is 768 to 2."""
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, intermediate_size=64, max_position_embeddings=16
    )
    return transformers.BertForSequenceClassification(config).eval()


def llama(tied):
    """Its key and value projections are too small to gain."""
    return blocks.llama(tied, num_hidden_layers=1, num_key_value_heads=1)


CASES = {
    "a classifier": (classifier, Recipe(smooth=0.5, overrides={"*.query": {"dtype": "fp8"}})),
    "Conv1D, and a tied FP8 head": (
        blocks.gpt2,
        Recipe("fp8", "static", overrides={"lm_head": {"activations": "dynamic", "smooth": 0.5}}),
    ),
    "a head whose embedding is skipped": (lambda: llama(True), Recipe(smooth=0.5, skip="*.embed_tokens")),
    "a head of its own": (
        lambda: llama(False),
        Recipe(smooth=0.5, skip="*.o_proj", overrides={"lm_head": {"activations": "float"}}),
    ),
}


def linear_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | transformers.Conv1D)]


def stored_schemes(layers, weight_of):
    return {
        name: str(weight_of(f"{name}.weight").scheme)
        if isinstance(weight_of(f"{name}.weight"), qp.QuantizedTensor)
        else None
        for name in layers
    }


@pytest.mark.parametrize("case", CASES)
def test_every_way_in_gives_the_same_schemes(case, tmp_path, monkeypatch):
    make, recipe = CASES[case]
    model, inputs = make(), {"input_ids": torch.randint(50, (2, 7)), "return_dict": False}
    model.config.use_cache, layers = False, linear_layers(model)
    recipe = qp.calibrate(model, [inputs], recipe)
    expected = stored_schemes(layers, qp.quantize_(copy.deepcopy(model), recipe).get_parameter)
    assert len(set(expected.values())) > 1
    assert {name for name in layers if recipe.calibration.layers[name]} == {name for name in layers if expected[name]}

    (compiled := Definition(model, recipe))(**inputs)
    choices = [decision.choice for unit in compiled.units for decision in unit.decisions]
    assert {choice.layer: choice.scheme and str(choice.scheme) for choice in choices} == expected

    report = qp.explain(model, recipe=recipe, **inputs)
    assert {layer.name: layer.scheme and layer.scheme.removesuffix(", smoothed") for layer in report.layers} == expected

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=QuantpassConfig(recipe))
    assert stored_schemes(layers, loaded.get_parameter) == expected

    traced = []
    monkeypatch.setattr(
        program, "to_aten", lambda given, to_aten=program.to_aten: traced.append(given) or to_aten(given)
    )
    monkeypatch.setattr(package, "_compile", lambda *args: None)
    qp.export(model, inputs, tmp_path / "model.pt2", recipe=recipe)
    assert stored_schemes(layers, traced[0].state_dict.get) == expected


def test_a_tiny_layer_stays_in_float_with_its_reason():
    model, x = nn.Sequential(nn.Linear(768, 768), nn.Linear(768, 2)), torch.randn(3, 768)
    assert [isinstance(layer.weight, qp.QuantizedTensor) for layer in qp.quantize_(model)] == [True, False]
    assert [layer.reason for layer in qp.explain(model, x).layers] == [None, "too small to gain"]


def test_some_rows_of_a_weight_are_planned_as_all_of_it():
    model = blocks.Layers(lambda m, x: x @ m.linear.weight[:2].t(), linear=nn.Linear(64, 2048))
    x, recipe = torch.randn(3, 64), Recipe("fp8")
    (floats,), (stored,) = qp.explain(model, x, recipe=recipe).layers, qp.explain(qp.quantize_(model, recipe), x).layers
    assert floats.scheme == stored.scheme == "fp8 dynamic, rotated"
