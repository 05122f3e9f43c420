"""What only a card can show. `make gpu-check` runs these, with the "cuda" cases of the other files."""

import copy

import blocks
import pytest
import torch
from harness import Definition, error
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from quantpass import int8_backend, numerics
from quantpass.testing import emit, stand_in
from quantpass.testing.program import read_launches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("make", [blocks.gelu_block, blocks.llama_mlp, blocks.projections])
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_the_card_launches_and_computes_what_was_emitted(make, rows):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if target not in stand_in.CARDS:
        pytest.skip(f"emit has no target for {target}")
    model, x = make(256).bfloat16(), torch.randn(rows, 256, dtype=torch.bfloat16)
    real, (wrapper,) = run_and_get_code(torch.compile(copy.deepcopy(model).cuda(), backend=int8_backend), x.cuda())
    program = emit(model, x, target=target)
    assert [kernel.name for _, kernel in read_launches(wrapper)] == [kernel.name for kernel in program.kernels]
    assert error(torch.utils._pytree.tree_map(torch.Tensor.cpu, real), program.run(x)) < 8e-3


@pytest.mark.parametrize("make", [blocks.gelu_block, lambda width: blocks.llama_mlp(width, 2752)])
def test_every_form_of_a_dynamic_kernel_at_full_size(make):
    model = make(2048).cuda().bfloat16()
    compiled, definition = torch.compile(model, backend=int8_backend, dynamic=True), Definition(model)
    for rows in (3, 16, 17, 300, 9000):
        x = torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16)
        assert error(compiled(x), definition(x)) < 8e-3


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_follow_a_change_of_weights(mode):
    model = blocks.llama_mlp(256).cuda().bfloat16()
    compiled = torch.compile(model, backend=int8_backend, mode=mode)
    for step in range(6):
        if step == 4:
            model.down.weight.neg_()
        x = torch.randn(100, 256, device="cuda", dtype=torch.bfloat16)
        assert error(compiled(x), model(x)) < 0.02
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("n", [100, 4000], ids=["layer", "head"])
def test_weights_get_the_same_codes_as_on_the_cpu(n):
    weight = torch.randn(n, 200)
    here, there = (numerics.quantize_weight(w, True, per_row=True) for w in (weight, weight.cuda()))
    assert torch.equal(there.codes.cpu(), here.codes)
    assert torch.equal(there.scales.cpu(), here.scales)
