"""`emit`: compiles a model with the real passes and Inductor, and keeps the code."""

import contextlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from quantpass.compiler import names
from quantpass.compiler.backend import compile_graph, lower
from quantpass.compiler.inputs import describe_inputs
from quantpass.core import call_stack
from quantpass.errors import ModelError, OptionError
from quantpass.graph.unit import Unit
from quantpass.recipe import Recipe, as_recipe, check_patterns
from quantpass.testing import stand_in
from quantpass.testing.program import Program

TARGETS = ("cpu", *stand_in.CARDS, stand_in.REAL)


def emit(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    *,
    target: str,
    recipe: Recipe | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Program:
    """The code that the backend generates for `model(*args, **kwargs)` on a target.

    `target` is "cpu", an architecture such as "sm_90", whose ops each get their first candidate, or
    "cuda" for what this machine's card chooses. The model and its inputs are on the CPU in every
    case, and the model must compile to one graph. Sizes are static, but for those marked with
    `torch._dynamo.mark_dynamic`. While it works on a GPU target, `emit` replaces parts of torch and
    Triton, so no other thread should be compiling.

    Example:
        print(emit(model, (x,), target="sm_90").calls)
    """
    if target not in TARGETS:
        raise OptionError(f"target={target!r} is unknown. Use one of {', '.join(TARGETS)}.")
    if target == stand_in.REAL and not torch.cuda.is_available():
        raise OptionError("target='cuda' needs a GPU, and torch sees none. Name an architecture, such as 'sm_90'.")
    recipe = as_recipe(recipe)
    model = getattr(model, "_orig_mod", model)
    args = (args,) if isinstance(args, Tensor) else tuple(args)
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if isinstance(model, nn.Module):
        check_patterns(recipe, names.model_names(model))
        tensors += model.parameters()
    if not all(tensor.is_cpu for tensor in tensors):
        raise ModelError("emit() takes a model and inputs on the CPU, whatever the target. Move them with .cpu().")

    emitter = _Emitter(model, recipe, target)
    with contextlib.suppress(_Compiled):
        emitter.run(*args, **kwargs or {})
    if emitter.source is None:
        raise ModelError("The model computes nothing on tensors, so there is no code to emit.")
    emitter.ready = True
    return Program(emitter.source, emitter.graphs, emitter.choices, emitter.run)


class _Compiled(Exception):
    """Ends the first call, which is made only to compile."""


class _Emitter:
    def __init__(self, model: Callable[..., Any], recipe: Recipe, target: str) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        # Dynamo caches by code object. With its own, a program neither reads nor fills another's cache.
        private = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
        self.compiled = torch.compile(private, backend=self.backend, fullgraph=True, dynamic=False)
        self.model, self.recipe, self.target = model, recipe, target
        self.source: str | None = None
        self.graphs: dict[str, str] = {}
        self.choices: list[str] = []
        self.ready = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.no_grad():
                return call_stack.call_as(self.model, self.compiled, *args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except torch._dynamo.exc.Unsupported as error:
            raise ModelError(
                f"emit() needs the model to compile to one graph. Emit a part of it, or remove this break:\n{error}"
            ) from error

    def backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self.ready:
            raise ModelError(
                "These inputs need other code than this program's. Emit again with them, or first mark the sizes "
                "that vary with torch._dynamo.mark_dynamic."
            )
        origins = describe_inputs(module, inputs, self.recipe)
        with contextlib.ExitStack() as stack:
            if self.target != "cpu":
                inputs = stack.enter_context(stand_in.on_gpu(module, inputs, self.target))
            compiled = compile_graph(module, inputs, origins, self.recipe, self.build, after_pass=self.keep_graph)

        def run(*args: Any) -> Any:
            if not self.ready:
                raise _Compiled
            return compiled(*args)

        return run

    def build(self, unit: Unit, fakes: list[Any], settings: dict[str, Any]) -> Any:
        self.choices = list(dict.fromkeys(map(str, unit.kernels.values())))
        if self.target == "cpu":
            self.source = (main := lower(unit, fakes, settings)).source_code
            return main
        from quantpass.testing.interpreter import interpreted

        self.source = stand_in.wrapper_source(lambda: lower(unit, fakes, settings))
        return interpreted(self.source)

    def keep_graph(self, name: str, unit: Unit) -> None:
        self.graphs[name] = unit.text()
