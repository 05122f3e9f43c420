"""Each page's Python blocks run, in order. Its commands take minutes each, so they are only parsed."""

import re
import shlex
from pathlib import Path

import diffusers
import pytest
import torch

from quantpass.tools.arguments import parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def tiny_flux():
    """It stands in for the README's pipeline, which takes 30 GB."""
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=0, num_attention_heads=1, joint_attention_dim=64, pooled_projection_dim=64
    )
    vae = diffusers.AutoencoderKL(latent_channels=16, shift_factor=0.0)
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *[None] * 4, transformer)
    pipeline.encode_prompt = lambda **_: (torch.randn(1, 8, 64), torch.randn(1, 64), torch.zeros(8, 3))
    pipeline.default_sample_size = 8
    return pipeline


@pytest.mark.real_sizes
@pytest.mark.by_definition
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda name: tiny_flux())
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_exist(page):
    text = page.read_text()
    for line in (line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("quantpass ")):
        parser().parse_args(shlex.split(line, comments=True)[1:])
    for target in re.findall(r"(?:^|`)make ([a-z0-9-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        linked = (page.parent / file if file else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"^#+ (.*)", linked, re.M)
        ]
        assert not anchor or anchor in headings, f"{file}#{anchor}"
