import pytest
import torch
from harness import Definition, error
from torch import nn

from quantpass import int8_backend

pytestmark = pytest.mark.real_sizes


@pytest.mark.parametrize(("rows", "width", "calls"), [(1, 8, 0), (2, 8, 2), (1, 32, 2)])
def test_only_what_inductor_would_decompose_is_inlined(rows, width, calls):
    model, x = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)), torch.randn(rows, width)
    run = Definition(model)
    assert error(run(x), model(x)) < 1e-6
    assert run.reasons == ["too small to gain"] * 2
    assert len(run.calls(torch.ops.aten.addmm.default)) == calls


def test_inlined_layers_compile_beside_quantized_ones():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 64), nn.Linear(64, 64), nn.Linear(64, 1)).bfloat16()
    x = torch.randn(1, 8, dtype=torch.bfloat16)
    assert error(torch.compile(model, backend=int8_backend)(x), Definition(model)(x)) < 0.02
