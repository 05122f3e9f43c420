import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import REAL_GPU, Definition, dynamic, error, on_target

from quantpass import Recipe, explain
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


def test_the_gpu_kernel_uses_tensor_cores():
    model, inputs = made("grouped")
    gemm = emit(model, inputs(9), target="sm_90").kernels[-1]
    assert "s32.s8.s8" in gemm.ptx
    assert gemm.spill_bytes == 0


def test_a_computed_stack_stays_float():
    run = Definition(Layers(lambda m, x, ids: torch.bmm(m.w[ids].tanh(), x[..., None]), w=torch.randn(E, N, K)))
    run(*picked(3))
    assert run.reasons == ["the weight is computed in the graph"]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_transformers_experts(implementation):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=100, num_key_value_heads=2, num_local_experts=4, **sizes)
    model, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(100, (2, 9))
    model.set_experts_implementation(implementation)
    run = Definition(model, Recipe(skip="*.gate"))
    assert error(run(ids, use_cache=False).logits, model(ids).logits) < 0.03
    assert len(run.calls(ops.EXPERT_MM)) == 2
