"""`make gpu-check`'s benchmark, at tiny sizes."""

import re
import subprocess
import sys

import pytest
import rehearsal
import torch
from harness import error

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import benchmark, cases, host_offload, rivals
from quantpass import explain
from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.testing import emit
from quantpass.tools import timing


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the benchmark, and gives the rows of its tables, by their first cell, and its whole text."""

    def wall_clock(run, device):
        run()
        return lambda: 1e3 * timing.seconds(run)

    if rehearsal.is_on:  # It has neither CUDA graphs nor other processes.
        monkeypatch.setattr(timing, "kernel_timer", wall_clock)
        monkeypatch.setattr(gpu_check, "_WORKERS", 1)

    def main(*options):
        out = tmp_path / "table.md"
        assert gpu_check.main(["--no-tests", "--shrink", "32", "--out", str(out), *options]) == 0
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.read_text().splitlines()]
        return [row for row in rows if row and row[0].strip("-")], out.read_text()

    return main


@pytest.mark.gpu
def test_a_block_is_timed_beside_each_rival_and_then_compiled_afresh(run, with_trials, monkeypatch):
    def missing(model):
        raise ImportError("No module named 'torchao'")

    monkeypatch.setitem(rivals.RIVALS, "absent", missing)
    monkeypatch.delitem(rivals.RIVALS, "torchao")  # Its product needs more rows than these.
    monkeypatch.setattr(benchmark, "_ROUNDS", 1)
    (header, gemm, fp8, block, _, first_call), text = run("--only", "Llama-8B block, M = 4096")
    assert header[:2] == ["case", "bf16"]
    assert set(header[2:]) == {*rivals.RIVALS, "_scaled_mm"} - {"bf16", "absent"}, text
    for row, count in ((gemm, 2), (fp8, 2), (block, 4)):
        assert sum(20 < float(cell.split()[1]) < 55 for cell in row[2:] if cell) == count
    assert "sm_" in first_call[-1] or "vendor" in first_call[-1]
    assert "- absent: ImportError" in text


@pytest.mark.gpu
def test_offloaded_blocks_give_the_resident_models_bits(monkeypatch):
    for name, value in {"_BLOCKS": 3, "_STEPS": 1, "_ROUNDS": 1, "_BATCHES": (1,), "_SHARES": (0.9,)}.items():
        monkeypatch.setattr(host_offload, name, value)
    table = host_offload.table(32, skipped := [])
    assert (len(re.findall(r"\d\.\d\dx", table)), "other bits" in table, skipped) == (2, False, [])


@pytest.mark.gpu
def test_cases_past_the_time_limit_are_listed(run):
    assert run("--seconds", "0")[1].count("out of time") == len(cases.cases()) + 2 == 8 * len(cases.ROWS) + 3


@pytest.mark.gpu
def test_a_kernel_is_timed_in_a_cuda_graph():
    x = torch.zeros(8, device="cuda")
    assert timing.kernel_timer(lambda: x.add_(1), x.device)() > 0
    assert x[0] > 2


@pytest.mark.parametrize("name", ["Llama-8B block, M = 16", "Flux block, M = 16", "ViT-B encoder, batch 32"])
def test_the_blocks_are_wholly_quantized(name):
    (case,) = (case for case in cases.cases(32) if case.name == name)
    assert explain(*cases.instantiate(case._replace(shape=(2, 4, case.shape[-1])), "cpu")).coverage == 1


def test_the_backend_lowers_the_bare_gemm_though_it_has_no_parameter():
    program = """
import torch, quantpass
from torch._inductor.utils import run_and_get_code
from benchmarks.gpu_check.rivals import bare_gemm
codes, scales = torch.ones(2, 64, dtype=torch.int8), torch.ones(2)
print(*run_and_get_code(torch.compile(bare_gemm, backend=quantpass.int8_backend), codes, scales, codes, scales)[1])
"""
    assert "qp::gemm<64" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout


def test_the_bare_gemm_is_one_launch():
    x, weight = torch.randn(2, 128, 128)
    operands = [part for matrix in (x, weight) for part in numerics.quantize_weight(matrix, INT8, False, True)[:2]]
    program = emit(rivals.bare_gemm, operands, target="sm_90")
    assert len(program.kernels) == 1
    assert error(program.run(*operands).float(), x @ weight.t()) < 0.015


@pytest.mark.gpu
@pytest.mark.skipif(
    torch.__version__ < "2.13" and rehearsal.is_on, reason="its _scaled_mm takes no row scales on a CPU"
)
def test_the_fp8_rivals_compute_the_same():
    runs = rivals.fp8_rivals(128)
    assert (
        error(runs["quantpass FP8"](), runs["_scaled_mm"]()) < 0.01 < error(runs["_scaled_mm"](), runs["bf16"]()) < 0.06
    )
