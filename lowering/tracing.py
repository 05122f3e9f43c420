"""Traces a few of our ops into a graph of their own, outside Dynamo."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

# A tensor's shape, in which None stands for the number of rows, and its type.
Spec = tuple[Sequence[int | None], torch.dtype]


@contextlib.contextmanager
def traced_by_rows(
    function: Callable[..., Any], specs: Sequence[Spec], device: torch.device, example_rows: int, is_dynamic: bool
) -> Iterator[tuple[fx.GraphModule, list[Any]]]:
    """The graph of `function(rows, *tensors)` and its fake inputs, in a context where Inductor can compile them."""
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    kind: Any = StatelessSymbolicContext([DimDynamic.DYNAMIC if is_dynamic else DimDynamic.STATIC])
    context = torch._guards.TracingContext(mode)
    with torch.no_grad(), enable_python_dispatcher(), V.set_fake_mode(mode), torch._guards.tracing(context):
        rows = mode.from_tensor(torch.empty(example_rows, device="meta"), symbolic_context=kind).shape[0]
        with mode:
            shapes = [[rows if size is None else size for size in shape] for shape, _ in specs]
            tensors = (
                torch.empty(shape, dtype=spec[1], device=device) for shape, spec in zip(shapes, specs, strict=True)
            )
            fakes = [rows, *tensors]
            graph = make_fx(function, select_decomp_table())(*fakes)
        yield graph, fakes
