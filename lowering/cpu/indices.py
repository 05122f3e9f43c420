"""Lowers `checked_indices` to a loop on the calling thread, from which an exception can reach the caller."""

from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, cexpr_index

from quantpass.lowering.cpu.template import template_buffer
from quantpass.lowering.operands import Buffer, contiguous_layout
from quantpass.lowering.sources import kernel_template


def lower_checked_indices(indices: Any, size: Any, wraps: bool) -> Any:
    given = ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(indices))

    def write(kernel: Any, checked: Buffer, *fusion: Any) -> str:
        signature = kernel.def_kernel(inputs={"given": given}, outputs={"checked": checked})
        kernel.args.sizevars.update({symbol: f"k{symbol}" for symbol in sympy.sympify(size).free_symbols})
        count, limit = (cexpr_index(kernel.rename_indexing(sympy.sympify(n))) for n in (given.get_numel(), size))
        return kernel_template(__package__, "indices.cpp.jinja").render(
            signature=signature,
            type=DTYPE_TO_CPP[given.get_dtype()],
            first=kernel.index(given, [0] * len(given.get_size())),
            count=count,
            limit=limit,
            wraps=wraps,
        )

    layout = contiguous_layout(given.get_device(), given.get_dtype(), given.get_size())
    return template_buffer(layout, [given], write, takes_epilogue=False)
