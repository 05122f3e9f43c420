import copy

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers, mixture, on_meta
from grids import crossed
from harness import REAL_GPU, Definition, assert_same_state, dynamic, error, on_target
from torch.testing import FileCheck

from quantpass import QuantizedTensor, Recipe, explain, load, quantize_, save
from quantpass.runtime import ops
from quantpass.testing import emit

E, N, K = 5, 72, 104


def batched(rows):
    return (dynamic(torch.randn(E, rows, K), 1),)


def picked(rows):
    return dynamic(torch.randn(rows, K)), dynamic(torch.randint(-E, E, (rows,)))


def grouped(rows):
    """One expert gets no row."""
    ends = torch.tensor([rows // 4, rows // 4, rows // 3, rows - 1, rows], dtype=torch.int32)
    return dynamic(torch.randn(rows, K, dtype=torch.bfloat16)), ends


SPELLINGS = {
    "bmm": (lambda m, x: x @ m.w.mT, batched),
    "bmm by [E, K, N]": (lambda m, x: x @ m.flipped, batched),
    "baddbmm": (lambda m, x: torch.baddbmm(x[..., :1], x, m.flipped, alpha=2), batched),
    "einsum": (lambda m, x: torch.einsum("emk,enk->emn", x, m.w), batched),
    "a part of each": (lambda m, x: x @ m.w[:, 8:].mT, batched),
    "picked": (lambda m, x, ids: torch.bmm(m.w[ids], x[..., None]), picked),
    "picked and transposed": (lambda m, x, ids: torch.bmm(x[:, None], m.w[ids].mT), picked),
    "index_select": (lambda m, x, ids: torch.bmm(x[:, None], m.flipped.index_select(0, ids % E)), picked),
    "grouped": (lambda m, x, ends: F.grouped_mm(x, m.w.mT, offs=ends), grouped),
}


def made(name):
    forward, inputs = SPELLINGS[name]
    return Layers(forward, w=torch.randn(E, N, K), flipped=torch.randn(E, K, N)).to(inputs(9)[0].dtype), inputs


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_rewritten(name):
    model, inputs = made(name)
    run, given = Definition(model), inputs(9)
    assert 1e-3 < error(run(*given), model(*given)) < 0.015
    assert len(run.calls(ops.EXPERT_MM)) == 1
    (layer,) = explain(model, *given).layers
    assert (layer.shape[0], layer.reason, layer.multiply_adds) == (E, None, model(*given).numel() * K)


@pytest.mark.parametrize(
    ("target", "name", "recipe"),
    [
        *((target, name, Recipe()) for target in ("cpu", "sm_90") for name in ("bmm", "picked", "grouped")),
        *((target, "picked", Recipe("fp8")) for target in ("cpu", "sm_89")),
        *((target, "picked", Recipe(activations="float")) for target in ("cpu", "sm_80")),
        pytest.param(REAL_GPU.values[0], "grouped", Recipe(), marks=REAL_GPU.marks),
    ],
)
def test_the_kernels_are_the_definition(target, name, recipe):
    model, inputs = made(name)
    run = on_target(target, model, *inputs(9), recipe=recipe)
    for rows in (4, 41):
        given = inputs(rows)
        assert error(run(*given), Definition(model, recipe)(*given)) < 1e-3


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "a part of each"])
def test_a_stored_stack_gives_the_same_compiled_or_not(name):
    (model, inputs), stored = made(name), made(name)[0]
    stored.load_state_dict(model.state_dict())
    quantize_(stored, example_inputs=(given := inputs(9)))
    assert sum(isinstance(weight, QuantizedTensor) for weight in stored.parameters()) == 1
    expected, run = Definition(model)(*given), Definition(stored)
    assert torch.equal(run(*given), expected)
    assert run.reasons == [None]
    # Uncompiled, the other spellings multiply the dequantized weights.
    assert error(stored(*given), expected) < (0.01 if name in ("baddbmm", "index_select") else 1e-5)


def test_the_gpus_launches():
    """The gate is part of the first GEMM, and nothing waits for the host."""
    experts = mixture(hidden_size=512, intermediate_size=512).model.layers[0].mlp.experts.bfloat16()
    x, ids = dynamic(torch.randn(9, 512).bfloat16()), dynamic(torch.randint(5, (9, 2)))
    program = emit(quantize_(experts), (x, ids, dynamic(torch.rand(9, 2).bfloat16())), target="sm_90")
    FileCheck().check_count("expert_mm", 4, exactly=True).run(program.calls)
    assert ".item()" not in program.source
    gemms = [kernel for kernel in program.kernels if "tl.dot" in kernel.source]
    assert ["sums1" in gemm.source for gemm in gemms] == [True, False]
    assert all("s32.s8.s8" in gemm.ptx and gemm.spill_bytes == 0 for gemm in gemms)


@pytest.mark.parametrize("target", ["cpu", "sm_90", REAL_GPU])
def test_a_gated_stack(target):
    def forward(m, x, ids):
        gate, up = torch.bmm(m.w[ids], x[..., None]).squeeze(-1).chunk(2, -1)
        return F.silu(gate) * up

    model = Layers(forward, w=torch.randn(E, N, K) / 10)
    run, definition, given = on_target(target, model, *picked(9)), Definition(model), picked(41)
    assert error(run(*given), definition(*given)) < 1e-3
    assert error(run(*given), model(*given)) < 0.03
    assert definition.calls(ops.EXPERT_MM)[0].kwargs["gated"]


def test_a_computed_stack_stays_float():
    run = Definition(Layers(lambda m, x, ids: torch.bmm(m.w[ids].tanh(), x[..., None]), w=torch.randn(E, N, K)))
    run(*picked(3))
    assert run.reasons == ["the weight is computed in the graph"]


@pytest.mark.parametrize(
    ("kind", "implementation"), crossed(["Mixtral", "GptOss"], ["grouped_mm", "batched_mm", "eager"])
)
def test_transformers_experts(kind, implementation):
    model, ids = mixture(kind, experts_implementation=implementation), torch.randint(100, (2, 9))
    expected, stored = model(ids).logits, quantize_(copy.deepcopy(model))
    assert isinstance(stored.model.layers[0].mlp.experts.down_proj, QuantizedTensor)
    assert error(stored(ids).logits, expected) < 0.03
    for each in () if implementation == "eager" else (model, stored):
        run = Definition(each)
        assert error(run(ids, use_cache=False).logits, expected) < 0.03
        assert len(run.calls(ops.EXPERT_MM)) == 2
        assert {*run.reasons} == {None, "a router, where a small error would pick another expert"}


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
def test_checkpoints_keep_the_experts_codes(kind, tmp_path):
    from quantpass.integrations.transformers import QuantpassConfig

    model = mixture(kind)
    model.save_pretrained(tmp_path / "float")
    save(quantize_(model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for folder in ("ours", "theirs"):
        assert_same_state(load(on_meta(lambda: mixture(kind)), tmp_path / folder), model)
        assert_same_state(type(model).from_pretrained(tmp_path / folder), model)
    assert_same_state(type(model).from_pretrained(tmp_path / "float", quantization_config=QuantpassConfig()), model)
    assert_same_state(load(quantize_(on_meta(lambda: mixture(kind))), tmp_path / "float"), model)
