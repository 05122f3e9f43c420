import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import Definition, dynamic, error
from torch import nn

from quantpass.runtime import ops


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def layer(x, *affine):
    return F.layer_norm(x, (32,), *affine)


# Each takes x [4, 4, 32], and the vectors g and b.
CASES = {
    "LayerNorm": (lambda x, g, b: layer(x, g, b), "layer mul add"),
    "no affine": (lambda x, g, b: layer(x), "layer"),
    "RMSNorm": (lambda x, g, b: F.rms_norm(x, (32,), g), "rms mul"),
    "a large eps": (lambda x, g, b: g * rms(x, 3.0), "rms mul"),
    "Gemma": (lambda x, g, b: (rms(x.float()) * (1.0 + g.float())).type_as(x), "rms mul1p"),
    "adaLN": (lambda x, g, b: layer(x) * (1 + x[:, 0][:, None]) + x[:, 1:2], "layer mul1p add"),
    "adaLN, axis added last": (lambda x, g, b: layer(x, g, b) * (1 + x[:, 0])[:, None], "layer mul add mul1p"),
    "a scale for each token": (lambda x, g, b: rms(x) * x.flip(0), "rms mul"),
    "one plus integers": (lambda x, g, b: (rms(x) * (g.int() + 1.0)).type_as(x), "rms mul"),
    "plus two": (lambda x, g, b: rms(x) * (2 + g), "rms mul"),
    "a scale for each position": (lambda x, g, b: rms(x) * x[0], None),
    "a scale for each row": (lambda x, g, b: rms(x) * x[..., :1], None),
    "two axes": (lambda x, g, b: F.layer_norm(x, (4, 32)), None),
    "another axis": (lambda x, g, b: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), None),
    "another tensor's statistics": (lambda x, g, b: x * torch.rsqrt((x + 1).pow(2).mean(-1, True) + 1e-6), None),
    "fourth powers": (lambda x, g, b: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), None),
    "unbiased variance": (lambda x, g, b: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6), None),
    "over each head": (lambda x, g, b: rms(x.unflatten(-1, (2, 16))).flatten(-2), None),
    "a scaled bias": (lambda x, g, b: torch.add(layer(x), b, alpha=3), None),
    "an activation between": (lambda x, g, b: layer(x).relu(), None),
}


def absorbed(forward, dtype=torch.float32):
    model = Layers(forward, linear=nn.Linear(32, 16), g=torch.randn(32), b=torch.randn(32)).to(dtype)
    compiled, x = Definition(model), (torch.randn(4, 4, 32) + 1).to(dtype)
    assert error(compiled(x), model(x)) < 0.02
    (node,) = compiled.calls(ops.QUANTIZE)
    assert ("rsqrt" in compiled.graphs["absorb_norms"]) == ("norm" not in node.kwargs)
    return node.kwargs


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms_and_near_misses(name, dtype):
    norm, steps = CASES[name]
    assert absorbed(lambda m, x: m.linear(norm(x, m.g, m.b)), dtype).get("norm") == steps


def test_a_norm_with_a_second_reader_is_written_out():
    def forward(m, x):
        h = layer(x, m.g, m.b)
        return h.sum(0), m.linear(h)

    assert absorbed(forward)["keep_norm"]


def test_a_norm_whose_middle_is_read_stays_outside():
    def forward(m, x):
        h = layer(x)
        return h, m.linear(h * m.g)

    assert "norm" not in absorbed(forward)


def test_dynamic_batch_and_length():
    model = Layers(lambda m, x: m.linear(CASES["adaLN"][0](x, None, None)), linear=nn.Linear(32, 16))
    compiled = Definition(model)
    for x in (dynamic(torch.randn(4, 5, 32), (0, 1)), torch.randn(7, 3, 32)):
        assert error(compiled(x), model(x)) < 0.02
    assert [node.kwargs["norm"] for node in compiled.calls(ops.QUANTIZE)] == ["layer mul1p add"]
