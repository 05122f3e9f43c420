"""Completes Inductor's cache keys, which cover neither our sources nor what -march=native stands for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from quantpass.core import processor
from quantpass.core.sources import source_digest
from quantpass.lowering import generated_code


def stamp_kernels(graph: Any) -> None:
    """Names the processor in each C++ kernel of this graph, Inductor's too, and has `binaries` build them."""
    if "codegen" in vars(graph) or graph.cpp_wrapper:
        return
    write = graph.codegen

    def codegen() -> Any:
        wrapper, *rest = write()
        text = generated_code.with_kept_binaries(generated_code.with_processor_stamp(wrapper.value, processor.stamp()))
        return dataclasses.replace(
            wrapper, value=generated_code.without_size_checks(text) if graph.is_inference else text
        ), *rest

    graph.codegen = codegen


class SourceTag(CustomGraphPass):
    """Adds `source_digest` to the cache key, as a custom pass's uuid. It runs the user's own passes, then `last`.

    `facts` are whatever else the cached result depends on.
    """

    def __init__(self, replaced: Any, last: Sequence[Callable[[fx.Graph], None]], facts: str = "") -> None:
        self.last, self.facts = last, facts
        self.replaced = list(replaced) if isinstance(replaced, list | tuple) else [replaced] if replaced else []

    def __call__(self, graph: fx.Graph) -> None:
        for apply in (*self.replaced, *self.last):
            apply(graph)

    def uuid(self) -> Any:
        others = [apply.uuid() if isinstance(apply, CustomGraphPass) else None for apply in self.replaced]
        return None if None in others else (source_digest(), self.facts, *others)  # None turns the cache off.
