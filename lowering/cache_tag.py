"""Puts our sources into Inductor's cache key, which covers the graph but not the lowerings."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass


@functools.cache
def source_digest() -> bytes:
    here = Path(__file__).parent
    files = [path for path in sorted(here.rglob("*")) if path.suffix in (".py", ".h", ".jinja")]
    digest = hashlib.sha256()
    others = ("ops.py", "numerics.py", "formulas.py", "compat.py", "staging/ops.py", "passes/place_weights.py")
    for path in (*files, *(here.parent / name for name in others)):
        digest.update(path.read_bytes())
    return digest.digest()


class SourceTag(CustomGraphPass):
    """A pass with that uuid. It takes the place of the user's own passes, so it runs them, and then `last`."""

    def __init__(self, replaced: Any, last: Sequence[Callable[[fx.Graph], None]]) -> None:
        self.last = last
        self.replaced = list(replaced) if isinstance(replaced, list | tuple) else [replaced] if replaced else []

    def __call__(self, graph: fx.Graph) -> None:
        for apply in (*self.replaced, *self.last):
            apply(graph)

    def uuid(self) -> Any:
        others = [apply.uuid() if isinstance(apply, CustomGraphPass) else None for apply in self.replaced]
        return None if None in others else (source_digest(), *others)  # None turns the cache off.
