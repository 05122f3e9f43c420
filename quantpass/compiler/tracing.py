"""Runs a model with its graphs traced and decided but not rewritten, for `explain` and calibration."""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx

from quantpass.compiler.backend import compile_graph
from quantpass.compiler.inputs import describe_inputs
from quantpass.core import dynamo
from quantpass.core.scopes import holding
from quantpass.recipe import Recipe

# True while a model is being watched. A part that was compiled in place then runs its own `forward`.
OBSERVING = contextvars.ContextVar("quantpass observes", default=False)


@dataclasses.dataclass
class Interruptions:
    """Where a model was not one graph that is compiled once. Each entry is a line of text."""

    graph_breaks: list[str] = dataclasses.field(default_factory=list)
    recompiles: list[str] = dataclasses.field(default_factory=list)


def observing() -> contextlib.AbstractContextManager[None]:
    return holding(OBSERVING, True)


@contextlib.contextmanager
def traced(
    model: Callable[..., Any],
    recipe: Recipe,
    build: Callable[..., Any],
    dynamic: bool | None,
    found: Interruptions | None = None,
) -> Iterator[Any]:
    """Yields the compiled model, and afterwards leaves Dynamo as it was.

    `build(unit, fakes, past_limit)` returns what runs a graph. `past_limit` is true for a graph that the real backend
    would never get, because of Dynamo's recompile limit. `found` is filled in as the model runs.
    """
    limit, found = torch._dynamo.config.recompile_limit, found or Interruptions()
    compiled: collections.Counter[CodeType] = collections.Counter()

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled[code := dynamo.code_being_compiled()] += 1
        found.recompiles += [dynamo.recompile_of(code)] if compiled[code] > 1 else []
        past_limit, origins = compiled[code] > limit, describe_inputs(module, inputs, recipe)
        return compile_graph(
            module, inputs, origins, recipe, lambda unit, fakes, _: build(unit, fakes, past_limit), only_decides=True
        )

    try:
        with (
            torch.no_grad(),
            observing(),
            dynamo.noting_graph_breaks(found.graph_breaks),
            torch._dynamo.config.patch(recompile_limit=max(limit, 256)),
        ):
            yield torch.compile(model, backend=backend, dynamic=dynamic)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        # Left in Dynamo's cache, these graphs would count towards the user's recompile limit.
        for code, count in compiled.items():
            if dynamo.compilations_of(code) <= count:
                dynamo.forget_compilations(code)
