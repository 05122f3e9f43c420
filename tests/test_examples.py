import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from grids import WAYS

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.real_sizes


def run(monkeypatch, name, *args):
    monkeypatch.setattr(sys, "argv", [name, *args])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("way", WAYS)
def test_the_diffusers_pipeline(monkeypatch, capsys, way):
    run(monkeypatch, "diffusers_pipeline.py")
    assert 35 < float(re.search(r"PSNR against float: (\S+)", capsys.readouterr().out)[1]) < 100
    assert 2 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] < 4  # Its four blocks share graphs.


@pytest.mark.parametrize("way", WAYS)
def test_generate(monkeypatch, capsys, way):
    run(monkeypatch, "generate.py", "What is the capital of France?")
    assert "Paris" in capsys.readouterr().out


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command = [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *command]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_qwen_image_under_torchrun():
    printed = torchrun(4, "examples/qwen_image_hsdp.py", "--steps", "2")
    assert sorted(re.findall(r"rank (\d): latents \S+ \S+ \S+ standard deviation 1\.", printed)) == list("0123")


@pytest.mark.slow
def test_a_language_model_under_tensor_parallelism():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Paris" in torchrun(3, "examples/llama_tensor_parallel.py", model, "The capital of France is")


@pytest.mark.slow
def test_flux_under_context_parallelism():
    start = "import runpy, torch; torch.accelerator.device_count = lambda: 1; "  # diffusers divides by it.
    start += "runpy.run_path('examples/flux_context_parallel.py')"
    printed = torchrun(2, "--no-python", sys.executable, "-c", start)
    first, second = re.findall(r"velocity \[1, 256, 64\], standard deviation (0\.\d+)", printed)
    assert first == second
