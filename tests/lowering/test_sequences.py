"""The launches that each block becomes. Names can mislead, so the kernels' bodies are checked too."""

import re

import blocks
import pytest
import torch
from harness import GPUS, dynamic
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe
from quantpass.testing import emit

everywhere = pytest.mark.parametrize("target", ["cpu", *GPUS])
only_gpus = pytest.mark.parametrize("target", GPUS)

# What each step looks like in a C++ kernel, and in a Triton one.
_SPELLINGS = {
    "mean": (".centred()", "v - average"),
    "rms": (".over_rms(", "tl.rsqrt"),
    "modulate": (".times<true>(", " + 1.0"),
    "rotate": ("row.set<true>", "tl.flip("),
    "round": ("qp::quantize_rows<", "12582912.0"),
    "gemm": ("qp::gemm<", "sums0"),
    "silu product": ("qp::silu", "tl.sigmoid(y0)"),
    "gelu": ("qp::erf>", "libdevice.erf"),
    "tanh": ("qp::tanh>", "tanh"),
    "residual": ("in_ptr", "in_ptr"),
    "term": ("&row_offsets[", "ROW_OFFSETS + m"),
}


def body(kernel):
    """A kernel's own code, without the headers in front of it."""
    return kernel.source[max(kernel.source.find('extern "C"'), kernel.source.find("@triton.jit")) :]


def check_bodies(target, kernels, *steps):
    assert len(kernels) == len(steps)
    for kernel, expected in zip(kernels, steps, strict=True):
        checks = FileCheck()
        for step in expected:
            checks = checks.check(_SPELLINGS[step][target != "cpu"])
        checks.run(body(kernel))


def emitted(target, model, *extra, width=128, recipe=None):
    inputs = (dynamic(torch.randn(2, 24, width, dtype=torch.bfloat16), 1), *extra)
    return emit(model.bfloat16(), inputs, target=target, recipe=recipe)


@everywhere
def test_norm_linear_gelu_residual_is_two_launches(target):
    program = emitted(target, blocks.gelu_block(128))
    FileCheck().check("fused_quantize").check_next("scaled_mm").check_same("w0_codes").run(program.calls)
    check_bodies(target, program.kernels, ["mean", "rms", "rotate", "round"], ["gemm", "residual", "gelu"])


@only_gpus
def test_stacked_blocks_keep_their_epilogues(target):
    program = emitted(target, nn.Sequential(*(blocks.gelu_block(128) for _ in range(3))))
    check_bodies(target, program.kernels, *[["rms", "round"], ["gemm", "residual", "gelu"]] * 3)
    assert len({kernel.name for kernel in program.kernels}) == 2


@only_gpus
def test_a_llama_mlp_is_four_launches(target):
    program = emitted(target, blocks.llama_mlp())
    checks = FileCheck().check("fused_quantize").check_next("w0_codes").check_same("w1_codes")
    checks.check_next("fused_quantize").check_next("w2_codes").run(program.calls)
    steps = (["rms", "rotate", "round"], ["gemm", "silu product"], ["rotate", "round"], ["gemm", "residual"])
    check_bodies(target, program.kernels, *steps)


@pytest.mark.parametrize("kind", ["gated", "gelu"])
def test_an_mlp_with_its_norm_has_one_quantize_and_no_hidden_floats_on_the_cpu(kind):
    model = blocks.llama_mlp(128, 448) if kind == "gated" else blocks.gelu_mlp(128, 448)
    program = emitted("cpu", model)
    (kernel,) = program.kernels
    checks = FileCheck().check("qp::chain(").check_count("qp::quantize_rows<128", 1, exactly=True)
    checks.check("qp::gemm_to_codes<128").check("qp::gemm<448").check("qp::map_strip").run(body(kernel))
    assert body(kernel).count("qp::quantize_rows<") == 1
    assert set(re.findall(r"block.value<(\w+)>\(\d+\) \+ m \* (\d+)", body(kernel))) == set(), (
        "no row of floats between the steps"
    )
    assert not re.search(r"empty_strided.*448", program.source)


@everywhere
def test_attention_projections_are_one_gemm(target):
    program = emitted(target, blocks.projections())
    FileCheck().check("fused_quantize").check_next("w0_codes").check_same("w1_codes").check_same("w2_codes").check_not(
        "scaled_mm"
    ).run(program.calls)
    check_bodies(target, program.kernels[:2], ["mean", "rms", "round"], ["gemm"])


@everywhere
def test_a_head_adds_its_term_in_the_gemm(target):
    program = emitted(target, nn.Sequential(blocks.LlamaNorm(128), nn.Linear(128, 3000)))
    FileCheck().check("w0_pre_scale").check_same("w0_mean").check_next("w0_codes").run(program.calls)
    check_bodies(target, program.kernels, ["rms", "round"], ["term"])


@everywhere
def test_weight_only_keeps_its_weights_in_int8(target):
    program = emitted(target, blocks.llama_mlp(), recipe=Recipe(activations="float"))
    steps = [["rms", "rotate"], ["gemm", "silu product"], ["rotate"], ["gemm", "residual"]]
    check_bodies(
        target,
        program.kernels,
        *([["rms", "rotate", "gemm", "silu product", "rotate", "gemm"]] if target == "cpu" else steps),
    )
    buffers = [line for line in program.source.splitlines() if " = empty_strided_" in line]
    assert buffers
    assert all("*s" in line for line in buffers), "a buffer whose size ignores the batch could hold a float weight"


def flux_block(target):
    # Imported here, so that `make gpu-check` can collect this folder without diffusers.
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    block = FluxTransformerBlock(dim=128, num_attention_heads=2, attention_head_dim=64).bfloat16()
    image, text, time = (torch.randn(*shape, 128, dtype=torch.bfloat16) for shape in [(2, 40), (2, 24), (2,)])
    program = emit(block, (image, text, time), target=target)
    FileCheck().check_not("extern_kernels.mm").check_not("extern_kernels.addmm").run(program.calls)
    return program


def test_a_flux_block_on_the_cpu():
    launches = [body(kernel) for kernel in flux_block("cpu").kernels]
    # For each stream, the MLP is a chain whose first GEMM gives codes through its GELU.
    assert [("qp::step::tanh" in each) for each in launches if "qp::gemm_to_codes<" in each] == [True, True]
    assert sum(each.count(".centred()") for each in launches) == 4


@only_gpus
def test_a_flux_block(target):
    program = flux_block(target)
    lines = list(zip(program.calls.splitlines(), program.kernels, strict=True))
    gemms = [(line, kernel) for line, kernel in lines if "_codes" in line]
    # Two modulations, and for each stream: q, k and v together, the output, and the MLP's two.
    assert sorted(line.count("_codes") for line, _ in gemms) == [1] * 8 + [3, 3]
    assert sum(_SPELLINGS["tanh"][target != "cpu"] in body(kernel) for _, kernel in gemms) == 2
    normed = [kernel for kernel in program.kernels if _SPELLINGS["mean"][target != "cpu"] in body(kernel)]
    check_bodies(target, normed, *[["mean", "rms", "modulate", "rotate", "round"]] * 4)
