"""Each page's Python blocks run, in order. Its commands take minutes each, so they are only parsed."""

import re
import shlex
from pathlib import Path

import pytest

from quantpass.tools.arguments import parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.real_sizes
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.by_definition)
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
