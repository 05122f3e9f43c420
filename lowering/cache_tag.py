"""Puts our sources into Inductor's cache key, which covers the graph but not the lowerings."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass


@functools.cache
def source_digest() -> bytes:
    here = Path(__file__).parent
    files = [path for path in sorted(here.rglob("*")) if path.suffix in (".py", ".h", ".jinja")]
    digest = hashlib.sha256()
    for path in (*files, here.parent / "ops.py", here.parent / "numerics.py", here.parent / "compat.py"):
        digest.update(path.read_bytes())
    return digest.digest()


class SourceTag(CustomGraphPass):
    """A pass that exists for its uuid. It takes the place of the user's own passes, so it runs them."""

    def __init__(self, replaced: Any) -> None:
        self.replaced = list(replaced) if isinstance(replaced, list | tuple) else [replaced] if replaced else []

    def __call__(self, graph: fx.Graph) -> None:
        for apply in self.replaced:
            apply(graph)

    def uuid(self) -> Any:
        others = [apply.uuid() if isinstance(apply, CustomGraphPass) else None for apply in self.replaced]
        return None if None in others else (source_digest(), *others)  # None turns the cache off.
