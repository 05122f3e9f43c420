"""What each rank does in the tests of tensor, expert and context parallelism."""

import collections
import copy
import shutil
from unittest import mock

import blocks
import pytest
import torch
import torch.distributed as dist
from harness import Definition, assert_same_state, error
from ranks import mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.testing import FileCheck

import quantpass as qp
from quantpass import Recipe, errors
from quantpass.choices import Choice
from quantpass.model.members import contents_of
from quantpass.recipe import Scheme
from quantpass.runtime import ops
from quantpass.sharding.fsdp import local
from quantpass.tensor import from_float
from quantpass.testing import emit


def mlp(hidden=512):
    return blocks.llama_mlp(128, hidden, bias=True)


def split(model, on=None, **settings):
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, on or mesh(4), plan, **settings)


def collectives(run, *inputs):
    run(*inputs)  # FSDP gathers more on the first call.
    with CommDebugMode() as mode:
        run(*inputs)
    return collections.Counter(map(str, collections.Counter(mode.get_comm_counts()).elements()))


def assert_as_accurate(actual, one_process, exact):
    """Within 1 dB."""
    assert 0.2 < error(actual, exact) / error(one_process, exact) < 1.13


def weight_bytes(model):
    """Of this rank's codes."""
    return sum(local(weight).codes.nbytes for weight in model.parameters() if contents_of(weight))


def with_other_values(model):
    model = copy.deepcopy(model)
    for weight in (model.gate.weight, model.up.weight, model.down.weight):
        weight.mul_(torch.linspace(1, 2, weight.shape[-1]))
    return model


def every_order_gives_the_same_weights(dtype, folder):
    floats, recipe, x = mlp(), Recipe(dtype), torch.randn(9, 128)
    whole = qp.quantize_(copy.deepcopy(floats), recipe)
    qp.save(split(copy.deepcopy(floats)), folder / "float")
    qp.save(after := qp.quantize_(split(copy.deepcopy(floats)), recipe), folder / "codes")
    assert_same_state(qp.load(mlp(), folder / "codes"), whole)
    assert_as_accurate(expected := after(x), whole(x), floats(x))
    assert weight_bytes(after) < 1.15 * weight_bytes(whole) / 4
    assert collectives(after, x) == collectives(split(copy.deepcopy(floats)), x)
    for model in (
        split(copy.deepcopy(whole), src_data_rank=None),
        split(copy.deepcopy(whole) if dist.get_rank() == 0 else qp.quantize_(with_other_values(floats), recipe)),
        qp.load(split(blocks.on_meta(mlp)), folder / "codes"),
        qp.load(qp.quantize_(split(blocks.on_meta(mlp)), recipe), folder / "float"),
    ):
        assert torch.equal(model(x), expected)
    assert_as_accurate(
        qp.load(split(blocks.on_meta(mlp), mesh(2, 2)["shard"]), folder / "codes")(x), whole(x), floats(x)
    )


def uneven_parts_and_merges(folder):
    def make():
        return nn.Sequential(nn.Linear(128, 255), nn.Linear(255, 70))

    whole, x = qp.quantize_(make(), Recipe("int4")), torch.randn(9, 128)
    plan = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh(4), plan)
    assert error(model(x), whole(x)) < 0.02
    qp.save(model, folder / "before")
    assert_same_state(qp.load(make(), folder / "before"), whole)
    for layer in model if dist.get_rank() == 1 else ():
        local(layer.weight).add_(0.01)
    qp.save(model, folder / "after")
    assert error(qp.load(make(), folder / "after")(x), model(x)) < 0.03 < error(model(x), whole(x))


def calibrated_layers(folder):
    floats, x = mlp(), torch.randn(64, 128) * torch.rand(128) * 4 + 1
    for activations in ("dynamic", "static"):
        recipe = qp.calibrate(floats, [x], Recipe(activations=activations, smooth=0.5))
        whole = qp.quantize_(copy.deepcopy(floats), recipe)
        assert_as_accurate((model := qp.quantize_(split(copy.deepcopy(floats)), recipe))(x), whole(x), floats(x))
        qp.save(model, folder / activations)
        assert_same_state(qp.load(mlp(), folder / activations), whole)
        assert_as_accurate(Definition(model)(x), whole(x), floats(x))
    with pytest.raises(Exception, match="call quantize_ with the recipe first"):
        Definition(split(floats), recipe)(x)


def another_tools_groups(folder):
    model, x = mlp(), torch.randn(9, 128)
    for layer in (model.gate, model.up, model.down):
        layer.weight = nn.Parameter(
            from_float(layer.weight, Choice(Scheme("uint4g128", "float", "row", "row", False))), False
        )
    qp.save(parts := split(copy.deepcopy(model), src_data_rank=None), folder)
    assert error(parts(x), model(x)) < 1e-5
    assert_same_state(qp.load(mlp(), folder), model)


def compiled_graphs_keep_their_fusions():
    floats, x = mlp(), torch.randn(9, 128)
    whole = qp.quantize_(copy.deepcopy(floats))
    for model in (split(copy.deepcopy(floats)), qp.quantize_(split(copy.deepcopy(floats)))):
        torch._dynamo.reset()
        assert_as_accurate((run := Definition(model))(x), whole(x), floats(x))
        assert run.reasons == [None] * 3
        assert [bool(node.kwargs.get("gated")) for node in run.calls(ops.SCALED_MM)] == [True, False]
        assert [node.kwargs.get("norm") for node in run.calls(ops.QUANTIZE)] == ["rms mul", None]
        torch._dynamo.reset()
        assert error(torch.compile(model, backend=qp.int8_backend)(x), run(x)) < 1e-3


