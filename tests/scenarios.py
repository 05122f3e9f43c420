"""What each rank does in the sharding tests. A rank compares with its own unsharded model."""

import copy
import shutil
from pathlib import Path
from unittest import mock

import blocks
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from harness import assert_same_state
from ranks import blocks_of, mesh, shard
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import quantpass as qp
from benchmarks.sharding import Traffic
from quantpass import Recipe, errors


def awkward():
    """Odd rows, padded columns, a transposed weight, a head, and fewer rows than ranks."""
    from transformers.pytorch_utils import Conv1D

    def block(up, down):
        return blocks.Layers(lambda m, x: m.down(m.up(x).relu()), up=up, down=down)

    return nn.Sequential(block(nn.Linear(64, 101), Conv1D(64, 101)), block(nn.Linear(64, 1101), nn.Linear(1101, 3)))


def two_layers():
    return nn.Sequential(blocks.gelu_block(64), blocks.gelu_block(64))


MODELS = {
    "awkward": (awkward, lambda: {"input": torch.randn(5, 64)}),
    "llama": (lambda: blocks.llama(intermediate_size=73), lambda: {"input_ids": torch.randint(1100, (1, 6))}),
    "mixed": (blocks.mixed_layers, lambda: {"input": torch.randn(5, 64)}),
    "qwen image": (blocks.qwen_image, blocks.qwen_image_inputs),
}


def own_inputs(name):
    torch.manual_seed(dist.get_rank())
    return MODELS[name][1]()


def assert_same_output(model, whole, inputs):
    for _ in range(2):  # The second call refills what the first one gathered into.
        actual, expected = model(**inputs), whole(**inputs)
        assert torch.equal(*(y if isinstance(y, torch.Tensor) else y[0] for y in (actual, expected)))


def matches_one_process(name, dtype, shape, compiled):
    floats, recipe = MODELS[name][0](), Recipe(dtype)
    whole, inputs = qp.quantize_(copy.deepcopy(floats), recipe), own_inputs(name)
    before, after = shard(copy.deepcopy(whole), mesh(*shape)), shard(floats, mesh(*shape))
    after(**inputs)
    qp.quantize_(after, recipe)
    for block in (*blocks_of(whole), *blocks_of(before), *blocks_of(after)) if compiled else ():
        block.compile(backend=qp.Backend(recipe))
    assert_same_output(before, whole, inputs)
    with torch.inference_mode():
        assert_same_output(after, whole, inputs)
    assert bool(torch._dynamo.utils.counters["stats"]["unique_graphs"]) or not compiled


def follows_a_recipe(make, recipe_file, weights_file, x):
    model = make()
    model.load_state_dict(torch.load(weights_file))
    return qp.quantize_(shard(model), Recipe.load(recipe_file))(torch.tensor(x)).tolist()


def gathered_share(dtype):
    floats, moved = blocks.qwen_image(), []
    for model in (qp.quantize_(copy.deepcopy(floats), Recipe(dtype)), floats):
        shard(model)
        with Traffic() as traffic:
            model(**blocks.qwen_image_inputs())
        moved.append(traffic.moved)
    return moved[0] / moved[1]


def frees_what_it_gathered():
    model = shard(qp.quantize_(awkward()))
    model[0].unshard()
    gathered = [model[0].up.weight, model[0].down.weight]
    copies, expected = [weight.clone() for weight in gathered], [weight.dequantize() for weight in gathered]
    with pytest.raises(errors.WeightError, match="would be lost"):
        gathered[0].mul_(2)
    model[0].reshard()
    assert [weight.codes.untyped_storage().nbytes() for weight in gathered] == [0, 0]
    assert all(map(torch.equal, copies, expected))


