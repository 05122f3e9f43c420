import dataclasses
import itertools

import parallel_scenarios
import pytest
import scenarios
import torch
from blocks import mixed_layers, on_meta
from grids import crossed, slow
from harness import Definition, assert_same_state, error
from offloads import minimum
from ranks import Ranks
from scenarios import two_layers

import quantpass as qp

DTYPES = ["int8", "fp8"]
MESHES = {"awkward": (4,), "mixed": (4,), "llama": (2, 2), "qwen image": (2, 2)}


@pytest.fixture(scope="module")
def ranks():
    started = Ranks()
    yield started
    started.close()


@pytest.mark.parametrize(("model", "dtype"), crossed(MESHES, DTYPES))
def test_a_sharded_model_gives_one_processs_bits(ranks, model, dtype):
    ranks(scenarios.matches_one_process, model, dtype, MESHES[model], False, kernels=model == "awkward")


@pytest.mark.parametrize("model", ["awkward", "mixed"])
def test_so_do_4_bit_weights(ranks, model):
    ranks(scenarios.matches_one_process, model, "int4", (4,), False)


@pytest.mark.parametrize("dtype", ["int8", slow("fp8")])
def test_so_do_compiled_blocks(ranks, dtype):
    ranks(scenarios.matches_one_process, "awkward", dtype, (2, 2), True, kernels=True)


@pytest.mark.parametrize("dtype", [*DTYPES, "int4"])
def test_the_all_gather_carries_codes(ranks, dtype):
    low, high = (0.12, 0.19) if dtype == "int4" else (0.24, 0.27)
    assert all(low < share <= high for share in ranks(scenarios.gathered_share, dtype))


@pytest.mark.parametrize(
    ("model", "dtype"), [("awkward", "int8"), ("mixed", "int8"), ("llama", "fp8"), ("llama", "int4")]
)
def test_a_checkpoint_opens_at_any_world_size(ranks, model, dtype, tmp_path):
    ranks(scenarios.saves_and_loads, model, dtype, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "reads_only_its_own_rows",
        "works_with_torchs_own_checkpoints",
        "quantizes_the_floats_of_a_distributed_checkpoint",
        "bad_files_stop_every_rank",
    ],
)
def test_files(ranks, name, tmp_path):
    ranks(getattr(scenarios, name), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "frees_what_it_gathered",
        "follows_the_policies",
        "opens_a_released_distributed_checkpoint",
        "disagreements_stop_every_rank",
        "refusals_name_the_remedy",
        "another_models_recipe_changes_nothing",
    ],
)
def test_running(ranks, name):
    ranks(getattr(scenarios, name))


QUICK = [(mixed_layers, "dynamic", "int4")]
WAYS = itertools.product([two_layers, mixed_layers], ["dynamic", "static", "float"], [*DTYPES, "int4"])


@pytest.mark.parametrize(("make", "activations", "dtype"), [slow(*way, unless=way in QUICK) for way in WAYS])
def test_every_scheme_runs_in_every_way(ranks, make, dtype, activations, tmp_path):
    floats, x, recipe = make(), torch.randn(6, 64), qp.Recipe(dtype, activations)
    if activations == "static":
        recipe = qp.calibrate(floats, [torch.randn(64, 64)], dataclasses.replace(recipe, smooth=0.5))
    recipe.save(tmp_path / "recipe.json")
    torch.save(floats.state_dict(), tmp_path / "floats.pt")
    exact, defined = floats(x), Definition(floats, recipe)(x)
    assert 1e-4 < error(defined, exact) < (0.03 if make is two_layers else 0.15) * (3 if dtype == "int4" else 1)
    assert error(torch.compile(floats, backend=qp.Backend(recipe))(x), defined) < 1e-5

    package = torch._inductor.aoti_load_package(qp.export(floats, x, tmp_path / "model.pt2", recipe=recipe))
    assert error(package(x), defined) < 1e-5
    uncompiled = qp.quantize_(floats, recipe)(x)
    assert error(uncompiled, defined) < 1e-5
    qp.save(floats, tmp_path / "saved")
    assert_same_state(reloaded := qp.load(on_meta(make), tmp_path / "saved"), floats)
    assert torch.equal(reloaded(x), uncompiled)
    assert torch.equal(qp.offload(reloaded, minimum(reloaded), "cpu", tmp_path / "offload")(x), uncompiled)
    for result in ranks(
        scenarios.follows_a_recipe, make, tmp_path / "recipe.json", tmp_path / "floats.pt", x.tolist(), kernels=True
    ):
        assert torch.equal(torch.tensor(result), uncompiled)


@pytest.mark.parametrize("dtype", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("name", ["every_order_gives_the_same_weights", "inside_fsdp"])
def test_tensor_parallel(ranks, name, dtype, tmp_path):
    ranks(getattr(parallel_scenarios, name), dtype, tmp_path)


@pytest.mark.parametrize(
    "name", ["calibrated_layers", "another_tools_groups", "uneven_parts_and_merges", "mistakes_stop_every_rank"]
)
def test_tensor_parallel_files(ranks, name, tmp_path):
    ranks(getattr(parallel_scenarios, name), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "compiled_graphs_keep_their_fusions",
        "four_launches_on_a_gpu",
        "a_sequence_can_be_split_too",
        "diffusers_context_parallel",
    ],
)
def test_parallel_running(ranks, name):
    ranks(getattr(parallel_scenarios, name), kernels=name.startswith(("compiled", "four")))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        slow("llama", {"tp_size": 4}),
        slow("llama", {"fsdp_size": 4}),
        ("llama", {"tp_size": 2, "fsdp_size": 2}),
        ("mixture", {"tp_size": 4, "ep_size": 4}),
    ],
    ids=str,
)
def test_parallel_from_pretrained(ranks, kind, sizes, tmp_path):
    if not hasattr(pytest.importorskip("transformers.distributed").DistributedConfig, "tp_size"):
        pytest.skip("this transformers does not split with DTensors")
    ranks(parallel_scenarios.transformers_own_plans, kind, sizes, tmp_path)
