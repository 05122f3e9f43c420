"""Makes the graphs in docs/passes.md. EXPECTTEST_ACCEPT=1 writes them there."""

import os
import re
from pathlib import Path

import torch
from blocks import Layers
from harness import Definition
from torch import nn

PAGE = Path(__file__).parents[2] / "docs" / "passes.md"
BLOCK = re.compile(r"^(### After `(\w+)`\n(?:(?!###).*\n)*?```text\n)(?:.*\n)*?```", re.MULTILINE)


def forward(m, x):
    h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain
    gate = m.gate(h)
    return gate * gate.sigmoid() * m.up(h)


def readable(text, inputs):
    """Values are numbered in order, since their names differ between torch versions."""
    names = {name: f"v{i}" for i, name in enumerate(re.findall(r"^    (\w+) = ", text, re.MULTILINE))} | inputs
    return re.sub(r"(?<![.\w])\w+(?![.\w(])", lambda word: names.get(word[0], word[0]), text) + "\n"


def test_the_page_shows_each_pass_that_changes_the_graph():
    compiled = Definition(
        Layers(forward, gain=torch.ones(64), gate=nn.Linear(64, 128, False), up=nn.Linear(64, 128, False))
    )
    compiled(torch.randn(8, 64))
    inputs = {"arg0_1": "x"} | {
        node.name: origin.path.replace(".", "_") for node, origin in compiled.units[0].origins.items()
    }
    graphs = {}
    for name, text in compiled.graphs.items():
        if (text := readable(text, inputs)) not in graphs.values():
            graphs[name] = text
    page = PAGE.read_text()
    assert [name for _, name in BLOCK.findall(page)] == list(graphs)
    expected = BLOCK.sub(lambda block: f"{block[1]}{graphs[block[2]]}```", page)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(page := expected)
    assert page == expected
