"""The kernels for weights with a scale for each group: our int4, and other tools' formats."""

import blocks
import hypothesis
import pytest
import torch
from grids import crossed, slow
from harness import FLOATS, REAL_GPU, Definition, dynamic, error, on_target
from hypothesis import strategies as st
from torch import nn
from torch.testing import FileCheck

from quantpass import QuantizedTensor, Recipe, quantize_
from quantpass.choices import Choice
from quantpass.core import cpp, formats
from quantpass.recipe import Scheme
from quantpass.runtime import layers
from quantpass.tensor import from_float
from quantpass.tensor.contents import Contents
from quantpass.testing import emit


def stored(name, k, n, activations="dynamic", dtype=torch.float32):
    layer = nn.Linear(k, n, dtype=dtype)
    scheme = Scheme(
        name, activations if formats.QUANTIZED[name].rows else "float", "row", "row", name.startswith("int4")
    )
    layer.weight = nn.Parameter(from_float(layer.weight * torch.rand(k, dtype=dtype), Choice(scheme)), False)
    return layer


def defined(layer, x):
    scheme = layer.weight.scheme
    return layers.linear(x, layer.weight.parts, layer.bias, scheme=scheme, rows=scheme.rows(cpp.float_rows(x.dtype)))


@hypothesis.given(st.sampled_from([*formats.INT4.values(), *formats.FOREIGN.values()]), st.integers(1, 40))
def test_rounding_keeps_the_values_within_a_step(format, blocks):
    x = torch.randn(5, 64 * blocks).clamp(-3, 3) * 30
    codes = format.encode(x, torch.ones(5))
    assert (codes.shape[1], format.depth(codes.shape[1])) == (format.width(x.shape[1]), x.shape[1])
    assert error(format.decode(codes), x) < (0.17 if format.bits == 4 else 0.04)


@hypothesis.given(st.sampled_from(list(formats.INT4.values())), st.floats(1e-3, 1e4))
def test_an_int4_value_always_fits_int8(format, size):
    values = format.decode(format.encode(torch.randn(9, 192) * size, torch.ones(9)))
    assert torch.equal(values, values.round().clamp(-128, 127))


@pytest.mark.parametrize(
    ("name", "activations", "dtype"),
    [
        ("int4", "dynamic", torch.float32),
        ("fp8g128", "", torch.float32),
        ("uint4g128", "dynamic", torch.float32),
        ("nvfp4", "", torch.bfloat16),
        slow("int4g32", "dynamic", torch.float32),
        slow("uint4g32", "dynamic", torch.float32),
        *(
            slow(name, "float", dtype)
            for name in ("int4g128", "uint8g32", "uint4g64", "mxfp4", "nf4g64", "fp4g32")
            for dtype in FLOATS[:2]
        ),
    ],
)
@hypothesis.given(m=st.integers(1, 40), k=st.integers(1, 3300), n=st.integers(1, 130))
def test_the_cpu(name, activations, dtype, m, k, n):
    layer, x = stored(name, k, n, activations, dtype), torch.randn(m, k, dtype=dtype)
    limit, dy = 2e-6 if dtype == torch.float32 else 8e-3, torch.randn(m, n, dtype=dtype)
    assert error(layer(x), defined(layer, x)) < limit * (1 + 8 / (m * n))
    assert error(dy @ layer.weight, dy @ layer.weight.dequantize()) < limit * (1 + 8 / (m * k))
    if name.startswith("int4") and activations == "dynamic":
        assert torch.equal(layer(x)[:1], layer(x[:1]))
    rows = torch.tensor([n - 1, 0])
    assert error(nn.functional.embedding(rows, layer.weight), layer.weight.dequantize()[rows]) < 1e-6


