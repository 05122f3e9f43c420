"""The vendor route, with its libraries held to the limits that they have on a card."""

import blocks
import cards
import pytest
import torch
from grids import crossed, slow
from harness import Definition, dynamic, error
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, errors, quantize_
from quantpass.core.formats import FP8, INT8
from quantpass.lowering.triton.cards import card
from quantpass.testing import emit, stand_in

pytestmark = pytest.mark.filterwarnings("ignore:quantpass has no kernels")


def test_the_rescale_and_the_epilogue_are_one_kernel_after_the_library():
    program = emit(blocks.gelu_block(128), torch.randn(40, 128), target="sm_75")
    *_, product, rest = program.kernels
    assert product.name == "extern_kernels._int_mm"
    FileCheck().check("w0_scales").run(program.calls.splitlines()[-1])
    assert "libdevice.erf" in rest.source
    assert all(".target sm_75" in kernel.ptx for kernel in program.kernels if kernel.source)


@pytest.mark.parametrize(("kind", "n"), crossed(cards.SCHEMES, [50, 3]))
def test_sizes_that_the_libraries_refuse_are_padded(monkeypatch, kind, n):
    cards.force(monkeypatch, "vendor")
    dtype, recipe = cards.SCHEMES[kind]
    layer = nn.Linear(70, n).to(dtype)
    for example, counts in ((torch.randn(1, 70), [1]), (dynamic(torch.randn(9, 70, dtype=dtype)), [2, 16, 17, 33])):
        program = emit(layer, example.to(dtype), target="sm_90", recipe=recipe)
        assert program.calls.count("extern_kernels.") == 1 + (n > 16 and kind in ("int8", "fp8"))
        for x in (torch.randn(rows, 70, dtype=dtype) for rows in counts):
            assert error(program.run(x), Definition(layer, recipe)(x)) < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("quantizer", ["sm_90-fused", "vendor"])
@pytest.mark.parametrize(
    ("kind", "gemm", "rows"),
    [
        *(
            slow(kind, name, 130 if "tma" in name else 3, unless=name == "paired" and kind != "half")
            for target, kind, name in cards.CANDIDATES
            if target == "sm_90"
        ),
        *(slow(kind, name, 1, unless=kind == "half") for kind in cards.SCHEMES for name in ("gemv", "vendor")),
    ],
)
def test_each_quantize_kernel_feeds_each_gemm(monkeypatch, quantizer, kind, gemm, rows):
    """A trial checks one op alone. Inductor would pad rows of 1,600 codes to 1,664."""
    cards.shrink(monkeypatch)
    cards.force(monkeypatch, gemm, quantizer)
    dtype, recipe = cards.SCHEMES[kind]
    layer, x = nn.Linear(1600, 16).to(dtype), torch.randn(rows, 1600, dtype=dtype)
    program = emit(layer, x, target="sm_90", recipe=recipe)
    assert ("triton_tem_fused_quantize" in program.calls) == (quantizer != "vendor")
    assert error(program.run(x), Definition(layer, recipe)(x)) < max(1e-5, torch.finfo(dtype).eps)


def test_a_wide_weight_is_not_copied_for_its_last_columns():
    source = emit(nn.Linear(64, 5001), torch.randn(20, 64), target="sm_75").source
    assert "empty_strided_cuda((16, 64), (64, 1), torch.int8)" in source
    assert not any(
        f"(({rows}, 64)" in line for rows in (4992, 5001, 5008) for line in source.splitlines() if "empty" in line
    )


@pytest.mark.parametrize(
    ("make", "dtype"), crossed([blocks.gelu_block, blocks.llama_mlp], [torch.bfloat16, torch.float32])
)
def test_every_int8_candidate_gives_the_same_bits(monkeypatch, make, dtype):
    cards.shrink(monkeypatch)
    model, x, results = make(128).to(dtype), torch.randn(130, 128, dtype=dtype), []
    for name in ("paired", "paired-tma", "single-tma", "vendor"):
        with monkeypatch.context() as patch:
            cards.force(patch, name, "sm_90-fused")
            results.append(emit(model, x, target="sm_90").run(x))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "make", [blocks.projections, lambda: nn.Sequential(blocks.LlamaNorm(128), nn.Linear(128, 2100))]
)
def test_siblings_and_heads(make):
    model, x = make(), torch.randn(5, 128)
    assert error(emit(model, x, target="sm_75").run(x), Definition(model)(x)) < 5e-4


def test_a_norm_with_a_scale_for_each_item():
    model, modulation = blocks.ada_block(), torch.randn(2, 384)
    program = emit(model, (dynamic(torch.randn(2, 9, 128), 1), modulation), target="sm_75")
    x = torch.randn(2, 5, 128)
    assert error(program.run(x, modulation), Definition(model)(x, modulation)) < 5e-4


@pytest.mark.parametrize(
    "recipe", [slow(Recipe(activation_scale="tensor")), Recipe("fp8", "float")], ids=["tensor", "fp8"]
)
def test_a_stored_language_model(recipe):
    model, ids = (
        quantize_(blocks.logits(blocks.llama(num_hidden_layers=1)).half(), recipe),
        torch.randint(1100, (1, 5)),
    )
    program = emit(model, ids, target="sm_75")
    assert error(program.run(ids), Definition(model)(ids)) < 0.03


def test_bf16_is_refused_where_inductor_would_leave_the_model_in_float():
    with pytest.raises(errors.UnsupportedDeviceError, match=r"sm_75.*in fp16 or fp32"):
        emit(nn.Linear(64, 64).bfloat16(), torch.randn(2, 64).bfloat16(), target="sm_75")


def test_fp16_accumulation_does_not_reach_our_sums(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    layer, x = nn.Linear(64, 64).half(), torch.randn(2, 64).half()
    program = emit(layer, x, target="sm_75", recipe=Recipe(activations="float"))
    assert "extern_kernels.mm(" in program.calls
    assert error(program.run(x), layer(x)) < 0.01


def test_no_rows_at_run_time():
    model = blocks.Layers(lambda m, x, mask: m.layer(x[mask.nonzero()[:, 0]]), layer=nn.Linear(64, 64))
    x, mask = torch.randn(5, 64), torch.zeros(5, dtype=torch.bool)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert emit(model, (x, mask), target="sm_75").run(x, mask).shape == (0, 64)


def test_amd_and_unknown_cards_have_only_the_vendor_route(monkeypatch):
    monkeypatch.setitem(stand_in.CARDS, "sm_90", stand_in.Card(130, 200, 2048))
    with stand_in.answering_for("sm_90"):
        unknown = card(torch.device("cuda", 0))
        monkeypatch.setattr(torch.version, "hip", "7.0")
        amd = card(torch.device("cuda", 0))
    assert [(each.target, FP8 in each.formats) for each in (unknown, amd)] == [("sm_130", True), ("ROCm", False)]
    for each in (unknown, amd):
        assert each.gemms(INT8, one_row=True) == {}
        assert "vendor route" in each.advice(INT8)


def test_a_card_that_inductor_cannot_serve_is_refused(monkeypatch):
    monkeypatch.setitem(stand_in.CARDS, "sm_80", stand_in.Card(61, 40, 1024))
    with pytest.raises(errors.UnsupportedDeviceError, match=r"sm_61.*needs sm_70.*to the CPU"):
        emit(nn.Linear(64, 64), torch.randn(2, 64), target="sm_80")
