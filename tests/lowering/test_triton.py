"""The tile table and the templates' machine code, checked with no GPU."""

import re

import blocks
import pytest
import torch
import torch.nn.functional as F
from grids import crossed, slow
from harness import GPUS, Definition, dynamic, error
from torch import nn
from torch._inductor import select_algorithm
from torch.testing import FileCheck

from quantpass import Recipe, errors
from quantpass.lowering import sources
from quantpass.lowering.triton import template, tiles
from quantpass.testing import emit, stand_in

compile_kernel = pytest.importorskip("quantpass.testing.machine_code", exc_type=ModuleNotFoundError).compile_kernel

INT8_MMA = {"sm_80": r"mma\.sync\S+s32\.s8\.s8", "sm_89": r"mma\.sync\S+s32\.s8\.s8", "sm_90": r"wgmma\S+s32\.s8\.s8"}
ROWS = {"gemv": 1, "skinny": 16, "medium": 200, "large": 4096}
# By the bytes of an activation.
SCHEMES = {
    1: (torch.bfloat16, Recipe()),
    2: (torch.bfloat16, Recipe(activations="float")),
    4: (torch.float32, Recipe(activations="float")),
}

# The quick cases are the tiles that run without autotuning: all of sm_90's, and the others' for 8-bit codes.
TABLE = [
    slow(
        target,
        size,
        kind,
        tile,
        unless=rank == 0 and (target == "sm_90" or size == 1),
        id=f"{target}-{size}B-{kind}-{'x'.join(map(str, tile))}",
    )
    for target in GPUS
    for size, table in tiles.ARCHITECTURES[int(target[3:])].tiles.items()
    for kind in ROWS
    for rank, tile in enumerate(getattr(table, kind))
]


def gated(k, n, bias=False):
    return blocks.Layers(lambda m, x: F.silu(m.a(x)) * m.b(x), a=nn.Linear(k, n, bias), b=nn.Linear(k, n, bias))


def unfilled(make, dtype):
    """Emitting reads no weights, so large ones need no values."""
    with torch.device("meta"):
        return make().to(dtype).to_empty(device="cpu")


def force(monkeypatch, kind, tile):
    def one_form(table, multiprocessors, widths, is_gated, low, high):
        return [tiles.Form(low, None, kind, [tiles.fitted(tile, is_gated)])]

    monkeypatch.setattr(tiles, "forms", one_form)


def check_resources(target, kernel):
    code = compile_kernel(kernel.source)
    assert code.spill_bytes == 0
    assert code.shared_bytes <= tiles.ARCHITECTURES[int(target[3:])].shared_bytes


@pytest.mark.parametrize(("target", "size", "kind", "tile"), TABLE)
def test_every_tile_fits_and_uses_tensor_cores(monkeypatch, target, size, kind, tile):
    force(monkeypatch, kind, tile)
    dtype, recipe = SCHEMES[size]
    for make in (lambda: blocks.gelu_block(4096), lambda: gated(4096, 4096)):
        x = torch.empty(ROWS[kind], 4096, dtype=dtype)
        gemm = emit(unfilled(make, dtype), x, target=target, recipe=recipe).kernels[1]
        check_resources(target, gemm)
        if kind == "gemv":
            assert "mma" not in gemm.ptx
            continue
        assert "cp.async" in gemm.ptx, "the loads are not pipelined"
        instruction = INT8_MMA[target if tile.m >= 64 else "sm_80"] if size == 1 else r"mma\S+f32\.(bf16|tf32)"
        assert re.search(instruction, gemm.ptx)


@pytest.mark.parametrize(
    ("target", "size", "kind", "tile"),
    list({case.values[1:]: pytest.param(*case.values, id=case.id) for case in TABLE}.values()),
)  # Architectures share tiles, and the interpreter cannot tell them apart. Here every tile is a quick case.
def test_every_tile_computes_the_product(monkeypatch, target, size, kind, tile):
    force(monkeypatch, kind, tile)
    dtype, recipe = SCHEMES[size]
    k, n, m = 2 * tile.k * tile.split - 64 + 64 * (tile.k < 64), tile.n + 5, 1 if kind == "gemv" else tile.m + 3
    model, x = gated(k, n, bias=True).to(dtype), torch.randn(m, k, dtype=dtype)
    actual = emit(model, x, target=target, recipe=recipe).run(x)
    assert error(actual, Definition(model, recipe)(x)) < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize(("target", "make"), crossed(GPUS, [blocks.gelu_block, blocks.projections, blocks.llama_mlp]))
def test_one_dynamic_kernel_holds_every_form(target, make):
    model = unfilled(lambda: make(4096) if make is blocks.gelu_block else make(4096, 1024), torch.bfloat16)
    gemm = emit(model, dynamic(torch.empty(100, 4096, dtype=torch.bfloat16)), target=target).kernels[1]
    FileCheck().check("# split-K").check("# tiled").check("# tiled").run(gemm.source)
    assert ("tl.num_programs" in gemm.source) == (target == "sm_90"), "only sm_90 is persistent"
    assert re.search(INT8_MMA[target], gemm.ptx)
    check_resources(target, gemm)


def test_each_form_of_a_dynamic_kernel_runs_its_own_epilogue(monkeypatch):
    # On a card of three multiprocessors, small inputs reach the large tiles and loop over them.
    monkeypatch.setitem(stand_in.CARDS, "sm_90", stand_in.Card(90, 3, 2048))
    model, modulation = blocks.ada_block(200), torch.randn(2, 600)
    program = emit(model, (dynamic(torch.randn(2, 9, 200), 1), modulation), target="sm_90")
    for length in (8, 9, 64, 65, 600):
        x = torch.randn(2, length, 200)
        assert error(program.run(x, modulation), Definition(model)(x, modulation)) < 5e-4


