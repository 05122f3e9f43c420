"""Compiles a model with a backend of our own, for a while, and leaves Dynamo as it was."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx

from quantpass import compat, names
from quantpass.backend import compile_graph
from quantpass.recipe import Recipe


@contextlib.contextmanager
def traced(
    model: Callable[..., Any], recipe: Recipe, finish: Callable[..., Any], dynamic: bool | None
) -> Iterator[Any]:
    """`finish` is the backend's, and also gets `past_limit`: whether the real backend would never see this graph."""
    limit = torch._dynamo.config.recompile_limit
    compiled: collections.Counter[CodeType] = collections.Counter()

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled[code := compat.code_being_compiled()] += 1
        origins = names.find_origins(module, inputs, recipe)
        return compile_graph(module, inputs, origins, recipe, {}, lambda *given: finish(*given, compiled[code] > limit))

    try:
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=max(limit, 256)):
            yield torch.compile(model, backend=backend, dynamic=dynamic)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        # Left in Dynamo's cache, these graphs would count towards the user's recompile limit.
        for code, count in compiled.items():
            if compat.compilations_of(code) <= count:
                compat.forget_compilations(code)
