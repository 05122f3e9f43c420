import copy
import dataclasses
import gc
import weakref

import blocks
import pytest
import torch
from grids import crossed
from harness import Definition, assert_same_state, error
from offloads import offloaded_copy, same_bits
from torch import nn

from quantpass import Recipe, calibrate, errors, explain, load, quantize_, save
from quantpass.calibration import calibrating
from quantpass.calibration.summary import Summary
from quantpass.runtime import ops


def mlp():
    return blocks.with_outliers(blocks.llama_mlp())


def batches(width=128):
    return [torch.randn(2, 20, width), (torch.randn(30, width),), [torch.randn(1, 2, 9, width)]]


def shared_input(recipe, layer):
    return recipe.calibration.layers[layer].input


@pytest.mark.parametrize(("activations", "rotate"), crossed(["dynamic", "static", "float"], [True, False]))
def test_smoothing_helps_each_recipe_compiled_and_stored(activations, rotate):
    model, x = mlp(), torch.randn(50, 128)
    before, errors_by_smooth = copy.deepcopy(model), {}
    for smooth in (None, 0.5, "auto"):
        recipe = calibrate(
            model, [torch.randn(5000, 128)], Recipe(activations=activations, rotate=rotate, smooth=smooth)
        )
        compiled, stored = Definition(model, recipe)(x), Definition(quantize_(copy.deepcopy(model), recipe))(x)
        assert error(compiled, stored) < 1e-6
        errors_by_smooth[smooth] = error(compiled, model(x))
    assert errors_by_smooth["auto"] < min(0.95 * errors_by_smooth[None], 1.1 * errors_by_smooth[0.5])
    assert_same_state(model, before)


def test_a_fixed_alpha_is_smoothquants_rule():
    model, x = blocks.projections(), torch.randn(400, 128)
    found = shared_input(calibrate(model, x.split(100), Recipe(smooth=0.75)), "k").pre_scale
    peaks = torch.cat([model.q.weight, model.k.weight, model.v.weight]).abs().amax(0)
    expected = peaks**0.25 / model.norm(x).abs().amax(0) ** 0.75
    torch.testing.assert_close(found, expected / expected.log().mean().exp())


def test_the_static_range_clips_a_rare_value_when_that_lowers_the_error():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(20_000, 64)
    x[7, 3] = 30
    scale = shared_input(calibrate(model, [x], Recipe(activations="static", rotate=False)), "0").input_scale
    assert 4 < scale * 127 < 25


def test_memory_does_not_grow_with_the_batches():
    def stream():
        for _ in range(30):
            gc.collect(0)
            assert sum(ref() is not None for ref in seen) <= 2
            seen.append(weakref.ref(x := torch.randn(200, 128)))
            yield x

    seen, summary = [], Summary(128)
    calibrate(mlp(), stream())
    for x in torch.randn(30, 200, 128):
        summary.add(x)
    rows, counts = summary.rows()
    assert (len(seen), len(rows), counts.sum().round()) == (30, 320, 6000)


def test_training_mode_is_set_aside_and_restored():
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64))
    model[1].eval()
    before = copy.deepcopy(model)
    calibrate(model, [torch.randn(20, 64)])
    assert [module.training for module in model] == [True, False, True]
    assert_same_state(model, before)


class Masked(nn.Module):
    def __init__(self, tokens_first):
        super().__init__()
        self.layer, self.tokens_first = nn.Linear(64, 64), tokens_first

    def forward(self, x, attention_mask):
        return self.layer(x.transpose(0, 1) if self.tokens_first else x)


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("keywords", [False, True])
def test_padding_does_not_count(keywords, tokens_first):
    model, x, mask = Masked(tokens_first), torch.randn(3, 10, 64), torch.arange(10) < torch.tensor([[4], [10], [7]])
    spoiled, recipe = torch.where(mask[..., None], x, torch.nan), Recipe(smooth=0.5)
    padded = calibrate(model, [{"x": spoiled, "attention_mask": mask} if keywords else (spoiled, mask.long())], recipe)
    bare = calibrate(model, [(x[mask][None], None)], recipe)
    assert torch.equal(shared_input(padded, "layer").pre_scale, shared_input(bare, "layer").pre_scale)


