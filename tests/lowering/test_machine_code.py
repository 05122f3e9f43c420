"""What the templates compile to on each card, read with no GPU."""

import re

import blocks
import cards
import pytest
import torch
from grids import crossed, slow
from harness import dynamic
from torch import nn
from torch.testing import FileCheck

from quantpass.lowering.triton import tiles
from quantpass.lowering.triton.choosing import chooser
from quantpass.testing import emit

compile_kernel = pytest.importorskip("quantpass.testing.machine_code", exc_type=ModuleNotFoundError).compile_kernel
bare_kernels = pytest.importorskip("bare_kernels")

pytestmark = pytest.mark.filterwarnings("ignore:int8 is slow")
SIZE = 3072
MAKERS = {"gelu": lambda: blocks.gelu_block(SIZE), "gate": lambda: blocks.gated(SIZE, SIZE)}
# None is a dynamic number, whose kernel holds all three forms.
ROWS = {"dynamic": None, "skinny": 16, "medium": 200, "large": 4096}


def kernels(monkeypatch, target, kind, name, make, rows):
    cards.force(monkeypatch, name)
    dtype, recipe = cards.SCHEMES[kind]
    x = torch.empty(rows or 100, SIZE, dtype=dtype)
    return emit(blocks.unfilled(make, dtype), x if rows else dynamic(x), target=target, recipe=recipe).kernels


def both_gemms(monkeypatch, target, kind, name, rows):
    """With GELU and a residual, and with the SiLU gate. One graph holds both, which saves tracing twice."""

    def make():
        return blocks.Layers(lambda m, x: (m.gelu(x), m.gate(x)), **{name: make() for name, make in MAKERS.items()})

    gemms = [kernel for kernel in kernels(monkeypatch, target, kind, name, make, rows) if "WEIGHT0" in kernel.source]
    assert ["WEIGHT1" in gemm.source for gemm in gemms] in ([False, True], [True, False])
    assert sum("libdevice.erf" in gemm.source for gemm in gemms) == 1
    return gemms


def check_resources(target, kernel, programs=1):
    code = compile_kernel(kernel.source)
    assert code.spill_bytes == 0
    assert programs * code.shared_bytes <= tiles.ARCHITECTURES[int(target[3:])].shared_bytes
    assert programs * code.registers * code.warps * 32 <= 1 << 16
    return code


def tensor_core_instruction(target, kind):
    if target == "sm_90" and kind != "float":
        return {"int8": "IGMMA", "fp8": "QGMMA", "half": "HGMMA"}[kind]
    letter = {"int8": "I", "fp8": "Q"}.get(kind, "H")
    has_tensor_memory = target in ("sm_100", "sm_103") and kind != "float" and (target, kind) != ("sm_103", "int8")
    return f"UTC{letter}MMA" if has_tensor_memory else f"{letter}MMA"


FIRST = {case[:2]: case[2] for case in reversed(cards.CANDIDATES)}  # what a card uses if it times nothing


def is_quick(target, kind):
    """The default recipe on two cards, and each other kind of product on one. `make test-all` has the rest."""
    others = [("sm_90", "fp8"), ("sm_80", "half"), ("sm_89", "float")]
    return (target, kind) in [("sm_86", "int8"), ("sm_90", "int8"), *others]