def follows_the_policies():
    whole, inputs = qp.quantize_(awkward()), {"input": torch.randn(5, 64)}
    assert_same_output(shard(copy.deepcopy(whole), offload_policy=CPUOffloadPolicy(False)), whole, inputs)
    halved = shard(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert torch.equal(halved(inputs["input"]), copy.deepcopy(whole).bfloat16()(inputs["input"].bfloat16()))
    floats = two_layers()
    whole = qp.quantize_(copy.deepcopy(floats))
    for model in (copy.deepcopy(whole), floats):
        shard(model, shard_placement_fn=lambda weight: Shard(weight.dim() - 1))
        assert_same_output(qp.quantize_(model), whole, inputs)


def saves_and_loads(name, dtype, folder):
    make, recipe = MODELS[name][0], Recipe(dtype)
    floats, inputs = make(), own_inputs(name)
    whole = qp.quantize_(copy.deepcopy(floats), recipe)
    qp.save(shard(floats), folder / "float")
    model = shard(copy.deepcopy(whole), mesh(4))
    model(**inputs)
    qp.save(model, folder / "codes", max_shard_size="50KB")
    assert_same_state(qp.load(blocks.on_meta(make), folder / "codes"), whole)
    assert not any("FSDP" in path.read_text() for path in folder.glob("*/config.json"))
    for on in (mesh(2, 2), mesh(2, 2)["shard"], mesh(4, 1)):
        assert_same_output(qp.load(shard(blocks.on_meta(make), on), folder / "codes"), whole, inputs)
    early = shard(qp.quantize_(blocks.on_meta(make), recipe))
    late = qp.quantize_(shard(blocks.on_meta(make), mesh(4)), recipe)
    for deferred in (early, late):
        assert_same_output(qp.load(deferred, folder / "float"), whole, inputs)


def reads_only_its_own_rows(folder):
    """Every row of the other ranks is NaN in this rank's copy of the checkpoint."""
    rank, floats = dist.get_rank(), two_layers()
    whole = qp.quantize_(copy.deepcopy(floats))
    qp.save(floats, folder / str(rank))
    (path,) = (folder / str(rank)).glob("*.safetensors")
    others = torch.arange(64) // 16 != rank
    save_file(
        {key: t.clone().index_fill(0, others.nonzero()[:, 0], torch.nan) for key, t in load_file(path).items()}, path
    )
    model = qp.load(shard(qp.quantize_(blocks.on_meta(two_layers)), mesh(4)), folder / str(rank))
    assert_same_output(model, whole, {"input": torch.randn(3, 64)})


def works_with_torchs_own_checkpoints(folder):
    whole, inputs = qp.quantize_(blocks.llama(intermediate_size=73)), own_inputs("llama")
    model = shard(copy.deepcopy(whole), mesh(4))
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight.full_tensor(), qp.QuantizedTensor)
    assert torch.equal(weight.full_tensor(), whole.model.layers[0].mlp.up_proj.weight)
    with pytest.raises(errors.ShardingError, match="full_tensor"):
        weight.to_local().sum()
    dcp.save(model.state_dict(), checkpoint_id=folder / "llama")
    torch.manual_seed(1)
    other = shard(qp.quantize_(blocks.llama(intermediate_size=73)))
    other(**inputs)
    state = other.state_dict()
    dcp.load(state, checkpoint_id=folder / "llama")
    other.load_state_dict(state)
    assert_same_output(other, whole, inputs)

    narrow = shard(qp.quantize_(awkward()), mesh(4))
    dcp.save(narrow.state_dict(), checkpoint_id=folder / "narrow")
    with pytest.raises(dcp.CheckpointException, match="Some rank has no part"):
        dcp.load(narrow.state_dict(), checkpoint_id=folder / "narrow")


def quantizes_the_floats_of_a_distributed_checkpoint(folder):
    """Releases saved convolutions and experts in float."""
    floats = nn.Sequential(nn.Conv1d(70, 64, 3), nn.Conv1d(64, 8, 1))
    whole = qp.quantize_(copy.deepcopy(floats))
    dcp.save(shard(floats).state_dict(), checkpoint_id=folder)
    model = shard(qp.quantize_(nn.Sequential(nn.Conv1d(70, 64, 3), nn.Conv1d(64, 8, 1))), mesh(4))
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    assert_same_output(model, whole, {"input": torch.randn(2, 70, 5)})


