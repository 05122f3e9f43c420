"""The FP8 kernels against numerics.py, on each target."""

import re

import blocks
import pytest
import torch
from grids import slow
from harness import REAL_GPU, Definition, dynamic, error, on_target
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, fp8_backend, quantize_
from quantpass.compiler import pipeline
from quantpass.core import formats, numerics
from quantpass.runtime import ops
from quantpass.testing import emit

FP8 = Recipe(dtype="fp8")
CPUS = ["cpu", "avx2", "portable"]
# Every code but the two NaNs.
CODES = torch.arange(256, dtype=torch.uint8).masked_fill(torch.arange(256) % 128 == 127, 0)


@pytest.fixture
def _no_passes(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", ())


def product(x, weight, ones, rows="fp8"):
    codes, scales, _, _ = ops.quantize(x, rows, False, scale=ones[:1])
    return ops.scaled_mm(codes, scales if rows == "fp8" else None, [weight], [ones], [None], torch.float32, "fp8")


@pytest.mark.usefixtures("_no_passes")
@pytest.mark.parametrize("target", [*CPUS, "sm_89", "sm_90", REAL_GPU])
def test_rounding_is_the_definitions_at_every_boundary(target):
    values = formats.FP8.decode(CODES[:127])
    middles = (values[1:] + values[:-1]) / 2
    beside = [torch.nextafter(middles, torch.tensor(side)) for side in (0.0, 500.0)]
    x = torch.cat([values, middles, *beside, torch.tensor([449, 464, 465, 480, 1e30, 1e-30, 2**-10])])
    x = torch.cat([x, -x]).view(-1, 64)
    identity, ones = formats.FP8.encode(torch.eye(64), torch.ones(64)), torch.ones(64)
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(on_target(target, product, x, identity, ones)(x, identity, ones), expected)


@pytest.mark.usefixtures("_no_passes")
@pytest.mark.parametrize("target", [*CPUS, "sm_80", "sm_90", REAL_GPU])
def test_every_weight_code_is_read_exactly(target):
    arguments = torch.eye(64), CODES.view(4, 64), torch.ones(4), "float32"
    assert torch.equal(on_target(target, product, *arguments)(*arguments), formats.FP8.decode(CODES.view(4, 64)).t())


@pytest.mark.parametrize("target", ["cpu", "sm_80", REAL_GPU])
def test_an_embedding_reads_every_code_exactly(target):
    table, ids = nn.Embedding.from_pretrained(formats.FP8.decode(CODES).repeat(3, 1)), torch.tensor([2, 0])
    expected = table(ids)
    assert torch.equal(on_target(target, quantize_(table, FP8), ids)(ids), expected)


@pytest.mark.parametrize("target", ["cpu", slow("avx2"), slow("sm_89"), "sm_90", REAL_GPU])
def test_a_block_at_any_batch(target):
    model = blocks.llama_mlp(bias=True)
    run = on_target(target, model, dynamic(torch.randn(9, 128)), recipe=FP8)
    for rows in (2, 17, 300):
        x = torch.randn(rows, 128)
        assert error(run(x), Definition(model, FP8)(x)) < 1e-3
        assert 1e-3 < error(run(x), model(x)) < 0.02


@pytest.mark.parametrize("target", ["cpu", "sm_90", REAL_GPU])
@pytest.mark.parametrize("rows", [1, 6])
def test_zeros_and_large_values_stay_finite(target, rows):
    layer, x = nn.Linear(100, 40), torch.randn(rows, 100) * 1e6
    layer.weight[3], layer.weight[4], x[1:2], x[2:3, 5] = 0, layer.weight[4] * 1e5, 0, torch.inf
    y = on_target(target, layer, x, recipe=FP8)(x)
    finite = x.isfinite().all(1)
    assert torch.equal(y.isfinite().all(1), finite)
    assert torch.equal(y[finite, 3], layer.bias[3].expand(rows)[finite])
    assert torch.equal(y[1:2], layer.bias.expand(rows, -1)[1:2])
    assert error(y[finite], layer(x)[finite]) < 0.08


def test_results_do_not_depend_on_threads_and_barely_on_the_batch():
    layer, x = nn.Linear(300, 200), torch.randn(530, 300)
    compiled = torch.compile(layer, backend=fp8_backend, dynamic=True)
    whole = compiled(x)
    torch.set_num_threads(3)
    assert torch.equal(compiled(x), whole)
    assert error(torch.cat([compiled(part) for part in x.split([3, 527])]), whole) < 2e-6


@pytest.mark.parametrize(
    ("target", "mma"), [("sm_89", r"mma\.sync\S+f32\.e4m3\.e4m3"), ("sm_90", r"wgmma\S+f32\.e4m3\.e4m3")]
)
def test_a_llama_mlp_is_four_launches_on_fp8_tensor_cores(target, mma):
    model = blocks.on_meta(lambda: blocks.llama_mlp(4096, 4096)).bfloat16().to_empty(device="cpu")
    program = emit(model, dynamic(torch.empty(100, 4096, dtype=torch.bfloat16)), target=target, recipe=FP8)
    checks = FileCheck().check("fused_quantize").check_next("w0_codes").check_same("w1_codes")
    checks.check_next("fused_quantize").check_next("w2_codes").run(program.calls)
    assert len(program.kernels) == 4
    FileCheck().check("tl.rsqrt").check("tl.float8e4nv").run(program.kernels[0].source)
    for quantize, gemm in (program.kernels[:2], program.kernels[2:]):
        assert "cvt.rn.satfinite.e4m3x2" in quantize.ptx
        assert re.search(mma, gemm.ptx)
        assert "cp.async" in gemm.ptx
        assert gemm.spill_bytes == 0


@pytest.mark.parametrize("stored", [False, True])
def test_sm_80_runs_weight_only_and_says_so(stored):
    model, x = blocks.gelu_block(128).bfloat16(), torch.randn(40, 128, dtype=torch.bfloat16)
    expected = Definition(model, Recipe("fp8", "float"))(x)
    with pytest.warns(UserWarning, match="no tensor cores for fp8.*weight-only"):
        program = emit(quantize_(model, FP8) if stored else model, x, target="sm_80", recipe=FP8)
    assert re.search(r"mma\S+f32\.bf16", program.kernels[1].ptx)
    assert error(program.run(x), expected) < 4e-3


def test_int8_and_fp8_weights_do_not_share_a_launch():
    model, x = blocks.projections(), torch.randn(3, 128)
    mixed = Definition(model, Recipe(activations="float", rotate=False, overrides={"k": {"dtype": "fp8"}}))
    assert error(mixed(x), model(x)) < 0.03
    assert len(mixed.calls(ops.SCALED_MM)) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("rotate", [False, True])
def test_the_cpu_and_cuda_give_the_same_bytes(dtype, rotate):
    for shape in [(300, 1368), (5000, 200)]:
        weight = torch.randn(shape)
        here, there = (
            numerics.quantize_weight(w, formats.BY_NAME[dtype], rotate, True) for w in (weight, weight.cuda())
        )
        assert all(a is b or torch.equal(a, b.cpu()) for a, b in zip(here, there, strict=True))
