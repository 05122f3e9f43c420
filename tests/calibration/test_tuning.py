import copy

import blocks
import pytest
import torch
import torch.nn.functional as F
from harness import Definition, assert_same_state, error
from torch import nn

from quantpass import Recipe, errors, explain, quantize_, tune
from quantpass.core.report import decibels

pytestmark = pytest.mark.by_definition
PLAIN = Recipe(rotate=False)


def chain():
    """Layer 2 has an outlier in its input, and layer 4 one in its weights. Neither reaches the output."""

    def forward(m, x):
        for index, layer in enumerate(m.layers):
            x = x + layer(x + m.spike * (index == 2)) * 0.5 if index != 4 else x + layer(x * m.hole) * 0.5
        return x

    model = blocks.Layers(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(7)))
    model.spike, model.hole = 300.0 * F.one_hot(torch.tensor(0), 64), 1.0 - F.one_hot(torch.tensor(0), 64)
    model.layers[2].weight[:, 0], model.layers[4].weight[:, 0] = 0, 9
    return model


def test_only_the_sensitive_layers_move_and_the_budget_holds_on_new_data():
    model, x = chain(), torch.randn(500, 64)
    before = copy.deepcopy(model)
    recipe = tune(model, iter(torch.randn(4, 100, 64)), min_sqnr=42, recipe=PLAIN)
    assert recipe.skip == ("layers.4",)
    assert {name: fields["activations"] for name, fields in recipe.overrides.items()} == {"layers.2": "float"}
    assert decibels(error(Definition(model, PLAIN)(x), model(x))) < 25
    assert decibels(error(Definition(model, recipe)(x), model(x))) > 42
    assert explain(model, x, recipe=recipe).coverage == pytest.approx(6 / 7)
    assert_same_state(model, before)


def test_a_kl_budget_and_one_that_already_holds():
    model, data, x = chain(), list(torch.randn(4, 100, 64)), torch.randn(500, 64)
    logits = Definition(model, tune(model, data, max_kl=1e-4, recipe=PLAIN))(x)
    assert F.kl_div(logits.log_softmax(1), model(x).log_softmax(1), reduction="batchmean", log_target=True) < 1e-4
    loose = tune(model, data, max_kl=10, recipe=PLAIN)
    assert (loose.skip, loose.overrides) == ((), {})


def test_the_batches_that_were_not_fitted_on_have_the_last_word():
    def forward(m, x):
        return m.a(x[:, :64]) + m.b(x[:, 64:])

    model, data = blocks.Layers(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), torch.randn(2, 100, 128)
    model.a.weight[:, 0] = model.b.weight[:, 0] = 0
    data[1, :, 0] = 100
    recipe = tune(model, list(data), min_sqnr=35, recipe=PLAIN)
    assert decibels(error(Definition(model, recipe)(data[1]), model(data[1]))) > 35


def test_the_budget_covers_the_embeddings_that_quantize_stores():
    model, data = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64)), list(torch.randint(50, (2, 200)))
    model[0].weight[:, 0], model[1].weight[:, 0] = 100, 0
    recipe = tune(model, data, min_sqnr=40, recipe=Recipe(rotate=False, activations="float"))
    assert recipe.skip == ("0",)
    assert decibels(error(Definition(quantize_(copy.deepcopy(model), recipe))(data[1]), model(data[1]))) > 40


def test_bad_budgets():
    model, data = chain(), list(torch.randn(2, 100, 64))
    with pytest.raises(errors.CalibrationError, match=r"cannot be met. With only layers\.\d.*dB against min_sqnr=100"):
        tune(model, data, min_sqnr=100, recipe=PLAIN)
    with pytest.raises(errors.CalibrationError, match="got 1 batch"):
        tune(model, data[:1], min_sqnr=30)
    for budget in ({}, {"max_kl": 0}, {"max_kl": "0.1"}, {"min_sqnr": float("nan")}):
        with pytest.raises(errors.OptionError, match=r"max_kl|min_sqnr"):
            tune(model, data, **budget)
