"""Makes an Inductor template of a kernel in kernels/, for one call."""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from quantpass.core import compat, formats
from quantpass.core.formats import Format
from quantpass.lowering import generated_code
from quantpass.lowering.operands import Buffer
from quantpass.lowering.sources import kernel_template
from quantpass.lowering.triton.cards import card

_SET_ALLOCATOR = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"
_huge: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def _has_huge_tensor(graph: Any) -> bool:
    """Whether some storage has 2^31 elements, at the example's sizes."""
    if graph not in _huge:
        tensors = [tensor for node in graph.graph.nodes if isinstance(tensor := node.meta.get("val"), torch.Tensor)]
        tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        sizes = [tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in tensors]
        hints = [compat.size_hint(graph.sizevars, size) for size in convert_shape_to_inductor(sizes)]
        _huge[graph] = max(hints, default=0) >= 2**31
    return _huge[graph]


class _Kernel(TritonTemplateKernel):
    overrides = compat.triton_overrides(TritonTemplateKernel.overrides)
    defines: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Inductor chooses the width of offsets before it knows what an epilogue will read.
        if _has_huge_tensor(V.graph):
            self.defines = generated_code.with_wide_indices(self.defines)
            self._index_dtype, self._index_dtype_override = torch.int64, "tl.int64"

    def call_kernel(self, *args: Any, **kwargs: Any) -> None:
        # TMA descriptors need scratch memory from Triton's allocator, which belongs to the thread.
        # Inductor sets it at a kernel's first launch, and another thread may make the next.
        if self.meta.get("USES_TMA") and not V.graph.cpp_wrapper:
            V.graph.wrapper_code.writeline(_SET_ALLOCATOR)
        super().call_kernel(*args, **kwargs)

    @contextlib.contextmanager
    def set_subgraph_body(self, body_name: str) -> Iterator[None]:
        # Inductor computes each index of an epilogue once for the whole kernel. Ours have several
        # stores, and a later one would use the indices of the first one's tile.
        with super().set_subgraph_body(body_name):
            for tree in self.range_trees:
                tree.cache_clear()
            yield


# Inductor allows one template of each name, so each call works on a copy of this one.
_BLANK = TritonTemplate(name="quantpass", grid=None, source="")
_BLANK.kernel_type = _Kernel


def launch(
    name: str, buffers: Mapping[str, Buffer], programs: Callable[..., Any], values: Mapping[str, Any], **settings: Any
) -> Any:
    """Puts a kernel in the graph, and returns its output.

    `programs(m, cdiv, min, max)` is the size of the grid, where m may be symbolic. `values` go to
    Jinja alone. `settings` go to Inductor, which makes a constexpr of each that it does not know.
    """

    def grid(m: Any, n: Any, meta: Any, *, cdiv: Any, min: Any, max: Any) -> tuple[Any, int, int]:
        return programs(m, cdiv, min, max), 1, 1

    arguments = [key.upper() for key in buffers]
    source = kernel_template(__package__, f"{name}.py.jinja")
    template = copy.copy(_BLANK)
    template.template = types.SimpleNamespace(render=functools.partial(source.render, ARGUMENTS=arguments, **values))
    template.grid = SymbolicGridFn(grid)
    return template.generate(input_nodes=tuple(buffers.values()), **settings).output_node()


def code_settings(rows: Format, weights: Format, device: torch.device) -> dict[str, Any]:
    """What codes.py.jinja and a tl.dot need to know."""
    return {
        "GROUPED": weights if isinstance(weights, formats.Grouped) else None,
        "WEIGHT_ONLY": not rows.is_quantized,
        "FP32_ROWS": rows.bits == 32,
        "SUM_TYPE": "tl.int32" if rows.is_integer else "tl.float32",
        "FP8": weights is formats.FP8 and ("native" if weights in card(device).formats else "bits"),
    }


def triton_type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")
