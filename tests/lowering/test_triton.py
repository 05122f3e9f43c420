"""The templates' results, in the interpreter."""

import blocks
import cards
import pytest
import torch
from harness import Definition, dynamic, error
from torch import nn
from torch._inductor import select_algorithm
from torch.testing import FileCheck

from quantpass.lowering.triton import tiles
from quantpass.testing import emit

pytestmark = pytest.mark.filterwarnings("ignore:int8 is slow")


def _distinct(target, kind, name):
    architecture = tiles.ARCHITECTURES[int(target[3:])]
    return kind, architecture.gemms[kind][name], kind == "fp8" and architecture.fp8_promotion


# Architectures share candidates, and the interpreter cannot tell them apart.
@pytest.mark.parametrize(("target", "kind", "name"), [*{_distinct(*case): case for case in cards.CANDIDATES}.values()])
def test_every_form_of_every_candidate_stays_in_bounds_and_is_right(monkeypatch, target, kind, name):
    cards.shrink(monkeypatch, target)
    cards.force(monkeypatch, name)
    dtype, recipe = cards.SCHEMES[kind]
    k = 1088 if kind in ("int8", "fp8") else 576  # More than one step of the deepest tile, and a part of one.
    model = blocks.gated(k, 133, bias=True).to(dtype)
    program, definition = (
        emit(model, dynamic(torch.randn(9, k, dtype=dtype)), target=target, recipe=recipe),
        Definition(model, recipe),
    )
    for x in (torch.randn(rows, k, dtype=dtype) for rows in (3, 19, 131)):
        assert error(program.run(x), definition(x)) < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", [*tiles.GEMVS, "first"])
@pytest.mark.parametrize("kind", cards.SCHEMES)
def test_every_candidate_for_one_row(monkeypatch, kind, name):
    cards.force(monkeypatch, next(iter(tiles.ARCHITECTURES[90].gemms[kind])) if name == "first" else name)
    dtype, recipe = cards.SCHEMES[kind]
    x = torch.randn(1, 1088, dtype=dtype)
    for model in (blocks.gated(1088, 21, bias=True).to(dtype), nn.Linear(1088, 1).to(dtype)):
        actual = emit(model, x, target="sm_90", recipe=recipe).run(x)
        assert error(actual, Definition(model, recipe)(x)) < max(1e-4, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", tiles.ARCHITECTURES[90].gemms["int8"])
def test_each_form_of_a_dynamic_kernel_runs_its_own_epilogue(monkeypatch, name):
    cards.shrink(monkeypatch)
    cards.force(monkeypatch, name)
    model, modulation = blocks.ada_block(200), torch.randn(2, 600)
    program = emit(model, (dynamic(torch.randn(2, 9, 200), 1), modulation), target="sm_90")
    for length in (8, 9, 32, 33, 150):
        x = torch.randn(2, length, 200)
        assert error(program.run(x, modulation), Definition(model)(x, modulation)) < 5e-4


def test_the_copy_engine_reads_each_siblings_own_weight(monkeypatch):
    cards.shrink(monkeypatch)
    cards.force(monkeypatch, "paired-tma")
    model, x = blocks.projections(192, 48), torch.randn(70, 192)
    program = emit(model, x, target="sm_90")
    FileCheck().check("make_tensor_descriptor").check("triton.set_allocator(").check("scaled_mm_1.run(").run(
        program.source
    )
    assert error(program.run(x), Definition(model)(x)) < 5e-4


def test_a_known_range_of_rows_leaves_forms_out():
    x = torch.randn(5, 64)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    FileCheck().check("# split-K").check_not("# tiled").run(emit(nn.Linear(64, 64), x, target="sm_90").source)


@pytest.mark.parametrize("name", ["paired", "single-tma"])
def test_large_buffers_get_64_bit_offsets(monkeypatch, name):
    cards.force(monkeypatch, name)
    layer = blocks.unfilled(lambda: nn.Linear(4096, 4096), torch.bfloat16)
    for rows, kind in [(2**19 + 1, "tl.int64"), (2**18, "tl.int32")]:
        for kernel in emit(layer, torch.empty(rows, 4096, dtype=torch.bfloat16), target="sm_90").kernels:
            assert f"INDEX_DTYPE : tl.constexpr = {kind}" in kernel.source
            assert kernel.ptx


def test_an_epilogue_that_reads_past_two_to_the_31():
    def forward(m, x, table, ids):
        return m.layer(x) + table.view(20, -1, 64)[:, 0] + table[ids]

    table, ids = torch.empty(20 << 21, 64, dtype=torch.int8), torch.arange(20, dtype=torch.int32) << 21
    table[ids] = torch.arange(20, dtype=torch.int8)[:, None]
    model, inputs = blocks.Layers(forward, layer=nn.Linear(64, 64)), (torch.randn(20, 64), table, ids)
    assert error(emit(model, inputs, target="sm_90").run(*inputs), model(*inputs)) < 0.01


def test_64_bit_kernels_compute_the_same(monkeypatch):
    monkeypatch.setattr(select_algorithm.TritonScheduling, "can_use_32bit_indexing", lambda *args: False)
    model, x = blocks.llama_mlp(), dynamic(torch.randn(20, 128))
    program = emit(model, x, target="sm_90")
    assert "tl.int64" in program.kernels[1].source
    assert error(program.run(x), Definition(model)(x)) < 5e-4


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("product", "inside = (idx_m < M) &", "inside = (idx_m >= 0) &"),
        ("product", "& (columns < width)[None, :]", "& (columns < width - 1)[None, :]"),
        ("gemm", "m = tl.minimum(rows, M - 1)", "m = rows"),
        ("gemm", "w_k < K - k", "w_k >= 0"),
        ("product", "*= tl.load(SCALES + m)", "*= tl.load(SCALES + 0 * m)"),
        ("product", ".to(tl.float32) * column_scales", ".to(tl.float32) * tl.max(column_scales)"),
        ("quantize", "mask=k < K, other=0.0", "mask=k < PADDED, other=0.0"),
        ("quantize", "inside = k < PADDED", "inside = k < K"),
        ("quantize", "tl.div_rn(1.0, scale)", "tl.div_rn(1.01, scale)"),
    ],
)
def test_a_broken_mask_or_scale_is_caught(monkeypatch, name, right, wrong):
    """The checks that the other tests rely on do fail when a template is wrong."""

    def is_right():
        try:
            return error(emit(model, x, target="sm_90").run(x), Definition(model)(x)) < 5e-4
        except IndexError:
            return False

    model, x = blocks.gelu_block(170), torch.randn(19, 170)
    assert is_right()
    cards.edit_templates(monkeypatch, (name, right, wrong))
    assert not is_right()
