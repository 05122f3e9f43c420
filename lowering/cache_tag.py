"""Completes Inductor's cache keys, which cover neither our sources nor what -march=native stands for."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from quantpass.core import processor
from quantpass.lowering import generated_code


@functools.cache
def source_digest() -> bytes:
    """Of the whole package, and of the processor that its C++ is built for."""
    digest = hashlib.sha256(processor.stamp().encode())
    for folder, inner, files in os.walk(Path(processor.__file__).parent.parent, followlinks=True):
        inner.sort()
        for path in (Path(folder, name) for name in sorted(files)):
            digest.update(path.read_bytes() if path.suffix in (".py", ".h", ".cpp", ".jinja") else b"")
    return digest.digest()


def stamp_kernels(graph: Any) -> None:
    """Names the processor in each C++ kernel of this graph, Inductor's too, since they are cached by their source."""
    if "codegen" in vars(graph) or graph.cpp_wrapper:
        return
    write = graph.codegen

    def codegen() -> Any:
        wrapper, *rest = write()
        stamped = generated_code.with_processor_stamp(wrapper.value, processor.stamp())
        return dataclasses.replace(wrapper, value=stamped), *rest

    graph.codegen = codegen


class SourceTag(CustomGraphPass):
    """Adds `source_digest` to the cache key, as a custom pass's uuid. It runs the user's own passes, then `last`."""

    def __init__(self, replaced: Any, last: Sequence[Callable[[fx.Graph], None]]) -> None:
        self.last = last
        self.replaced = list(replaced) if isinstance(replaced, list | tuple) else [replaced] if replaced else []

    def __call__(self, graph: fx.Graph) -> None:
        for apply in (*self.replaced, *self.last):
            apply(graph)

    def uuid(self) -> Any:
        others = [apply.uuid() if isinstance(apply, CustomGraphPass) else None for apply in self.replaced]
        return None if None in others else (source_digest(), *others)  # None turns the cache off.
