"""Puts a C++ kernel of ours into Inductor's graph, without the autotuner."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.cpp_template import CppTemplate
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.utils import Placeholder, parallel_num_threads
from torch._inductor.virtualized import V

from quantpass.core.cpp import headers, type_of
from quantpass.lowering.cache_tag import stamp_kernels
from quantpass.lowering.cpu.formulas import as_lambda
from quantpass.lowering.operands import Buffer
from quantpass.lowering.sources import kernel_template

FEW_ROWS = 4, 8  # the least and the most that it is in kernels/vector.h
FEW_QUERIES = 12  # as in kernels/attention.h

# Takes the kernel, the template's own buffer, whether others read that, and the fused nodes.
Render = Callable[[Any, Buffer, bool, Sequence[Any]], str]


class _Template(CppTemplate):
    def __init__(self, inputs: Sequence[Buffer], layout: Any, write: Render) -> None:
        super().__init__("quantpass", inputs, layout, parallel_num_threads())
        self.write = write

    def render(self, kernel: Any, arguments: tuple[Any, ...]) -> str:
        source, has_epilogue = self.write(kernel, *arguments), bool(arguments[-1])
        # torch's headers take g++ longer than a kernel does.
        uses_torch = has_epilogue or re.search(r"\b(at::|c10::|std::out_of)", source.partition('extern "C"')[2])
        return self.header().getvalue() * bool(uses_torch) + source


class _Buffer(ir.CppTemplateBuffer):
    """Declares the inputs that the kernel fills, as Triton's template buffers can."""

    filled: Sequence[Any] = ()

    def get_outputs(self) -> list[Any]:
        return [self, *self.filled]


def template_buffer(
    layout: Any, inputs: Sequence[Buffer], write: Render, filled: Sequence[Buffer] = (), takes_epilogue: bool = True
) -> Any:
    stamp_kernels(V.graph)
    template = _Template([*inputs, *filled], layout, write)

    def make_render(node: Any, flag_template_buffer_has_other_users: bool, epilogue_nodes: Any = None) -> Any:
        kernel = CppTemplateKernel(str(Placeholder.KERNEL_NAME), template.num_threads)
        arguments = (node, flag_template_buffer_has_other_users, epilogue_nodes or [])
        return kernel, functools.partial(kernel.render, template, arguments=arguments)

    buffer = _Buffer(layout, template.input_nodes, make_render, template, None)
    buffer.filled = [ir.MutationOutput(ir.NoneLayout(device=layout.device), output, buffer) for output in filled]
    if not takes_epilogue:
        V.graph.no_fuse_buffer_names.add(buffer.get_name())
    return ir.TensorBox.create(buffer)


def rows_case(low: int, high: int | None, few: tuple[int, int] = FEW_ROWS) -> str:
    """The member of `qp::Rows` for a range of row counts."""
    return "FEW" if high is not None and high <= few[0] else "MANY" if low > few[1] else "ANY"


def fill(name: str, needs: Sequence[str], kernel: Any, buffers: Mapping[str, Buffer], **values: Any) -> str:
    """The kernel in kernels/`name`, after the headers that it needs."""

    def pointer(key: str) -> str:
        buffer = buffers.get(key)
        return "nullptr" if buffer is None else "&" + kernel.index(buffer, [0] * len(buffer.get_size()))

    threads = max(config.cpp.threads, 0)
    return headers(needs) + kernel_template(__package__, name).render(
        kernel=kernel,
        pointer=pointer,
        threads=threads,
        cpp=DTYPE_TO_CPP,
        type_of=type_of,
        as_lambda=as_lambda,
        **values,
    )