@pytest.mark.parametrize("tokens_first", [False, True])
def test_padding_is_followed_through_a_flatten(tokens_first):
    class Flattening(Masked):
        def forward(self, x, attention_mask):
            return self.layer((x.transpose(0, 1) if self.tokens_first else x).flatten(0, 1).tanh())

    model, x, mask = Flattening(tokens_first), torch.randn(3, 10, 64), torch.arange(10) < torch.tensor([[4], [10], [7]])
    padded = calibrate(model, [(torch.where(mask[..., None], x, torch.nan), mask)], Recipe(smooth=0.5))
    bare = calibrate(model, [(x[mask][None], None)], Recipe(smooth=0.5))
    assert torch.equal(shared_input(padded, "layer").pre_scale, shared_input(bare, "layer").pre_scale)


def test_a_square_batch_with_padding_is_refused():
    x, mask = torch.randn(3, 3, 64), torch.arange(3) < torch.tensor([[1], [3], [3]])
    with pytest.raises(errors.CalibrationError, match="size is not their length"):
        calibrate(Masked(True), [(x, mask)])
    assert calibrate(Masked(True), [(x, torch.ones(3, 3))]).calibration.layers["layer"]


def test_an_fp8_head_is_fitted_as_it_runs(monkeypatch):
    fitted, problem = [], calibrating.GroupSample
    monkeypatch.setattr(calibrating, "GroupSample", lambda *given: fitted.append(given[2].scheme) or problem(*given))
    model = nn.Sequential(nn.Linear(64, 1100))
    recipe = calibrate(model, [torch.randn(40, 64)], Recipe("fp8", smooth="auto"))
    assert fitted == [quantize_(model, recipe)[0].weight.scheme]


def test_an_additive_mask_marks_no_padding():
    recipe = calibrate(Masked(False), [(torch.randn(3, 10, 64), torch.zeros(3, 10))], Recipe(smooth=0.5))
    assert shared_input(recipe, "layer").pre_scale is not None


@pytest.mark.filterwarnings("ignore:No batch reached")
def test_a_norm_that_an_unreached_layer_may_read_is_no_place_to_fold():
    def forward(m, x):
        return (m.short if len(x) < 10 else m.long)(m.norm(x))

    model = blocks.Layers(forward, norm=nn.LayerNorm(64), short=nn.Linear(64, 64), long=nn.Linear(64, 64))
    assert not shared_input(calibrate(model, [torch.randn(9, 64)]), "short").producers


def test_a_layer_that_no_batch_reached_stays_dynamic_with_a_warning():
    def forward(m, x):
        return m.short(x) if len(x) < 10 else m.long(x)

    model = blocks.Layers(forward, short=nn.Linear(64, 64), long=nn.Linear(64, 64))
    with pytest.warns(UserWarning, match="No batch reached whole rows of long. They get dynamic"):
        recipe = calibrate(model, [torch.randn(9, 64)], Recipe(activations="static", smooth=0.5))
    schemes = [explain(model, torch.randn(rows, 64), recipe=recipe).layers[0].scheme for rows in (5, 20)]
    assert schemes == ["int8 static, rotated, one activation scale, smoothed", "int8 dynamic, rotated"]
    assert quantize_(model, recipe).long.weight.input_scale is None


def test_a_weight_with_two_inputs_and_a_fused_one_get_one_vector_each():
    def forward(m, x, memory):
        h = m.twice(x) + m.sibling(x) + m.twice(memory).mean()
        return m.attention(h, memory, memory)[0]

    layers = {"twice": nn.Linear(64, 64), "sibling": nn.Linear(64, 64), "attention": nn.MultiheadAttention(64, 2)}
    model, inputs = blocks.Layers(forward, **layers).eval(), (torch.randn(40, 2, 64), 2 * torch.randn(30, 2, 64))
    recipe = calibrate(model, [inputs], Recipe(activations="static", smooth=0.5))
    assert shared_input(recipe, "twice") is shared_input(recipe, "sibling")
    assert error(Definition(model, recipe)(*inputs), model(*inputs)) < 0.08


@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2])
def test_a_recipe_carries_through_a_file_quantize_save_and_load(tmp_path, make):
    def build():
        torch.manual_seed(1)
        return blocks.logits(blocks.with_outliers(make()))

    model, ids = build(), torch.randint(1100, (4, 30))
    recipe = calibrate(model, [ids], Recipe(activations="static", smooth="auto"))
    recipe.save(tmp_path / "recipe.json")
    assert Recipe.load(tmp_path / "recipe.json") == recipe != dataclasses.replace(recipe, calibration=None)
    save(stored := quantize_(build(), Recipe.load(tmp_path / "recipe.json")), tmp_path / "model")
    loaded = load(blocks.on_meta(build), tmp_path / "model")
    assert_same_state(loaded, stored)
    assert error(Definition(loaded)(ids), model(ids)) < 0.06


