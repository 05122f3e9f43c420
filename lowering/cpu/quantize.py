"""Lowers `quantize` to one C++ kernel."""

from collections.abc import Sequence
from typing import Any

from torch._inductor.virtualized import V

from quantpass.core import numerics
from quantpass.lowering.cpu.template import fill, template_buffer
from quantpass.lowering.cpu.values import Values, codes_layout, without_spare_rows
from quantpass.lowering.operands import Buffer, Quantize


def lower_quantize(call: Quantize) -> Any:
    inputs, outputs = call.inputs, call.outputs

    def write(kernel: Any, codes: Buffer, codes_are_read: bool, epilogue: Sequence[Any]) -> str:
        assert not epilogue, "only scaled_mm reads the codes"
        # When only the scales are wanted, Inductor allocates no codes.
        wanted = outputs if codes.get_name() in V.graph.removed_buffers else {"codes": codes} | outputs
        signature = kernel.def_kernel(inputs=inputs, outputs=wanted)
        values = Values(kernel, call.m)
        results = [
            wanted.get(name) and values.by_row(wanted[name]) for name in ("codes", "scales", "row_offsets", "normed")
        ]
        given = values.of(vars(call)) | {"norm": " ".join(call.steps)}
        return fill(
            "quantize.cpp.jinja",
            ["quantize.h"],
            kernel,
            inputs,
            signature=signature,
            values=values,
            given=given,
            results=results,
        )

    layout = codes_layout(call.device, call.format.storage, call.m, numerics.padded(call.k))
    return without_spare_rows(
        template_buffer(layout, list(inputs.values()), write, filled=list(outputs.values())), call.m
    )
