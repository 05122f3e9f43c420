"""Has Inductor write the pointwise work after a GEMM as C++ loops."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_gemm_template import gen_2d_view_of_epilogue_buf
from torch._inductor.codegen.cpp_utils import rewrite_index_for_nodes
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.virtualized import V

from quantpass.core import compat
from quantpass.lowering import generated_code
from quantpass.lowering.operands import Buffer

# As in kernels/prelude.h. The kernel asserts that they agree.
STRIP_ROWS, BLOCK_N = 16, 96


def follows_product(product: Buffer, epilogue: Sequence[Any]) -> bool:
    """Whether each node is dense, and reads the product and the other nodes just where it writes.

    Inductor asks that only of the product's readers, so a node that was already fused with one may transpose it.
    """
    fused = {buffer.get_name() for buffer in (product, *epilogue)}
    for node in epilogue:
        accesses = node.get_read_writes()
        places = {access.index for access in (*accesses.reads, *accesses.writes) if access.name in fused}
        gaps = node.get_layout().storage_size() - node.get_numel()
        if len(places) > 1 or compat.size_hint(V.graph.sizevars, gaps):
            return False
    return True


def whole_loops(kernel: Any, epilogue: Sequence[Any]) -> str:
    """For nodes that cannot go strip by strip: each runs alone, on one thread, once the product is in memory."""
    return "".join(kernel.store_pointwise_nodes(node, [node]) for node in epilogue)


def strip_loops(kernel: Any, dtype: torch.dtype, product: Buffer, epilogue: Sequence[Any]) -> str:
    """The loops for the fused nodes over rows m0:m1 and columns n0:n1, reading `strip`."""
    # One at a time: given several nodes, Inductor goes by the last one's shape to tell whether any needs reindexing.
    views = [gen_2d_view_of_epilogue_buf(node, product, [node], [], [None]) for node in epilogue]
    reindexers = [reindexer for _, (reindexer,) in views]
    kernel.define_stack_allocated_buffer("strip", [STRIP_ROWS, BLOCK_N], dtype)  # The GEMM allocates it.
    strip = kernel.slice_nd(kernel.local_buffers["strip"], [(0, "m1 - m0"), (0, "n1 - n0")])
    block = kernel.slice_nd(views[-1][0], [("m0", "m1"), ("n0", "n1")])
    nodes = list(map(_reading_strip_under_masks, epilogue))
    loops = kernel.store_output(block, strip, product, nodes, offsets=("m0", "n0"), reindexers=reindexers)
    return generated_code.with_own_functions(loops)


def _reading_strip_under_masks(node: Any) -> Any:
    """Inductor turns reads of the product to the strip, but misses those in the masked part of a pad or a scatter."""
    data = dataclasses.replace(node.data, inner_fn=_Masks.around(node.data.inner_fn))
    return ir.ComputedBuffer(name=node.get_name(), layout=node.get_layout(), data=data)


class _Masks(WrapperHandler):
    @classmethod
    def around(cls, body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*index: Any) -> Any:
            with V.set_ops_handler(cls(V.get_ops_handler())):
                return body(*index)

        return run

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        local = V.local_buffer_context.localize_function(self.around(body), rewrite_index_for_nodes)
        return self._inner.masked(mask, local, other)
