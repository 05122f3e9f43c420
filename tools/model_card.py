"""The README.md that `quantpass convert` writes, with the lines that open the folder."""

import json
from pathlib import Path

from torch import nn

from quantpass.checkpoints import compressed
from quantpass.tools import hub
from quantpass.tools.models import is_factory

NAME = "README.md"
_MARK = "<!-- Written by quantpass convert, which replaces this file. Delete this line to keep your changes. -->"


def opening_lines(out: Path, library: str, kind: str, variable: str = "model", call: str = ".from_pretrained") -> str:
    return (
        f"import quantpass  # This import lets {library} read the folder.\n"
        f"from {library} import {kind}\n\n{variable} = {kind}{call}({str(out)!r})"
    )


def lines_for(model: nn.Module, name: str, out: Path, format: str) -> str:
    library = type(model).__module__.partition(".")[0]
    if is_factory(name) or (format == compressed.METHOD and library != "transformers"):
        return f"import quantpass\n\nquantpass.load(model, {str(out)!r})  # Build the model first."
    if format == compressed.METHOD:
        return opening_lines(out, library, type(model).__name__).partition("\n")[2]
    if (hub.local_folder(name, ["modules.json"]) / "modules.json").exists():
        return opening_lines(out, "sentence_transformers", "SentenceTransformer", call="")
    return opening_lines(out, library, type(model).__name__)


def card(name: str, lines: str) -> bytes:
    """A local path says nothing to others, so only a name on the Hub is given as the source."""
    is_on_hub = not Path(name).exists() and not is_factory(name)
    source = f"base_model: {json.dumps(name)}\nbase_model_relation: quantized\n" if is_on_hub else ""
    text = f"---\n{source}tags:\n- quantpass\n---\n{_MARK}\n\nThis model has 8-bit weights. To open it:\n\n"
    return f"{text}```python\n{lines}\n```\n".encode()


def files_for(name: str, out: Path, lines: str) -> dict[str, bytes]:
    """The card, unless the folder has a README of the user's own."""
    is_theirs = (out / NAME).exists() and _MARK.encode() not in (out / NAME).read_bytes()
    return {} if is_theirs else {NAME: card(name, lines)}
