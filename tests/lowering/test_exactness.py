"""Each kernel against numerics.py, with the ops called directly."""

import pytest
import torch
from grids import crossed, slow
from harness import DEVICES, FLOATS, TARGETS, dynamic, error, on_target
from hypothesis import example, given
from hypothesis import strategies as st

from quantpass.compiler import pipeline
from quantpass.core import numerics
from quantpass.runtime import ops

seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True)
def _no_passes(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", ())


def integer_product(x, weight, ones):
    codes, scales, _, _ = ops.quantize(x, "int8", False, scale=ones[:1])
    return ops.scaled_mm(codes, scales, [weight], [ones], [None], torch.float32, "int8")


def draw_codes(kind, rows, k, low):
    if kind == "extremes":
        return torch.where(torch.rand(rows, k) < 0.5, low, 127)
    if kind == "one value":
        return torch.where(torch.rand(rows, 1) < 0.5, low, 127).repeat(1, k)
    return (
        torch.randint(low, 128, (rows, k)) if kind == "uniform" else (torch.randn(rows, k) * 40).clamp(-127, 127).long()
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("n", "k"), [slow(15, 64), (203, 1088)])
def test_integer_sums_are_exact(target, n, k):
    ones = torch.ones(n)
    run = on_target(target, integer_product, dynamic(torch.zeros(9, k)), torch.zeros(n, k, dtype=torch.int8), ones)

    @given(st.integers(2, 70), st.sampled_from(["extremes", "one value", "uniform", "normal"]), seeds)
    @example(2, "extremes", 0)
    @example(4, "one value", 0)
    @example(5, "one value", 0)
    @example(16, "extremes", 0)
    @example(17, "uniform", 0)
    @example(300, "normal", 0)
    def check(m, kind, seed):
        torch.manual_seed(seed)
        x, weight = draw_codes(kind, m, k, -127), draw_codes(kind, n, k, -128)
        assert torch.equal(run(x.float(), weight.to(torch.int8), ones), (x @ weight.t()).float())

    check()


@pytest.mark.parametrize("target", ["avx2", *DEVICES])
def test_the_deepest_sum_does_not_overflow(target):
    k, ones = numerics.MAX_DEPTH, torch.ones(2)
    weight = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, k)
    run = on_target(target, integer_product, dynamic(torch.zeros(3, k)), weight, ones)
    for m in (2, 6):
        x = torch.tensor([[127], [-127]]).repeat(m // 2, k)
        assert torch.equal(run(x.float(), weight, ones), (x @ weight.long().t()).float())


def codes_and_scales(x, identity, ones, pre_scale=None):
    """Only scaled_mm can read the codes, so an identity matrix brings them out."""
    codes, scales, _, _ = ops.quantize(x, "int8", True, pre_scale)
    return ops.scaled_mm(codes, torch.ones_like(scales), [identity], [ones], [None], torch.float32, "int8"), scales


@pytest.mark.parametrize(
    ("target", "dtype"),
    crossed(["avx2", "portable", "sm_75"], FLOATS)
    + [
        slow(target, dtype, unless=target in ("cpu", "sm_90"))
        for target in ("cpu", "sm_80", "sm_89", "sm_90")
        for dtype in FLOATS
    ]
    + [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in FLOATS],
)
def test_codes_are_those_of_the_definition(target, dtype):
    k = {torch.float32: 200, torch.bfloat16: 15, torch.float16: 128}[dtype]
    depth = numerics.padded(k)
    constants = (
        torch.eye(depth, dtype=torch.int8),
        torch.ones(depth),
        torch.rand(k) if dtype == torch.float32 else None,
    )
    run = on_target(target, codes_and_scales, dynamic(torch.zeros(9, k, dtype=dtype)), *constants)

    # A GPU's kernel treats each row alike, and the interpreter is slow.
    @given(st.integers(2, 6 if target.startswith("sm_") else 40), st.sampled_from([1e-3, 1.0, 300.0]), seeds)
    def check(m, size, seed):
        torch.manual_seed(seed)
        x = (torch.randn(m, k) * torch.rand(k) ** 4 * size).to(dtype)
        codes, scales = run(x, *constants)
        expected, expected_scales, _, _ = ops.quantize(x, "int8", True, constants[2])
        assert torch.equal(codes, expected.float())
        assert torch.equal(scales, expected_scales)

    check()


def weight_only(x, weight, weight_scales, bias):
    codes, _, _, _ = ops.quantize(x, "float32", True)
    return ops.scaled_mm(codes, None, [weight], [weight_scales], [bias], torch.float32, "int8")


@pytest.mark.parametrize("target", TARGETS)
def test_weight_only_sums(target):
    layer = (torch.randint(-128, 128, (101, 256), dtype=torch.int8), torch.rand(101), torch.randn(101))
    run = on_target(target, weight_only, dynamic(torch.zeros(9, 200)), *layer)

    @given(st.integers(2, 6 if target == "sm_75" else 40), seeds)
    @example(20 if target == "sm_75" else 270, 0)  # The vendor route has no tiles, and is slow to interpret.
    def check(m, seed):
        torch.manual_seed(seed)
        x = torch.randn(m, 200)
        assert error(run(x, *layer), weight_only(x, *layer)) < 2e-6

    check()
