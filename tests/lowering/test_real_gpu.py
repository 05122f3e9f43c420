"""The kernels on a card. `make gpu-check` runs these, with the "cuda" cases of the other files."""

import copy
import subprocess
import sys

import blocks
import cards
import pytest
import rehearsal
import torch
from grids import crossed, slow
from harness import Definition, error
from rehearsal import size
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from quantpass import Backend, explain, int8_backend
from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.lowering.triton.cards import card
from quantpass.lowering.triton.choosing import chooser, doctor_sites, sites, trials
from quantpass.testing import emit, stand_in
from quantpass.testing.program import read_launches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("make", "rows"), crossed([blocks.gelu_block, blocks.llama_mlp, blocks.projections], [1, 16, 40])
)
def test_the_card_launches_and_computes_what_was_emitted(make, rows):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if target not in stand_in.CARDS:
        pytest.skip(f"emit has no target for {target}")
    model, x = make(256).bfloat16(), torch.randn(rows, 256, dtype=torch.bfloat16)
    real, (wrapper,) = run_and_get_code(torch.compile(copy.deepcopy(model).cuda(), backend=int8_backend), x.cuda())
    program = emit(model, x, target=target)
    assert [kernel.name for _, kernel in read_launches(wrapper)] == [kernel.name for kernel in program.kernels]
    assert error(torch.utils._pytree.tree_map(torch.Tensor.cpu, real), program.run(x)) < 8e-3


@pytest.mark.parametrize("make", [slow(blocks.gelu_block), lambda width: blocks.llama_mlp(width, width * 43 // 32)])
def test_every_form_of_a_dynamic_kernel_at_full_size(make):
    model = make(width := size(2048, 64)).cuda().bfloat16()
    compiled, definition = torch.compile(model, backend=int8_backend, dynamic=True), Definition(model)
    for rows in size((3, 16, 17, 300, 9000), (3, 17)):
        x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
        assert error(compiled(x), definition(x)) < 8e-3


def test_every_candidate_passes_the_check(monkeypatch, with_trials):
    if rehearsal.is_on:
        monkeypatch.setattr(doctor_sites, "_N", 24)
        monkeypatch.setattr(doctor_sites, "_K", 64)
        monkeypatch.setattr(sites.Site, "checked_rows", lambda site: [site.low])
    assert chooser.check_every_candidate(doctor_sites.sites_for_every_kernel(torch.device("cuda", 0))) == []


@pytest.mark.parametrize("kind", [slow(kind, unless=kind == "int8") for kind in cards.SCHEMES])
def test_the_card_times_its_candidates_once(monkeypatch, with_trials, kind):
    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "1")
    dtype, recipe = cards.SCHEMES[kind]
    rows, width, hidden = size((3000, 1024, 2752), (5, 64, 72))
    model, x = blocks.llama_mlp(width, hidden).cuda().to(dtype), torch.randn(rows, width, device="cuda", dtype=dtype)
    state = torch.cuda.get_rng_state()
    report = explain(model, x, recipe=recipe)
    assert all(layer.kernel for layer in report.layers)
    assert not any("dropped" in note for note in report.notes)
    monkeypatch.setattr(trials, "generate", None)
    assert error(torch.compile(model, backend=Backend(recipe))(x), model(x)) < 0.03
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_every_int8_candidate_gives_the_same_bits(monkeypatch):
    x, results = torch.randn(size((5000, 1024), (20, 64)), device="cuda", dtype=torch.bfloat16), []
    model = blocks.gelu_block(x.shape[1]).cuda().bfloat16()
    for name in [*card(x.device).gemms(INT8, one_row=False), "vendor"]:
        torch._dynamo.reset()
        with monkeypatch.context() as patch, torch._inductor.config.patch(force_disable_caches=True):
            cards.force(patch, name, card(x.device).kernel_name("fused"))
            results.append(torch.compile(model, backend=int8_backend)(x))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_card_leaves_the_first_without_a_context():
    program = """
import torch, quantpass
layer, x = torch.nn.Linear(256, 256, device="cuda:1"), torch.randn(40, 256, device="cuda:1")
with torch.no_grad():
    torch.compile(layer, backend=quantpass.int8_backend)(x), quantpass.quantize_(layer)(x)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("mode", ["reduce-overhead", slow("max-autotune")])
def test_modes_follow_a_change_of_weights(mode):
    model = blocks.llama_mlp(256).cuda().bfloat16()
    compiled = torch.compile(model, backend=int8_backend, mode=mode)
    for step in range(6):
        if step == 4:
            model.down.weight.neg_()
        x = torch.randn(size(100, 3), 256, device="cuda", dtype=torch.bfloat16)
        assert error(compiled(x), model(x)) < 0.02
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("n", [100, 4000], ids=["layer", "head"])
def test_weights_get_the_same_codes_as_on_the_cpu(n):
    weight = torch.randn(n, 200)
    here, there = (numerics.quantize_weight(w, INT8, True, per_row=True) for w in (weight, weight.cuda()))
    assert torch.equal(there.codes.cpu(), here.codes)
    assert torch.equal(there.scales.cpu(), here.scales)
