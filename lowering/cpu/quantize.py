"""Lowers `quantize` to one C++ kernel."""

from collections.abc import Sequence
from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V

from quantpass.core import numerics
from quantpass.lowering.cpu.template import fill, template_buffer
from quantpass.lowering.operands import Buffer, Quantize, contiguous_layout

# The kernel writes whole tiles of up to 16 rows.
_SPARE_ROWS = 15


def lower_quantize(call: Quantize) -> Any:
    inputs, outputs = call.inputs, call.outputs

    def write(kernel: Any, codes: Buffer, codes_are_read: bool, epilogue: Sequence[Any]) -> str:
        assert not epilogue, "only scaled_mm reads the codes"
        # When only the scales are wanted, Inductor allocates no codes.
        wanted = {} if codes.get_name() in V.graph.removed_buffers else {"codes": codes}
        signature = kernel.def_kernel(inputs=inputs, outputs=wanted | outputs)
        return fill(
            "quantize.cpp.jinja", ["quantize.h"], kernel, inputs, has_codes=bool(wanted), signature=signature, call=call
        )

    layout = contiguous_layout(call.device, call.format.storage, [call.m + _SPARE_ROWS, numerics.padded(call.k)])
    codes = template_buffer(layout, list(inputs.values()), write, filled=list(outputs.values()))
    return lowering.slice_(codes, 0, 0, call.m, clamp=False)
