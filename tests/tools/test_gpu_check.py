"""The parts of `make gpu-check` that can run with no GPU."""

import subprocess
import sys

import pytest
import torch
from harness import error

from quantpass import explain
from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.testing import emit
from quantpass.tools.gpu_check import __main__ as gpu_check
from quantpass.tools.gpu_check import cases, rivals


def test_a_rehearsal_writes_the_table_and_lists_what_it_skipped(monkeypatch, tmp_path):
    def missing(model):
        raise ImportError("No module named 'torchao'")

    monkeypatch.setitem(rivals.RIVALS, "torchao", missing)
    out = tmp_path / "table.md"
    assert gpu_check.main(["--rehearse", "--only", "Flux layer 96 to 96, M = 256", "--out", str(out)]) == 0
    header, _, row = (line.split("|")[1:-1] for line in out.read_text().splitlines() if line.startswith("|"))
    assert [cell.strip() for cell in header] == [
        "case",
        "bf16",
        "quantpass",
        "quantpass weight-only",
        "quantpass FP8",
        "_int_mm",
    ]
    assert all(25 < float(cell.split()[1]) < 50 for cell in row[2:])
    assert "- torchao: ImportError" in out.read_text()


def test_cases_past_the_time_limit_are_listed(tmp_path):
    gpu_check.main(["--rehearse", "--seconds", "0", "--out", str(out := tmp_path / "table.md")])
    assert out.read_text().count("out of time") == len(cases.cases()) == 8 * len(cases.ROWS) + 1


@pytest.mark.parametrize("name", ["Llama-8B block, M = 16", "Flux block, M = 16", "ViT-B encoder, batch 32"])
def test_the_blocks_are_wholly_quantized(name):
    (case,) = (case for case in cases.cases(32) if case.name == name)
    assert explain(*cases.instantiate(case._replace(shape=(2, 4, case.shape[-1])), "cpu")).coverage == 1


def test_the_backend_lowers_the_bare_gemm_though_it_has_no_parameter():
    program = """
import torch, quantpass
from torch._inductor.utils import run_and_get_code
from quantpass.tools.gpu_check.rivals import bare_gemm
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


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its _scaled_mm takes no row scales on the CPU")
def test_the_fp8_rivals_compute_the_same():
    runs = rivals.fp8_rivals(128, "cpu")
    assert (
        error(runs["quantpass FP8"](), runs["_scaled_mm"]()) < 0.01 < error(runs["_scaled_mm"](), runs["bf16"]()) < 0.06
    )
