"""The graphs that all blocks of one kind share. Dynamo's guards say which one serves a call."""

import contextlib
import contextvars
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from quantpass.compiler.in_place.caches import INDEX
from quantpass.compiler.weight_program import recording
from quantpass.core import dynamo, progress
from quantpass.core.scopes import holding

# What a call returns when no graph serves it. The block has then not run.
MISSED: Any = object()
MOST_GRAPHS = 32
_lock = threading.RLock()
_caller_infers = contextvars.ContextVar("the caller is in inference mode", default=False)
_OTHER_BACKEND = (
    "This block was compiled by quantpass.compile, and another backend would run it in float. For one whole graph, "
    "use torch.compile(model, backend=quantpass.int8_backend), or call quantpass.quantize_ first."
)


class _NeedsExactSizes(Exception):
    pass


def _if_compiled(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], traced: Any) -> Any:
    """The function that Dynamo compiles. If no graph's guards pass, it runs as plain Python and returns MISSED."""
    if not torch.compiler.is_dynamo_compiling():
        return MISSED
    return forward(*args, **kwargs) if traced is None else traced.run(forward, args, kwargs)


def call_forward(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


@contextlib.contextmanager
def in_no_grad_mode() -> Iterator[None]:
    """Runs under no_grad and outside inference mode. Dynamo would compile a graph for each autograd mode."""
    with holding(_caller_infers, torch.is_inference_mode_enabled()), torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def in_the_callers_mode() -> Iterator[None]:
    """Within `in_no_grad_mode`, restores the caller's inference mode, so that inference tensors can be written to."""
    with torch.inference_mode(_caller_infers.get()), torch.no_grad():
        yield


class Graphs:
    def __init__(self, backend: Any, options: Mapping[str, Any], name: str) -> None:
        self.backend, self.options, self.name = backend, dict(options), name
        self.entry = _copy_of(_if_compiled)
        self.run = dynamo.without_compiling(self.entry)
        self.untraced = torch.compiler.disable(call_forward, reason=_OTHER_BACKEND)
        self.with_breaks: Callable[..., Any] | None = None
        self.has_break = False  # whether a block has failed to trace as one graph
        self.sources: tuple[int, list[Any]] = 0, []
        self.guarded_calls: list[Any] = []  # the latest `GuardedCall`s of shortcuts.py, newest first
        self.kv_shapes: dict[Any, Any] = {}  # `CacheBinder`'s shapes of keys and values, by dtype and device
        self.steps: dict[Any, Any] = {}  # a paged cache's indices for the current step, by layer type

    def __deepcopy__(self, memo: Any) -> "Graphs":
        return self

    def compile(self, *call: Any, serves_size_one: bool) -> Any:
        """Compiles a call as one graph, and runs it. Returns MISSED if the block has a graph break.

        `call` is the arguments of `_if_compiled`. Dynamo would compile again for a batch of one. With
        `serves_size_one`, this graph serves that size too, if the block allows.
        """
        # A block with cross-attention reads `layers[self.layer_idx]`, and Dynamo would guard on a plain int's value.
        with _lock, progress.shown(self.name), dynamo.symbolic_attribute(INDEX if call[3] and call[3].cross else None):
            for is_general in dict.fromkeys([serves_size_one, False]):
                try:
                    with dynamo.tracing_for_every_size(MOST_GRAPHS, is_general):
                        if is_general:
                            _mark_static_axes(call[1:3], call[3])
                        return torch.compile(self.entry, backend=self._guarding, dynamic=True, fullgraph=True)(*call)
                except dynamo.not_one_graph():
                    continue
                except torch._dynamo.exc.BackendCompilerFailed as error:
                    if not isinstance(error.inner_exception, _NeedsExactSizes):
                        raise error.inner_exception from None
            self.has_break = True
            return MISSED

    def guarded_sources(self) -> list[Any]:
        """Caches `dynamo.guarded_sources`, which is slow. Returns the same list until another graph is compiled."""
        if self.sources[0] != (count := dynamo.compilations_of(self.entry.__code__)):
            self.sources = count, list(dynamo.guarded_sources(self.entry))
        return self.sources[1]

    def _guarding(self, module: fx.GraphModule, inputs: Any) -> Any:
        _guard_special_sizes(module)
        self.sources = -1, []
        has_effects = dynamo.changes_objects() or _computes_with_index(module)
        compiled = self._build(module, inputs)
        if any(isinstance(each, Tensor) and each.is_inference() for each in inputs):
            compiled = in_the_callers_mode()(compiled)
        return functools.partial(_unrecorded, compiled) if has_effects else compiled

    def _build(self, module: fx.GraphModule, inputs: Any) -> Any:
        compiled = self.backend(module, inputs, options=self.options)
        replays = self.options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        return functools.partial(_with_own_outputs, compiled) if replays else compiled

    def run_with_breaks(self, *call: Any) -> Any:
        """Runs a call as plain torch.compile would, with graph breaks allowed."""
        self.with_breaks = self.with_breaks or torch.compile(_copy_of(call_forward), backend=self._build, dynamic=True)
        with dynamo.tracing_for_every_size(MOST_GRAPHS, False), in_the_callers_mode():
            return self.with_breaks(*call)


def _unrecorded(compiled: Callable[..., Any], *args: Any) -> Any:
    """Hides the run from `recording`, so it gets no shortcut, which would skip side effects or reuse a `layer_idx`."""
    with recording(None):
        return compiled(*args)


def _with_own_outputs(compiled: Callable[..., Any], *args: Any) -> Any:
    """Clones a CUDA graph's outputs. Inductor reuses their memory at the next entry into Dynamo: the next block."""
    given = {arg.untyped_storage() for arg in args if type(arg) is Tensor}

    def own(output: Tensor) -> Tensor:
        return output.clone() if output.is_cuda and output.untyped_storage() not in given else output

    return pytree.tree_map_only(Tensor, own, compiled(*args))


def _mark_static_axes(arguments: Any, traced: Any) -> None:
    """Marks each axis of size one as static, since it is taken to be for broadcasting. The batch axis stays dynamic.

    The exception is one token of one prompt, whose own graph is quicker both to build and to run.
    """
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.dim()]
    is_single = traced is not None and tensors[0].shape[:2] == (1, 1)
    has_one_row = bool(tensors) and tensors[0].dim() > 1 and len(tensors[0]) == 1 and not is_single
    for tensor in tensors:
        for axis in range(has_one_row and tensor.dim() > 1, tensor.dim()):
            if tensor.shape[axis] == 1:
                torch._dynamo.mark_static(tensor, axis)
    if traced is not None:
        traced.mark_static_axes(tensors[0].shape[1], is_single)


def _computes_with_index(module: fx.GraphModule) -> bool:
    """Whether the graph uses `layer_idx` as an input. A shortcut would pass it another block's index."""
    sources = ((dynamo.input_source(node), node) for node in module.graph.find_nodes(op="placeholder"))
    return any(source is not None and INDEX in source.name and node.users for source, node in sources)


def _guard_special_sizes(module: fx.GraphModule) -> None:
    """Adds guards against empty inputs, and against sizes at which a `squeeze` would drop other axes than traced."""
    for node in module.graph.nodes:
        if node.op == "placeholder" and isinstance(example := node.meta.get("example_value"), Tensor):
            all(size > 0 for size in example.shape)  # Each comparison of a symbolic size adds a guard.
        elif getattr(node.target, "__name__", node.target) in ("squeeze", "squeeze_", "squeeze.default", "squeeze.dim"):
            before, after = (each.meta["example_value"].shape for each in (node.all_input_nodes[0], node))
            axes = pytree.tree_leaves((node.args[1:], node.kwargs.get("dim", ()))) or range(len(before))
            if sum(bool(before[axis] == 1) for axis in axes if before) != len(before) - len(after):
                raise _NeedsExactSizes


def _copy_of(function: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object, so each kind of block needs its own."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)
