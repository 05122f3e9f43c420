"""Lowers `expert_mm` to one C++ kernel."""

from collections.abc import Sequence
from typing import Any

from quantpass.core.cpp import GEMM
from quantpass.lowering.cpu.template import fill, template_buffer
from quantpass.lowering.operands import Buffer, ExpertGemm


def lower_expert_mm(call: ExpertGemm) -> Any:
    names = ("x", "experts", "weight", "weight_scales", "pre_scale", "scale")
    inputs = {name: buffer for name in names if (buffer := getattr(call, name)) is not None}

    def write(kernel: Any, product: Buffer, is_read: bool, epilogue: Sequence[Any]) -> str:
        signature = kernel.def_kernel(inputs=inputs, outputs={"product": product})
        needs = ["quantize.h", *GEMM, "experts.h"]
        return fill("experts.cpp.jinja", needs, kernel, inputs, signature=signature, call=call)

    return template_buffer(call.layout, list(inputs.values()), write, takes_epilogue=False)
