import copy
import dataclasses
import pickle

import pytest

from quantpass import Backend, Recipe
from quantpass.errors import RecipeError
from quantpass.recipe import check_patterns, scheme_for


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int3"}, "dtype='int3' is unknown. Use 'int8'"),
        ({"dtype": "int3"}, "Use 'int8' or 'fp8'"),
        ({"smooth": 1.5}, "alpha from 0 to 1"),
        ({"smooth": True}, "alpha from 0 to 1"),
        ({"smooth": float("nan")}, "alpha from 0 to 1"),
        ({"overrides": {"a": {"smooth": "best"}}}, "alpha from 0 to 1"),
        ({"calibration": "file.json"}, "let calibrate"),
        ({"weight_scale": "channel"}, "Use 'row' or 'tensor'"),
        ({"rotate": "no"}, "Use None or True or False"),
        ({"rotate": 1}, "rotate=1 is unknown"),
        ({"activations": "float", "activation_scale": "tensor"}, "Drop one of the two"),
        ({"skip": [3]}, "skip holds 3"),
        ({"skip": None}, "skip holds None"),
        ({"skip": [""]}, "Give module names"),
        ({"overrides": ["head"]}, "Give a dict"),
        ({"overrides": {"head": "float"}}, "Give the fields that differ"),
        ({"overrides": {"head": {"activation": "float"}}}, "Did you mean 'activations'"),
        ({"overrides": {"head": {"rotate": "yes"}}}, r"overrides\['head'\]: rotate='yes'"),
    ],
)
def test_bad_recipes_name_the_cause_and_the_remedy(fields, message):
    with pytest.raises(RecipeError, match=message):
        Recipe(**fields)


def test_a_recipe_is_a_frozen_value():
    skip, fields = ["a"], {"rotate": False}
    recipe = Recipe(skip=skip, overrides={"b": fields})
    skip.append("c")
    fields.clear()
    same = Recipe(skip="a", overrides={"b": {"rotate": False}})
    assert {recipe, same, copy.deepcopy(recipe), pickle.loads(pickle.dumps(recipe))} == {same}
    assert Backend(recipe) == Backend(same) != Backend(Recipe())
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.rotate = True
    with pytest.raises(TypeError):
        recipe.overrides["b"]["rotate"] = True


def test_later_overrides_win_so_their_order_counts():
    entries = [("*", {"rotate": False}), ("head", {"rotate": True})]
    forward, backward = Recipe(overrides=dict(entries)), Recipe(overrides=dict(entries[::-1]))
    assert (scheme_for(forward, "head").rotate, scheme_for(backward, "head").rotate) == (True, False)
    assert forward != backward


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("layers.1.mlp.up", True),
        ("layers.1", True),
        ("*.mlp", True),
        ("layers.[01]", True),
        ("up", False),
        ("lay", False),
    ],
)
def test_a_pattern_covers_a_module_and_what_is_inside_it(pattern, skipped):
    assert (scheme_for(Recipe(skip=[pattern]), "layers.1.mlp.up") is None) == skipped
    assert scheme_for(Recipe(skip=["layers.1"]), "layers.10.mlp.up") is not None


def test_a_weight_only_override_has_no_activation_scale():
    recipe = Recipe(activation_scale="tensor", overrides={"head": {"activations": "float"}})
    assert str(scheme_for(recipe, "head")) == "int8 weight-only, rotated"
    assert str(scheme_for(recipe, "body")) == "int8 dynamic, rotated, one activation scale"


@pytest.mark.parametrize(
    ("recipe", "hint"),
    [(Recipe(skip=["lm_haed"]), "'lm_head'"), (Recipe(overrides={"up": {}}), r"'\*\.up'")],
)
def test_a_pattern_that_matches_nothing(recipe, hint):
    with pytest.raises(RecipeError, match=f"matches nothing in this model. Did you mean {hint}"):
        check_patterns(recipe, ["lm_head", "mlp.up"])