@pytest.mark.parametrize(
    ("target", "name", "activations"),
    [
        *((target, "int4", "dynamic") for target in ("cpu", "sm_90", "sm_75")),
        *(("sm_90", name, "float") for name in ("int4g128", "uint4g32", "fp8g128", "nvfp4", "nf4g64")),
        *(slow(target, name, "float") for target in ("sm_90", "sm_75") for name in ("mxfp4", "fp4g128")),
        *(("sm_75", name, "float") for name in ("uint4g128", "nvfp4")),
        ("avx2", "uint4g32", "dynamic"),
        *(slow(target, name, "dynamic") for target in ("sm_80", "sm_75") for name in ("int4g32", "uint8g64", "fp8g32")),
        *(
            pytest.param("cuda", name, "dynamic", marks=REAL_GPU.marks)
            for name in ("int4", "fp8g128", "nvfp4", "nf4g64")
        ),
        pytest.param("cuda", "uint4g128", "float", marks=REAL_GPU.marks),
    ],
)
def test_compiled(target, name, activations):
    layer = stored(name, 300, 72, activations)
    one, many = on_target(target, layer, torch.randn(1, 300)), on_target(target, layer, dynamic(torch.randn(9, 300)))
    for run, rows in ((one, 1), (many, 3), (many, 70)):
        x = torch.randn(rows, 300)
        assert error(run(x), defined(layer, x)) < 1e-5


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_experts(target):
    model = quantize_(blocks.mixed_layers()[1], Recipe("int4"))
    assert model.first.down_proj.scheme.dtype == "int4"
    x = torch.randn(9, 64)
    assert error(on_target(target, model, x)(x), Definition(model)(x)) < 1e-3
    assert error(model(x), Definition(model)(x)) < 1e-3


@pytest.mark.parametrize("target", ["sm_90", *map(slow, ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120"))])
@pytest.mark.parametrize("rows", [1, 16, 256, 4096])
def test_the_machine_code(target, rows):
    model = blocks.unfilled(lambda: blocks.llama_mlp(2048, 4096), torch.bfloat16)
    program = emit(model, torch.empty(rows, 2048, dtype=torch.bfloat16), target=target, recipe=Recipe("int4"))
    FileCheck().check("quantize").check("scaled_mm").check("quantize").check("scaled_mm").run(program.calls)
    assert len(program.kernels) == 4
    for gemm in program.kernels[1::2]:
        assert any(name in gemm.ptx for name in (["dp4a"] if rows == 1 else ["s32.s8.s8", "kind::i8"]))
        assert gemm.spill_bytes == 0


@pytest.mark.parametrize(("name", "rows"), crossed(["nvfp4", "nf4g64", "mxfp4"], [1, 16, 4096]))
def test_the_machine_code_for_tables(name, rows):
    scheme = Scheme(name, "float", "row", "row", False)
    parts = Contents.waiting((2048, 2048), Choice(scheme)).parts.each(lambda part: torch.empty_like(part, device="cpu"))
    layer = blocks.Layers(
        lambda m, x: nn.functional.linear(x, m.weight),
        weight=QuantizedTensor(Contents(parts, 2048, scheme), torch.bfloat16),
    )
    layer.weight.requires_grad_(False)
    gemm = emit(layer, torch.empty(rows, 2048, dtype=torch.bfloat16), target="sm_90").kernels[-1]
    assert rows == 1 or "bf16.bf16" in gemm.ptx
    assert gemm.spill_bytes == 0


@pytest.mark.parametrize("recipe", [Recipe("int4"), slow(Recipe("fp8"))], ids=["int4", "fp8"])
def test_a_gradient_needs_no_float_weight(recipe, monkeypatch):
    """The second layer is a head, with a pre-scale and a mean."""
    model, x = quantize_(nn.Sequential(nn.Linear(200, 70), nn.Linear(70, 1200)), recipe), torch.randn(3, 100, 200)
    dy, weights = torch.randn(3, 100, 1200), [layer.weight.dequantize() for layer in model]
    assert model[1].weight.mean_row is not None
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    with torch.enable_grad():
        model(x.requires_grad_()).backward(dy)
    assert error(x.grad, dy @ weights[1] @ weights[0]) < 2e-6
