"""A gated MLP with its norm is four launches on a GPU, whatever its activation."""

import blocks
import cards
import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import DEVICES, Definition, dynamic, error, on_target
from torch import nn
from transformers.activations import ACT2FN

from quantpass import Recipe, int8_backend, offload, quantize_
from quantpass.core import formulas
from quantpass.runtime import ops
from quantpass.testing import emit

NAMES = "gelu gelu_new gelu_pytorch_tanh gelu_fast gelu_10 quick_gelu relu relu2 relu6 leaky_relu sigmoid tanh mish"
ACTIVATIONS = {name: ACT2FN[name] for name in [*NAMES.split(), "laplace", "linear", "silu"]}
ACTIVATIONS |= {"elu": F.elu, "hardswish": F.hardswish, "softplus": F.softplus}


def mlp(activation, order=1):
    def forward(m, x):
        h = m.norm(x)
        return x + m.down(torch.mul(*(activation(4 * m.gate(h)), m.up(h))[::order]))

    layers = {"gate": nn.Linear(64, 72), "up": nn.Linear(64, 72), "down": nn.Linear(72, 64)}
    return blocks.Layers(forward, norm=blocks.LlamaNorm(64), **layers)


def one_weight(product):
    """Stable Diffusion and Phi-3 have one layer for both factors."""
    layers = {"norm": nn.LayerNorm(64), "both": nn.Linear(64, 144), "down": nn.Linear(72, 64)}
    return blocks.Layers(lambda m, x: x + m.down(product(m.both(m.norm(x)))), **layers)


def geglu(y):
    up, gate = y.chunk(2, -1)
    return up * F.gelu(gate)


def swiglu(y):
    return F.silu(y[..., :72]) * y[..., 72:]


def check(model, launches=4, dtype=torch.float32):
    model, x = model.to(dtype), dynamic(torch.randn(2, 5, 64, dtype=dtype), 1)
    program = emit(model, x, target="sm_90")
    assert len(program.kernels) == launches
    assert error(program.run(x), Definition(model)(x)) < max(1e-3, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", [slow(name, unless=index % 2 == 0) for index, name in enumerate(ACTIVATIONS)])
def test_any_activation(name):
    check(mlp(ACTIVATIONS[name]))


def test_in_bf16_and_with_the_gate_second():
    check(mlp(ACTIVATIONS["gelu_new"], order=-1), dtype=torch.bfloat16)


@pytest.mark.parametrize("product", [geglu, swiglu, lambda y: F.glu(y, -1)], ids=["geglu", "swiglu", "glu"])
def test_the_halves_of_one_layer(product):
    check(one_weight(product))


def test_the_halves_on_the_copy_engine_and_the_vendor_route(monkeypatch):
    cards.shrink(monkeypatch)
    model, x = one_weight(geglu), torch.randn(130, 64)
    for kernel in ("paired-tma", "vendor"):
        with monkeypatch.context() as patch:
            cards.force(patch, kernel, "sm_90-fused")
            assert error(emit(model, x, target="sm_90").run(x), Definition(model)(x)) < 1e-3


@pytest.mark.parametrize("target", DEVICES)
def test_stored_halves_with_silu_merge_on_every_device(target):
    model, x = one_weight(swiglu), torch.randn(7, 64)
    expected, definition = model(x), Definition(quantize_(model))
    assert error(on_target(target, model, x)(x), definition(x)) < 1e-3
    assert error(definition(x), expected) < 0.01
    assert [node.kwargs.get("gated") for node in definition.calls(ops.SCALED_MM)] == [True, None]


def test_offloaded_halves():
    model, x = quantize_(one_weight(swiglu)), torch.randn(7, 64)
    expected = torch.compile(model, backend=int8_backend)(x)
    assert torch.equal(torch.compile(offload(model, "24KB", "cpu"), backend=int8_backend)(x), expected)


@pytest.mark.parametrize(
    "product",
    [
        pytest.param(lambda y: F.gelu(y[..., ::2]) * y[..., 1::2], id="interleaved"),
        pytest.param(lambda y: F.gelu(y[..., :72]) * y[..., :72], id="the same half"),
        pytest.param(lambda y: geglu(y) + y[..., :72].mean(), id="read again"),
        pytest.param(lambda y: F.gelu(y[..., :72]) * y[..., 72:73], id="broadcast"),
        pytest.param(lambda y: F.gelu(y[..., :72]) * y[..., 72:].flip(1), id="rows out of line"),
        pytest.param(lambda y: geglu(y.unflatten(-1, (2, 72))).flatten(-2), id="halves of each head"),
        pytest.param(lambda y: y[..., :72].softmax(-1) * y[..., 72:], id="not pointwise"),
    ],
)
def test_near_misses(product):
    model, x = one_weight(product), torch.randn(2, 5, 64)
    program = emit(model, x, target="sm_90", recipe=Recipe())
    assert "gated" not in program.graphs["fuse_gates"]
    assert error(program.run(x), model(x)) < 0.02


@pytest.mark.parametrize("target", DEVICES)
def test_a_product_that_the_model_widens_does_not_overflow(target):
    model = blocks.Layers(
        lambda m, x: F.silu(m.a(x).float()) * m.b(x).float(), a=nn.Linear(64, 64), b=nn.Linear(64, 64)
    )
    model, x = model.half(), torch.randn(8, 64).half() * 500
    assert model(x).max() > torch.finfo(torch.float16).max
    assert error(on_target(target, model, x)(x), model(x)) < 0.03


def test_a_formula_is_only_ever_arithmetic():
    x = torch.randn(9)
    torch.testing.assert_close(formulas.on_tensors(formulas.SILU, x), F.silu(x))
    with pytest.raises(ValueError, match="'load' in 'load v0' is not one of"):
        formulas.on_tensors("load v0", x)
