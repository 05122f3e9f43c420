"""Each instruction set against numerics.py: natively and sanitized, under qemu, or with SIMDe's emulation."""

import math
import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from grids import slow
from harness import error

from quantpass.core import numerics
from quantpass.core.cpp import ATTENTION, CHAIN, GEMM, IMAGES, headers, kernel_file
from quantpass.core.formats import FLOATS, FOREIGN, FP8, INT4, INT8
from quantpass.runtime import cache_ops, fused_ops, image_kernels, ops
from quantpass.runtime.image_ops import IMAGE_CHAIN, filter_matrix, one_step
from quantpass.runtime.image_program import Input, program

K, N, HEAD, EXPERTS, DEEP, HIDDEN = 1100, 101, 32, 2, 3456, 64
SANITIZED = ["g++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX2 = ["-march=x86-64-v3", "-DCPU_CAPABILITY_AVX2"]
AMX = ["-march=sapphirerapids", "-DCPU_CAPABILITY_AVX512"]
MODEL = ["-DMODEL", "-march=native", "-Wno-psabi"]
SIMDE = ["-include", "simde/x86/avx512/dpbusd.h", "-DQP_EMULATED_VPDPBUSD=simde_mm256_dpbusd_epi32"]
HAS = torch.cpu.get_capabilities()
# The compiler, what runs its output, and whether this machine can.
BUILDS = {
    "amx": ([*SANITIZED, *AMX], [], HAS.get("amx_int8")),
    "amx in a model": (["g++", *MODEL, "-fsanitize=address"], [], True),
    "avx512_vnni in a model that refuses tiles": (["g++", *MODEL, "-DREFUSED"], [], True),
    "avx512_vnni": ([*SANITIZED, "-march=cascadelake", "-DCPU_CAPABILITY_AVX512"], [], HAS.get("avx512_vnni")),
    "avx512_vnni with bf16": ([*SANITIZED, "-march=cooperlake", "-DCPU_CAPABILITY_AVX512"], [], HAS.get("avx512_bf16")),
    "avx_vnni": (["g++", *AVX2, *(["-mavxvnni"] if HAS.get("avx_vnni") else SIMDE)], [], HAS.get("avx2")),
    "avx2": ([*SANITIZED, *AVX2], [], HAS.get("avx2")),
    "arm_dot": (["aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-static"], ["qemu-aarch64"], True),
    "arm_dot on Graviton3": (["aarch64-linux-gnu-g++", "-march=armv8-a+sve+bf16", "-static"], ["qemu-aarch64"], True),
    "avx2 from clang++": (["clang++", *AVX2], [], HAS.get("avx2")),
    "amx in a model from clang++": (["clang++", *MODEL], [], True),
    "portable": (["g++"], [], platform.machine() == "x86_64"),
}

RARE = [name for name in BUILDS if any(part in name for part in ("refuses", "clang", "Graviton"))] + [
    "avx512_vnni"
] * bool(HAS.get("avx512_bf16"))


def build(command, folder, output, needs=(*CHAIN, *ATTENTION, "experts.h"), main="standalone.cpp"):
    here = Path(__file__).parent
    source = kernel_file("prelude.h") + (here / "amx_model.h").read_text() if "-DMODEL" in command else ""
    source += headers(needs) + (here / main).read_text()
    (folder / "kernels.cpp").write_text(source)
    flags = ["-std=c++20", "-O1", "-fopenmp", "-ffp-contract=off", f"-I{Path(torch.__file__).parent / 'include'}"]
    flags += ["-Wframe-larger-than=32768"]  # A thread may have a stack of 128 KiB.
    result = subprocess.run([*command, *flags, "kernels.cpp", "-o", output], cwd=folder, capture_output=True, text=True)
    if "simde/" in result.stderr and "No such file" in result.stderr:
        pytest.skip("needs SIMDe")
    assert result.returncode == 0, result.stderr
    assert "frame-larger-than" not in result.stderr, result.stderr
    return folder / output


def tools_for(name):
    compiler, runner, is_possible = BUILDS[name]
    if not is_possible or not all(map(shutil.which, [compiler[0], *runner])):
        pytest.skip(f"needs {' and '.join([compiler[0], *runner])}, or another processor")
    return compiler, runner


def product(x, rows, format, weight, scales):
    codes, row_scales, _, _ = ops.quantize(x, rows.name, True)
    return numerics.scaled_mm(codes, row_scales if rows.has_scales else None, None, weight, scales, None, format)


def cut(matrix, rows, columns):
    return matrix.flatten()[: rows * columns].view(rows, columns)


def operands(m):
    """Rows, attention's inputs and mask, and each row's expert. The last rows have none."""
    experts = torch.arange(m) * (EXPERTS + 1) // m
    return torch.randn(m, K), torch.randn(3, 1, 1, m, HEAD), torch.rand(m, m) < 0.6, experts


@pytest.mark.parametrize("name", [slow(name) if name in RARE else name for name in BUILDS])
def test_the_kernels_are_the_definition(name, tmp_path):
    compiler, runner = tools_for(name)
    int8, scales = torch.randint(-128, 128, (N, numerics.padded(K)), dtype=torch.int8), torch.rand(N)
    int8[0], int8[1] = -128, 127
    fp8 = FP8.encode(torch.randn(int8.shape) * 100, torch.ones(N))
    grouped = INT4[32], FOREIGN["uint4", 128], FOREIGN["nvfp4", 16]
    int4, affine, table = (each.encode(torch.randn(int8.shape) * 50, torch.ones(N)) for each in grouped)
    cases = [operands(m) for m in (1, 4, 5, 11, 37, 270)]
    for x, *_ in cases:
        x[0] = numerics.rotate(torch.ones(1, numerics.padded(K)))[0, :K]  # Its codes are nearly all 127.
    given = [
        int8,
        fp8,
        scales,
        int4,
        affine,
        table,
        *(part for case in cases for part in (torch.tensor(len(case[0])), *case)),
        torch.tensor(0),
    ]
    run = subprocess.run(
        [*runner, build(compiler, tmp_path, "kernels")],
        input=b"".join(part.numpy().tobytes() for part in given),
        capture_output=True,
    )
    assert (run.returncode, run.stderr.decode()) == (0, name.split()[0])

    sizes = [
        size
        for m in (len(x) for x, *_ in cases)
        for size in (*[m * N] * 6, m // 4 * (N // 3), m * N, *[m * HEAD] * 2, 2 * m * N, m * (N // EXPERTS))
    ]
    results = iter(torch.frombuffer(bytearray(run.stdout), dtype=torch.float32).split(sizes))
    stack = [part[: N - N % EXPERTS] for part in (int8, scales)]
    for x, qkv, mask, experts in cases:
        assert torch.equal(next(results), product(x, INT8, INT8, int8, scales).flatten())
        assert error(next(results), product(x, FLOATS[torch.float32], INT8, int8, scales).flatten()) < 2e-6
        assert error(next(results), product(x, FP8, FP8, fp8, scales).flatten()) < 2e-6
        assert torch.equal(next(results), product(x, INT8, INT4[32], int4, scales).flatten())
        assert error(next(results), product(x, INT8, grouped[1], affine, scales).flatten()) < 1e-5
        assert error(next(results), product(x, FLOATS[torch.bfloat16], grouped[2], table, scales).flatten()) < 2e-6
        deep = cut(x, len(x) // 4, DEEP), INT8, INT8, cut(int8, N // 3, DEEP), scales[: N // 3]
        assert torch.equal(next(results), product(*deep).flatten())
        first = *ops.quantize(x, "int8", True)[:2], [int8[:HIDDEN]], [scales[:HIDDEN]], [None], "int8"
        hidden = fused_ops.mm_to_codes(*first, False, None, "relu v0", True, None, None)
        second = None, cut(int8, N, HIDDEN), scales, None, INT8
        assert torch.equal(next(results), numerics.scaled_mm(*hidden, *second).flatten())
        assert error(next(results), ops.attention(*qkv, mask, False, 0.2).flatten()) < 2e-6
        cached = ops.attention(qkv[0], *map(cache_ops.to_cache, qkv[1:]), mask, False, 0.2)
        assert error(next(results), cached.flatten()) < 2e-6
        mixed = fused_ops.attention_to_codes(*qkv.expand(3, 2, 2, -1, -1), mask, False, 0.2, True, True, None, None)
        is_bf16 = len(x) > 16 and name.startswith(("amx", "avx512_vnni in", "avx512_vnni with"))
        assert (
            (1e-3 if is_bf16 else -1)
            < error(next(results), numerics.scaled_mm(*mixed, *second).flatten())
            < (0.01 if is_bf16 else 1e-3)
        )
        assert torch.equal(
            next(results), ops.expert_mm(x, experts, *stack, EXPERTS, "int8", "int8", True, x.dtype).flatten()
        )


def image_steps():
    """Each with its tolerance. Their windows meet edges, padding and the next image."""
    first, last = torch.randn(3, 70, 7, 9), torch.randn(2, 33, 5, 70).movedim(-1, 1)
    square, strided = [3, 1, 1, 1] * 2, [3, 2, 1, 1, 2, 3, 2, 2]
    ending = {"bias": torch.randn(37), "pre_scale": None, "scale": None, "filters": 37, "groups": 1, "rotate": True}
    ending |= {"weight_scales": torch.rand(37) / 100, "format": "int8", "rows": "int8", "formula": "relu v0"}
    for x, geometry, more in [
        (first, square, {"scaling": "image"}),
        (last, strided, {"scaling": "static", "scale": torch.tensor([0.02]), "channels_last": True}),
        (first.bfloat16(), [1, 1, 0, 1] * 2, {"scaling": "window", "dtype": torch.bfloat16}),
        (first.flatten(2), [5, 2, 3, 2], {"scaling": "window", "pre_scale": torch.rand(70)}),
    ]:
        codes = torch.randint(-128, 128, (37, math.prod(geometry[::4]) * 128), dtype=torch.int8)
        yield 0, one_step("convolve", x=x, weight=codes, geometry=geometry, **ending | more)
    for format, shape, groups in [("float32", (37, 70), 1), ("bfloat16", (37, 3), 1), ("float32", (37, 1), 37)]:
        filters = torch.randn(*shape, 3, 2, dtype=getattr(torch, format))
        layer = {"weight": filter_matrix(filters, filters.shape, format), "geometry": strided, "groups": groups}
        layer |= {"format": format, "rows": format, "scaling": "none"}
        yield 1e-5, one_step("convolve", x=first[:, : shape[1] * groups].contiguous(), **ending | layer)
    yield 0, one_step("pool", x=last, geometry=strided[:4] * 2, is_maximum=True)
    yield 0, one_step("upsample", x=first.half(), factors=[2, 4], dtype=torch.float16)
    yield 1e-5, one_step("group_norm", x=first, groups=7, eps=1e-5, formula="sigmoid v0; mul v0 v1")


@pytest.mark.parametrize(
    "name", [name if name in ("amx in a model", "avx2", "arm_dot") else slow(name) for name in BUILDS]
)
def test_the_kernels_for_images_are_the_definition(name, tmp_path):
    (compiler, runner), cases, given = tools_for(name), list(image_steps()), b""
    expected = [IMAGE_CHAIN(*step)[0] for _, step in cases]

    def memory(tensor):
        return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)

    for (_, (inputs, steps)), y in zip(cases, expected, strict=True):
        chain = fused_ops.Chain.decode(steps)
        numbers = program(chain, [Input(x.shape, x.dtype, image_kernels.has_channels_last(x)) for x in inputs])
        buffers = [memory(each).numpy().tobytes() for each in (torch.tensor(numbers), *inputs, torch.zeros_like(y))]
        given += struct.pack("q", len(buffers)) + b"".join(struct.pack("q", len(each)) + each for each in buffers)
    table = image_kernels.table_of_multipliers(fused_ops.Chain.decode(cases[0][1][1]))  # The others' are its start.
    built = build([*compiler, f"-DMULTIPLIERS={table}"], tmp_path, "kernels", IMAGES, "standalone_images.cpp")
    run = subprocess.run([*runner, built], input=given, capture_output=True)
    assert (run.returncode, run.stderr.decode()) == (0, name.split()[0])
    results = torch.frombuffer(bytearray(run.stdout), dtype=torch.uint8).split([y.nbytes for y in expected])
    for (tolerance, _), result, y in zip(cases, results, expected, strict=True):
        memory(actual := torch.empty_like(y)).copy_(result)
        assert error(actual, y) <= tolerance


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_avx_vnni_assembles_without_avx_512(tmp_path):
    built = build(["g++", "-c", "-march=alderlake", "-DCPU_CAPABILITY_AVX2"], tmp_path, "kernels.o")
    code = subprocess.run(["objdump", "-d", built], capture_output=True, text=True).stdout
    assert code.count("{vex} vpdpbusd") == code.count("vpdpbusd") > 0
    assert "zmm" not in code


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_a_build_for_amx_asks_for_tiles_and_has_vnni_too(tmp_path):
    built = build(["g++", "-c", *AMX], tmp_path, "kernels.o")
    code = subprocess.run(["objdump", "-dr", built], capture_output=True, text=True).stdout
    assert all(word in code for word in ("syscall", "tdpbssd", "tdpbf16ps", "multiply_tile"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_our_tile_instructions_are_those_of_the_compilers_intrinsics(tmp_path):
    bodies = {
        "ours": "qp::Tiles t; t.clear<0>(), t.load<4>(p), t.stream<6>(p),"
        "t.multiply<false, 0, 4, 6>(), t.multiply<true, 1, 5, 7>(), t.save<0>(p);",
        "theirs": "_tile_loadconfig(p); _tile_zero(0); _tile_loadd(4, p, 64); _tile_stream_loadd(6, p, 64);"
        "_tile_dpbssd(0, 4, 6); _tile_dpbf16ps(1, 5, 7); _tile_stored(0, p, 64); _tile_release();",
    }
    command = ["g++", *AMX, "-O1", "-c", "-xc++", "-", f"-I{Path(torch.__file__).parent / 'include'}"]
    found = []
    for name, body in bodies.items():
        source = f"{headers(GEMM)}void f(void* p) {{ {body} }}"
        subprocess.run([*command, "-std=c++20", "-o", tmp_path / name], input=source, text=True, check=True)
        code = subprocess.run(["objdump", "-d", tmp_path / name], capture_output=True, text=True).stdout
        found.append(re.findall(r"\t(?:ldtile|tile|tdp)\w+|%tmm\d", code))
    assert found[0] == found[1]
    assert len(found[0]) == 18