def test_a_known_range_of_rows_leaves_forms_out():
    x = torch.randn(5, 64)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    FileCheck().check("# split-K").check_not("# tiled").run(emit(nn.Linear(64, 64), x, target="sm_90").source)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("k", [768, 4096, 14336, 32768])
def test_quantize_is_one_kernel_at_any_width(target, k):
    layer = unfilled(lambda: nn.Linear(k, 64), torch.bfloat16)
    quantize, _ = emit(layer, torch.empty(64, k, dtype=torch.bfloat16), target=target).kernels
    assert "mma" in quantize.ptx
    check_resources(target, quantize)


def test_large_buffers_get_64_bit_offsets():
    layer = unfilled(lambda: nn.Linear(4096, 4096), torch.bfloat16)
    for rows, kind in [(2**19 + 1, "tl.int64"), (2**18, "tl.int32")]:
        for kernel in emit(layer, torch.empty(rows, 4096, dtype=torch.bfloat16), target="sm_90").kernels:
            assert f"INDEX_DTYPE : tl.constexpr = {kind}" in kernel.source
            assert kernel.ptx


def test_an_epilogue_that_reads_past_two_to_the_31():
    def forward(m, x, table, ids):
        return m.layer(x) + table.view(20, -1, 64)[:, 0] + table[ids]

    kind = torch.int32 if torch.__version__ >= "2.14" else torch.int64  # 2.11's own kernels overflow on int32 ids.
    table, ids = torch.empty(20 << 21, 64, dtype=torch.int8), torch.arange(20, dtype=kind) << 21
    table[ids] = torch.arange(20, dtype=torch.int8)[:, None]
    model, inputs = blocks.Layers(forward, layer=nn.Linear(64, 64)), (torch.randn(20, 64), table, ids)
    assert error(emit(model, inputs, target="sm_90").run(*inputs), model(*inputs)) < 0.01


def test_64_bit_kernels_compute_the_same(monkeypatch):
    monkeypatch.setattr(select_algorithm.TritonScheduling, "can_use_32bit_indexing", lambda *args: False)
    model, x = blocks.llama_mlp(), dynamic(torch.randn(20, 128))
    program = emit(model, x, target="sm_90")
    assert "tl.int64" in program.kernels[1].source
    assert error(program.run(x), Definition(model)(x)) < 5e-4


def test_only_max_autotune_times_anything(monkeypatch):
    offered = []

    def choose_last(name, choices, inputs, layout, **settings):
        offered.append(choices)
        return choices[-1].output_node()

    monkeypatch.setattr(select_algorithm, "autotune_select_algorithm", choose_last)
    layer, x = nn.Linear(512, 64), torch.randn(40, 512)
    default = emit(layer, x, target="sm_90")
    assert not offered
    with torch._inductor.config.patch(max_autotune_gemm=True):
        tuned = emit(layer, x, target="sm_90")
    assert len({choice.hash_key() for choice in offered[0]}) == len(tiles.ARCHITECTURES[90].tiles[1].medium)
    assert tuned.kernels[1].source != default.kernels[1].source
    assert torch.equal(tuned.run(x), default.run(x))


def test_an_old_gpu_is_refused(monkeypatch):
    monkeypatch.setitem(stand_in.CARDS, "sm_80", stand_in.Card(75, 40, 1024))
    with pytest.raises(errors.UnsupportedDeviceError, match=r"sm_75.*need sm_80.*plain torch\.compile"):
        emit(nn.Linear(64, 64), torch.randn(2, 64), target="sm_80")


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("gemm", "inside = (idx_m < M) &", "inside = (idx_m >= 0) &"),
        ("gemm", "& (columns < width)[None, :]", "& (columns < width - 1)[None, :]"),
        ("gemm", "m = tl.minimum(rows, M - 1)", "m = rows"),
        ("gemm", "w_k < K - k", "w_k >= 0"),
        ("gemm", "*= tl.load(SCALES + m)", "*= tl.load(SCALES + 0 * m)"),
        ("gemm", ".to(tl.float32) * column_scales", ".to(tl.float32) * tl.max(column_scales)"),
        ("quantize", "mask=k < K, other=0.0", "mask=k < PADDED, other=0.0"),
        ("quantize", "inside = k < PADDED", "inside = k < K"),
        ("quantize", "tl.div_rn(1.0, scale)", "tl.div_rn(1.01, scale)"),
    ],
)
def test_a_broken_mask_or_scale_is_caught(monkeypatch, name, right, wrong):
    """The checks that the other tests rely on do fail when a template is wrong."""
    original = sources.kernel_source

    def edited(package, file):
        source = original(package, file)
        assert not file.startswith(name) or right in source
        return source.replace(right, wrong) if file.startswith(name) else source

    def is_right():
        try:
            return error(emit(model, x, target="sm_90").run(x), Definition(model)(x)) < 5e-4
        except IndexError:
            return False

    model, x = blocks.gelu_block(170), torch.randn(19, 170)
    assert is_right()
    monkeypatch.setattr(sources, "kernel_source", edited)
    monkeypatch.setattr(template, "kernel_template", sources.kernel_template.__wrapped__)
    assert not is_right()