def test_layers_that_share_a_graph_keep_their_own_statistics():
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
        return x

    def block():
        def forward(m, x):
            torch._dynamo.graph_break()
            return m.a(x) * m.b(x)

        return blocks.Layers(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64))

    model, x = blocks.Layers(forward, blocks=nn.ModuleList(block() for _ in range(3))), 30 * torch.randn(200, 64)
    recipe = calibrate(model, [x], Recipe(activations="static", smooth=0.5))
    whole, stored = Definition(model, recipe), quantize_(copy.deepcopy(model), recipe)
    assert error(whole(x), model(x)) < 0.1
    assert [len(unit.calls(ops.QUANTIZE)) for unit in whole.units] == [1]
    assert torch.equal(Definition(stored)(x), whole(x))

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"no statistics for a.*call quantize_"):
        Definition(model.blocks[1], recipe)(x)
    shared = Definition(stored.blocks[0])
    shared(x)
    stored.blocks[0].b = stored.blocks[1].b  # Now the siblings scale their input differently.
    assert error(shared(x), stored.blocks[0].a(x) * stored.blocks[0].b(x)) < 1e-6


def test_offloaded_float_weights_calibrate_and_compile():
    model, data = mlp(), batches()
    recipe = calibrate(model, data, Recipe(smooth=0.5))
    assert (
        calibrate(offloaded_copy(model), data, Recipe(smooth=0.5)).calibration.layers.keys()
        == recipe.calibration.layers.keys()
    )
    assert same_bits(Definition(offloaded_copy(model), recipe)(data[0]), Definition(model, recipe)(data[0]))


def test_bad_batches_and_models():
    model, spoiled = mlp(), torch.full((4, 128), torch.inf)
    for given, data, match in [
        (model, [], "no batches"),
        (model, torch.randn(4, 128), "Give a list of batches"),
        (model, [torch.randn(4, 128), spoiled], "In batch 2, the input of gate holds NaN"),
        (nn.ReLU(), batches(), "reached no layer"),
        (quantize_(mlp()), batches(), "gate.weight is already quantized"),
    ]:
        with pytest.raises(errors.CalibrationError, match=match):
            calibrate(given, data)


def test_recipes_that_do_not_fit():
    model, x = mlp(), torch.randn(40, 128)
    recipe = calibrate(model, [x], Recipe(activations="static", smooth=0.5))
    for other, given, match in [
        (model, Recipe(activations="static"), "gate has activations='static', which needs calibration"),
        (model, Recipe(overrides={"down": {"smooth": 0.5}}), "down has smooth=0.5, which needs calibration"),
        (model, dataclasses.replace(recipe, rotate=False), "gate was calibrated for.*Calibrate the changed"),
        (mlp(), recipe, "another model: gate has other values"),
        (blocks.llama_mlp(128, 72), recipe, r"another model: gate is \[200, 128\] there and \[72, 128\] here"),
        (blocks.gelu_block(128), recipe, "another model: it has no statistics for linear"),
    ]:
        before = copy.deepcopy(other)
        for use in (
            lambda m, r: quantize_(m, r),
            lambda m, r: explain(m, x, recipe=r),
            lambda m, r: Definition(m, r)(x),
        ):
            with pytest.raises((errors.RecipeError, torch._dynamo.exc.BackendCompilerFailed), match=match):
                use(other, given)
        assert_same_state(other, before)
    assert error(Definition(model.bfloat16(), recipe)(x.bfloat16()), model(x.bfloat16())) < 0.1, "a cast is no change"


def test_a_tied_head_with_settings_of_its_own():
    layers = {"words": nn.Embedding(200, 64), "head": nn.Linear(64, 200, bias=False)}
    layers["head"].weight = layers["words"].weight
    model, ids = blocks.Layers(lambda m, ids: m.head(m.words(ids)), **layers), torch.arange(50)
    recipe = Recipe(activations="static", smooth=0.5, overrides={"head": {"activations": "float"}})
    assert error(Definition(model, calibrate(model, [ids], recipe))(ids), model(ids)) < 0.02


@pytest.mark.real_sizes
@pytest.mark.filterwarnings("error:No batch reached")
def test_a_layer_too_small_to_gain_is_not_called_unreached():
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    assert calibrate(model, batches()).calibration.layers["2"] is None
