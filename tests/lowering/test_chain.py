"""The CPU's chains and the codes that their GEMMs give, against the definitions."""

import ctypes

import blocks
import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import Definition, dynamic, error, on_target
from torch import nn

from quantpass import Recipe
from quantpass.core import cpp, formulas
from quantpass.lowering.cpu.formulas import as_lambda
from quantpass.runtime import fused_ops, ops

ROWS = (2, 4, 5, 37, 130, 530)


def exact_mlp():
    """Each step is one fp32 operation, so the kernels must give the definition's bits."""

    def forward(m, x, gate):
        return x + gate * m.down(m.a(x).relu() * m.b(x)) * m.gain

    sizes = {"a": (100, 192), "b": (100, 192), "down": (192, 100)}
    return blocks.Layers(forward, gain=torch.rand(100), **{name: nn.Linear(*size) for name, size in sizes.items()})


@pytest.mark.parametrize(
    ("target", "recipe"),
    [("cpu", Recipe()), ("avx2", Recipe("int4")), slow("portable", Recipe()), slow("cpu", Recipe(rotate=False))],
)
def test_a_row_has_the_definitions_bits_in_any_batch_on_any_threads(target, recipe):
    model, x, gate = exact_mlp(), torch.randn(max(ROWS), 100), torch.randn(max(ROWS), 100)
    x[1], x[3, 7], x[40, 0] = 0, torch.nan, torch.inf
    expected = (definition := Definition(model, recipe))(x, gate)
    assert len(definition.units[0].calls(fused_ops.CHAIN)) == 1
    assert expected.isnan().any(1).nonzero().flatten().tolist() == [3, 40]
    for threads in (1, 3):
        torch.set_num_threads(threads)
        run = on_target(target, model, dynamic(x[:9].clone()), dynamic(gate[:9].clone()), recipe=recipe)
        for m in ROWS:
            torch.testing.assert_close(run(x[:m], gate[:m]), expected[:m], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float32)])
def test_norms_and_operands_for_each_item(dtype):
    def forward(m, x, modulation):
        shift, scale, gate = modulation[:, None].chunk(3, -1)
        h = x + gate * m.out(x)
        return m.last(h + m.mlp(F.layer_norm(h, (72,)) * (1 + scale) + shift)), h

    def inputs(batch, tokens):
        return dynamic(torch.randn(batch, tokens, 72).to(dtype), [0, 1]), dynamic(torch.randn(batch, 216).to(dtype))

    torch.set_num_threads(2)
    mlp = nn.Sequential(nn.Linear(72, 128), nn.GELU(), nn.Linear(128, 72))
    model = blocks.Layers(forward, out=nn.Linear(72, 72), mlp=mlp, last=blocks.LlamaNorm(72)).to(dtype)
    run, definition = on_target("cpu", model, *inputs(3, 5)), Definition(model)
    for sizes in [(2, 2), (3, 7), (7, 45)]:
        assert error(run(*(given := inputs(*sizes))), definition(*given)) < (2e-3 if dtype == torch.float32 else 6e-3)
    (chain,) = definition.units[0].calls(fused_ops.CHAIN)
    assert len(fused_ops.Chain.decode(chain.args[1]).steps) == 6


def test_a_pre_scale_and_a_fixed_scale():
    def layers(x, weight, scales, pre_scale, fixed):
        def layer(rows, **given):
            return ops.scaled_mm(
                *ops.quantize(rows, "int8", True, **given)[:2], [weight], [scales], [None], x.dtype, "int8"
            )

        return layer(layer(x).abs(), pre_scale=pre_scale, scale=fixed)

    weight, scales = torch.randint(-128, 128, (64, 64), dtype=torch.int8), torch.rand(64) / 100
    constants, x = (weight, scales, torch.rand(64) + 0.5, torch.tensor([0.03])), torch.randn(50, 64)
    x[1, 0] = torch.nan
    run, definition = on_target("cpu", layers, dynamic(x[:9].clone()), *constants), Definition(layers)
    for m in (3, 50):
        torch.testing.assert_close(
            run(x[:m], *constants), definition(x[:m], *constants), atol=0, rtol=0, equal_nan=True
        )
    assert definition.units[0].calls(fused_ops.CHAIN)


def test_each_step_of_a_formula():
    binary = ("add", "sub", "mul", "truediv", "maximum", "minimum")
    tests = [f"{name} v0 v1; where v2 v0 -inf" for name in ("ge", "gt", "le", "lt")]
    unary = formulas.STEPS.keys() - {*binary, "where", *(test.split()[0] for test in tests)}
    cases = [
        (text, False)
        for text in (*tests, *(f"{name} v0 v1" for name in binary), *(f"{name} v0" for name in sorted(unary)))
    ]
    cases.append(("erf v0", True))
    lines = [
        f"qp::store(y + {i} * n + at, {as_lambda(text, 2, is_coarse)}(a, b));"
        for i, (text, is_coarse) in enumerate(cases)
    ]
    loop = "for (int at = 0; at < n; at += qp::LANES) { const auto a = qp::widen(x + at), b = qp::widen(x + n + at);"
    source = f'extern "C" void run(float* y, const float* x, int n) {{ {loop} {"".join(lines)} }} }}'
    special = torch.tensor(
        [0, -0.0, 1, -1, 1e-40, 3e38, -3e38, 88.5, 89, 0.3, -0.3, 1e-8, -1e-8, torch.inf, -torch.inf, torch.nan]
    )
    a = torch.cat([special, torch.linspace(-8, 8, 4096), torch.randn(4096) * torch.logspace(-6, 3, 4096)])
    x, y = torch.stack([a, a.roll(1)]), torch.empty(len(cases), len(a))
    cpp.load_library(cpp.headers(["formulas.h"]) + source).run(
        *(ctypes.c_void_p(each.data_ptr()) for each in (y, x)), len(a)
    )
    for (text, is_coarse), result in zip(cases, y, strict=True):
        limits = {"atol": 1.4e-4, "rtol": 0} if is_coarse else {"atol": 1e-27, "rtol": 2e-6}
        torch.testing.assert_close(
            result,
            formulas.on_tensors(text, *x),
            **limits,
            equal_nan=True,
            msg=lambda found, text=text: f"{text}: {found}",
        )