def opens_a_released_distributed_checkpoint():
    """Two ranks wrote it. Two of its quantized layers are too small for today's plan, and get their values."""
    from transformers.pytorch_utils import Conv1D

    folder = Path(__file__).with_name("released") / "distributed"
    expected = load_file(folder / "expected.safetensors")
    for on in (mesh(4), mesh(2, 2)):
        model = nn.Sequential(nn.Linear(70, 65), Conv1D(64, 65), nn.Linear(64, 7), nn.Linear(7, 33), Conv1D(5, 33))
        with mock.patch("quantpass.plan._SMALLEST", (64, 32, 0)):
            shard(qp.quantize_(model, Recipe(overrides={"1": {"dtype": "fp8"}})), on)
        dcp.load(state := model.state_dict(), checkpoint_id=folder)
        model.load_state_dict(state)
        for name in ("2.weight", "4.weight"):
            assert type(values := state[name].full_tensor()) is torch.Tensor
            assert torch.equal(values, expected[name])
        x = torch.linspace(-1, 1, 210).view(3, 70)
        weights = [(state[f"{i}.weight"].full_tensor(), state[f"{i}.bias"].full_tensor()) for i in (0, 1)]
        actual = torch.addmm(weights[1][1], F.linear(x, *weights[0]), weights[1][0])
        torch.testing.assert_close(actual, expected["output"], atol=1e-6, rtol=1e-5)


def disagreements_stop_every_rank():
    is_odd_one = dist.get_rank() == 3
    for other in (Recipe("fp8"), Recipe(skip="0")):
        recipe = other if is_odd_one else Recipe()
        with pytest.raises(errors.ShardingError, match="Ranks 0 and 3 quantize the model differently"):
            shard(qp.quantize_(two_layers(), recipe))
        with pytest.raises(errors.ShardingError, match="Ranks 0 and 3 quantize the model differently"):
            qp.quantize_(shard(two_layers()), recipe)
    with pytest.raises(errors.RecipeError, match="matches nothing"):
        qp.quantize_(shard(two_layers()), Recipe(skip=["typo"] * is_odd_one))
    torch.manual_seed(is_odd_one)
    with pytest.raises(errors.ShardingError, match="hold different weights"):
        shard(qp.quantize_(two_layers()))


def bad_files_stop_every_rank(folder):
    rank, model = dist.get_rank(), shard(qp.quantize_(two_layers()))
    qp.save(model, folder / "good")
    shutil.copytree(folder / "good", own := folder / str(rank))
    if rank == 2:
        (path,) = own.glob("*.safetensors")
        path.write_bytes(path.read_bytes()[:-10])
    blank = shard(blocks.on_meta(two_layers))
    with pytest.raises(errors.CheckpointError, match="cut short"):
        qp.load(blank, own)
    assert all(weight.is_meta for weight in blank.parameters())
    torch.manual_seed(rank == 1)
    qp.save(qp.quantize_(two_layers()), own)
    with pytest.raises(errors.ShardingError, match="Ranks 0 and 1 hold different weights"):
        qp.load(blank, own)
    with pytest.raises(errors.CheckpointError, match="Cannot write"):
        qp.save(model, own / "model.safetensors.index.json" / "below a file")
    with pytest.raises(errors.ShardingError, match="no values yet"):
        shard(qp.quantize_(blocks.on_meta(two_layers))).to_empty(device="cpu")(torch.randn(1, 64))


def refusals_name_the_remedy():
    model = two_layers()
    fully_shard(model, mesh=mesh(4))
    with pytest.raises(Exception, match="Call quantize_ first"):
        torch.compile(model, backend=qp.int8_backend)(torch.randn(2, 64))
    floats, codes = shard(two_layers()).state_dict(), qp.quantize_(two_layers()).state_dict()
    whole = StateDictOptions(full_state_dict=True)
    for call, remedy in [
        (lambda: qp.offload(model, "1MB"), "CPUOffloadPolicy"),
        (lambda: qp.calibrate(model, [torch.randn(2, 64)]), "one process"),
        (lambda: qp.export(model, torch.randn(2, 64), "unwritten.pt2"), "one process"),
        (lambda: qp.quantize_(model[0]), "that whole module"),
        (lambda: qp.load(model[0], "unread"), "that whole module"),
        (
            lambda: shard(qp.quantize_(blocks.on_meta(two_layers))).load_state_dict(floats, assign=True),
            "quantpass.load",
        ),
        (lambda: set_model_state_dict(shard(qp.quantize_(two_layers())), codes, options=whole), "quantpass.load"),
    ]:
        with pytest.raises(errors.ShardingError, match=remedy):
            call()


def another_models_recipe_changes_nothing():
    model, x = two_layers(), torch.randn(9, 64)
    recipe = qp.calibrate(model, [x], Recipe(smooth=0.5))
    model[1].linear.weight.neg_()
    expected = model(x)
    with pytest.raises(errors.RecipeError, match="another model"):
        qp.quantize_(shard(model), recipe)
    assert torch.equal(model(x), expected)