# The quick cases are dynamic kernels, which hold every form.
@pytest.mark.parametrize(
    ("target", "kind", "name", "form"),
    [
        slow(
            *case,
            form,
            unless=form == "dynamic" and is_quick(*case[:2]) and case[2] == FIRST[case[:2]],
            id="-".join((*case, form)),
        )
        for case in cards.CANDIDATES
        for form in ROWS
    ],
)
def test_no_candidate_spills(monkeypatch, target, kind, name, form):
    candidate = tiles.ARCHITECTURES[int(target[3:])].gemms[kind][name]
    for gemm in both_gemms(monkeypatch, target, kind, name, ROWS[form]):
        code = check_resources(target, gemm, programs=2 if name.startswith("paired") else 1)
        has_large_tiles = form in ("dynamic", "large")
        assert ("UTMALDG" in code.instructions) == (candidate.tma and has_large_tiles)
        assert (candidate.tma and form == "large") or "LDGSTS" in code.instructions, "the loads are not pipelined"
        assert not has_large_tiles or tensor_core_instruction(target, kind) in code.instructions
        assert not re.search(r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{", code.ptx), "a left operand is in registers"
        if form == "dynamic":
            FileCheck().check("# split-K").check("# tiled").check("# tiled").run(gemm.source)


@pytest.mark.parametrize("name", tiles.GEMVS)
@pytest.mark.parametrize(
    ("target", "kind"),
    [slow(*pair, unless=is_quick(*pair)) for pair in dict.fromkeys(case[:2] for case in cards.CANDIDATES)],
)
def test_no_gemv_spills_and_int8_has_dp4a(monkeypatch, target, kind, name):
    for gemm in both_gemms(monkeypatch, target, kind, name, 1):
        code = check_resources(target, gemm)
        assert ("IDP" in code.instructions) == (kind == "int8")
        assert not any("MMA" in instruction for instruction in code.instructions)


@pytest.mark.parametrize("name", ["paired-tma", "single-tma"])
def test_siblings_choose_among_their_descriptors(monkeypatch, name):
    gemm = kernels(monkeypatch, "sm_90", "int8", name, lambda: blocks.projections(SIZE, 1024), 4096)[1]
    assert gemm.source.count("make_tensor_descriptor") == 4
    assert "UTMALDG" in check_resources("sm_90", gemm).instructions


@pytest.mark.parametrize(("target", "k"), crossed(cards.TEMPLATED, [64, 768, 4096, 14336, 32768]))
def test_quantize_is_one_kernel_at_any_width(target, k):
    model = blocks.unfilled(lambda: nn.Sequential(nn.LayerNorm(k), nn.Linear(k, 64)), torch.bfloat16)
    quantize, _ = emit(model, torch.empty(64, k, dtype=torch.bfloat16), target=target).kernels
    assert check_resources(target, quantize).shared_bytes <= 64, "only a row's statistics go through shared memory"


@pytest.mark.parametrize(("target", "name"), [("sm_89", "single"), ("sm_90", "paired"), ("sm_90", "single-tma")])
def test_fp8_sums_are_promoted_at_each_step(monkeypatch, target, name):
    gemm = kernels(monkeypatch, target, "fp8", name, lambda: nn.Linear(SIZE, SIZE, bias=False), 4096)[1]
    code, tile = compile_kernel(gemm.source), tiles.ARCHITECTURES[int(target[3:])].gemms["fp8"][name].large
    # With no bias, nothing else in the kernel adds floats.
    assert code.instructions.count("FADD") >= tile.m * tile.n // (32 * code.warps)


def assert_near(kernel, bare):
    ours = compile_kernel(kernel.source).instructions
    print(len(ours), ours.count("BAR"), "against", len(bare.instructions), bare.instructions.count("BAR"))
    assert len(ours) <= 1.5 * len(bare.instructions)
    assert ours.count("BAR") <= 1.5 * bare.instructions.count("BAR")


@pytest.mark.parametrize(("name", "gelu"), crossed(tiles.ARCHITECTURES[90].gemms["int8"], [False, True]))
def test_the_gemm_is_about_as_short_as_a_bare_one(monkeypatch, name, gelu):
    candidate = tiles.ARCHITECTURES[90].gemms["int8"][name]
    m, n, k, stages, _ = candidate.large
    operands = [f"tensordesc<i8[{rows}, {k}]>" if candidate.tma else "*i8" for rows in (m, n)]
    types, tile = [*operands, *["*fp32"] * 2, *["*bf16"] * 3], (m, n, k, candidate.tma)
    bare = bare_kernels.compiled(bare_kernels.matrix_product, types, candidate.warps, stages, TILE=tile, GELU=gelu)
    make = MAKERS["gelu"] if gelu else lambda: nn.Linear(SIZE, SIZE, bias=False)
    assert_near(kernels(monkeypatch, "sm_90", "int8", name, make, 4096)[1], bare)


def test_the_gemv_is_about_as_short_as_a_bare_one(monkeypatch):
    bare = bare_kernels.compiled(bare_kernels.vector_product, ["*i32", "*i32", "*fp32", "*bf16"], warps=4)
    assert_near(kernels(monkeypatch, "sm_90", "int8", "gemv", lambda: nn.Linear(SIZE, SIZE, bias=False), 1)[1], bare)


@pytest.mark.parametrize("norm", [False, True], ids=["bare", "norm"])
def test_quantize_is_about_as_short_as_a_bare_one(monkeypatch, norm):
    bare = bare_kernels.compiled(bare_kernels.quantized_row, [*["*bf16"] * 3, "*i8", "*fp32"], warps=4, NORM=norm)
    make = MAKERS["gelu"] if norm else lambda: nn.Linear(SIZE, SIZE)
    assert_near(kernels(monkeypatch, "sm_90", "int8", "paired", make, 4096)[0], bare)


def test_int8_on_sm_103_names_fp8():
    chooser._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=r"int8 is slow on .*sm_103.*fp8_backend"):
        emit(nn.Linear(64, 64), torch.randn(2, 64), target="sm_103")
