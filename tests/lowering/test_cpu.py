import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import blocks
import pytest
import torch
from grids import slow
from harness import Definition, dynamic, error
from torch import nn

from quantpass import Backend, Recipe, int8_backend
from quantpass.runtime import ops
from quantpass.testing import emit


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(activations="float")], ids=["dynamic", "weight-only"])
def test_results_do_not_depend_on_threads_or_batch(recipe):
    layer, x = nn.Linear(1100, 500), torch.randn(530, 1100)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        compiled = torch.compile(layer, backend=Backend(recipe), dynamic=True)
        results += [compiled(x), torch.cat([compiled(part) for part in x.split([3, 2, 300, 225])])]
    assert all(torch.equal(result, results[i % 2]) for i, result in enumerate(results))
    assert error(results[1], results[0]) <= (2e-6 if recipe.activations == "float" else 0)
    assert error(results[0], layer(x)) < 0.015


@pytest.mark.parametrize(("simdlen", "name"), [(512, "avx512_vnni"), (256, "avx2"), slow(1, "portable")])
def test_each_instruction_set_is_the_one_that_gets_built(simdlen, name):
    from torch._inductor.codecache import CppCodeCache

    needs = {"avx512_vnni": "avx512_vnni", "avx2": "avx2"}
    if name == "avx2" and torch.cpu.get_capabilities().get("avx_vnni"):
        name = "avx_vnni"
    if name == "avx512_vnni" and torch.cpu.get_capabilities().get("amx_int8") and torch.cpu._init_amx():
        name = "amx"
    if name in needs and not torch.cpu.get_capabilities().get(needs[name]):
        pytest.skip(f"needs {name}")
    with torch._inductor.config.patch({"cpp.simdlen": simdlen}):
        source = emit(nn.Linear(64, 8), torch.randn(2, 64), target="cpu").kernels[1].source
        library = CppCodeCache.load(f'{source}\nextern "C" int is_it() {{ return !strcmp(QP_ISA, "{name}"); }}')
    assert library.is_it()


def test_offsets_past_two_to_the_31():
    # Pages that are never written take no memory, so this 4 GB input costs a few kilobytes.
    layer = nn.Linear(64, 8, dtype=torch.bfloat16)
    x = torch.empty(2**31 + 2**20, dtype=torch.bfloat16).as_strided((9, 64), (2**28 + 64, 1))
    x.copy_(torch.randn(9, 64))
    assert error(torch.compile(layer, backend=int8_backend)(x), layer(x.contiguous())) < 0.02


def test_weights_past_two_to_the_31():
    def product(x, weight, scales):
        codes, row_scales, _, _ = ops.quantize(x, "int8", False)
        return ops.scaled_mm(codes, row_scales, [weight], [scales], [None], torch.float32, "int8")

    n, k = 2**19 + 100, 4096
    weight, scales, x = torch.empty(n, k, dtype=torch.int8), torch.ones(n), torch.randn(5, k)
    weight[-50:].random_(-128, 128)
    compiled = torch.compile(product, backend=int8_backend)
    for rows in (dynamic(x), x[:2]):
        assert torch.equal(compiled(rows, weight, scales)[:, -50:], product(rows, weight[-50:], scales[-50:]))


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    program = "import torch, quantpass; torch.compile(torch.nn.Linear(64, 64), backend='quantpass')(torch.ones(64))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MissingCompilerError" in result.stderr
    assert "apt install g++" in result.stderr


def test_results_do_not_share_memory_across_calls_or_threads():
    model, inputs = blocks.gelu_block(), torch.randn(200, 1, 200).unbind()
    compiled = torch.no_grad()(torch.compile(model, backend=int8_backend).forward)
    expected = [compiled(x).clone() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat(list(pool.map(compiled, inputs))), torch.cat(expected))
    assert error(expected[0], Definition(model)(inputs[0])) < 1e-3