def four_launches_on_a_gpu():
    for model in (split(mlp()), qp.quantize_(split(mlp()))):
        program = emit(model, torch.randn(24, 128), target="sm_90")
        checks = FileCheck().check("fused_quantize").check_next("scaled_mm").check_next("fused_quantize")
        checks.check_next("fused_div").check_next("scaled_mm")  # torch divides the bias among the ranks.
        checks.check_next("all_reduce").check_not("all_").run(program.calls)
        assert "tl.rsqrt" in program.kernels[0].source
        assert "tl.sigmoid(y0)" in program.kernels[1].source
    attention = parallelize_module(blocks.projections(kv=128), mesh(4), {name: ColwiseParallel() for name in "qkv"})
    checks = FileCheck().check("fused_quantize").check_next("w0_codes").check_same("w1_codes").check_same("w2_codes")
    checks.check_not("scaled_mm").run(emit(attention, torch.randn(2, 24, 128), target="sm_90").calls)


def a_sequence_can_be_split_too():
    floats, x = (
        blocks.Layers(
            lambda m, x: m.down(m.up(m.norm(x)).relu()),
            norm=nn.LayerNorm(64),
            up=nn.Linear(64, 256),
            down=nn.Linear(256, 64),
        ),
        torch.randn(2, 8, 64),
    )
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    model, own = qp.quantize_(parallelize_module(copy.deepcopy(floats), mesh(4), plan)), x.chunk(4, 1)[dist.get_rank()]
    assert error(model(own), floats(own)) < 0.02


def inside_fsdp(dtype, folder):
    floats, recipe, x, on = mlp(), Recipe(dtype), torch.randn(9, 128), mesh(2, 2)

    def both(model):
        return fully_shard(split(model, on["shard"]), mesh=on["replicate"])

    whole, model = (
        qp.quantize_(copy.deepcopy(floats), recipe),
        qp.quantize_(split(copy.deepcopy(floats), on["shard"]), recipe),
    )
    expected = model(x)
    qp.save(fully_shard(model, mesh=on["replicate"]), folder)
    assert_same_state(qp.load(mlp(), folder), whole)
    for each in (model, qp.quantize_(both(floats), recipe), qp.load(both(blocks.on_meta(mlp)), folder)):
        assert all(torch.equal(each(x), expected) for _ in range(2))


def mistakes_stop_every_rank(folder):
    for call in (lambda: qp.quantize_(split(mlp(384))), lambda: split(qp.quantize_(mlp(384)), src_data_rank=None)):
        with pytest.raises(errors.ShardingError, match=r"96 of the 384 inputs.*multiples of 64"):
            call()
    with pytest.raises(errors.ShardingError, match="multiples of 128"):
        qp.quantize_(split(mlp(256)), Recipe("int4", group_size=128))
    qp.save(qp.quantize_(split(mlp())), folder / "good")
    shutil.copytree(folder / "good", own := folder / str(dist.get_rank()))
    for path in own.glob("*.safetensors") if dist.get_rank() == 2 else ():
        path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(errors.CheckpointError, match="cut short"):
        qp.load(split(blocks.on_meta(mlp)), own)


def language_model(kind):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 64,
    }
    return (
        blocks.llama(**sizes)
        if kind == "llama"
        else blocks.mixture(**sizes, num_local_experts=4, num_experts_per_tok=4)
    )


def transformers_own_plans(kind, sizes, folder):
    from transformers.distributed import DistributedConfig

    from quantpass.integrations.transformers import QuantpassConfig

    floats, ids = language_model(kind), torch.randint(100, (2, 16))
    whole, own = qp.quantize_(copy.deepcopy(floats)), folder / str(dist.get_rank())
    qp.save(floats, own / "float")
    qp.save(whole, own / "codes")

    def opened(name, **settings):
        return type(floats).from_pretrained(own / name, distributed_config=DistributedConfig(**sizes), **settings)

    wanted, one_process, exact = collectives(opened("float"), ids), whole(ids).logits, floats(ids).logits
    for model in (opened("codes"), opened("float", quantization_config=QuantpassConfig())):
        assert_as_accurate(model(ids).logits, one_process, exact)
        assert collectives(model, ids) == wanted
        qp.save(model, folder / "again")
        assert "distributed_config" not in (folder / "again" / "config.json").read_text()
        assert weight_bytes(model) < 1.15 * weight_bytes(whole) / 4
        assert_same_state(type(floats).from_pretrained(folder / "again"), whole)
    if sizes.keys() == {"tp_size"}:
        shutil.copytree(own / "codes", own / "damaged")
        for path in (own / "damaged").glob("*.safetensors") if dist.get_rank() == 2 else ():
            path.write_bytes(path.read_bytes()[:-10] + b"0123456789")
        with pytest.raises(errors.CheckpointError, match="is damaged"):
            opened("damaged")
        assert_as_accurate((run := Definition(model))(ids, use_cache=False).logits, one_process, exact)
        settings = {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(ids, **settings), qp.compile(opened("codes")).generate(ids, **settings))
        assert max(len(node.args[2]) for node in run.calls(ops.SCALED_MM)) == 3


def diffusers_context_parallel():
    from diffusers import ContextParallelConfig, FluxTransformer2DModel

    model = FluxTransformer2DModel.from_config(blocks.flux().config, num_attention_heads=4).eval()
    names = ("hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "img_ids", "txt_ids")
    inputs = dict(zip(names, blocks.flux_inputs(), strict=True))
    expected = qp.quantize_(model)(**inputs, return_dict=False)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it.
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=4))
    assert error(model(**inputs, return_dict=False), expected) < 2e-3
