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


def test_qwen_image_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "examples/qwen_image_hsdp.py"]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, "--steps", "2"], cwd=ROOT, env=settings, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"rank (\d): latents \S+ \S+ \S+ standard deviation 1\.", result.stdout)) == list("0123")
