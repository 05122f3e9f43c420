"""Lowers `quantize` to one Triton kernel."""

from typing import Any

import torch

from quantpass import numerics
from quantpass.lowering.operands import Quantize, contiguous_layout
from quantpass.lowering.triton.template import card, choice, triton_type

# A tile is GROUPS x 64 floats, and tl.dot needs 16 rows. A warp's 16 rows are 32 floats a thread.
_GROUPS_PER_WARP = 16
_MAX_GROUPS = 128
_WARPS_PER_MULTIPROCESSOR = 32


def lower_quantize(call: Quantize) -> Any:
    depth = numerics.padded(call.k)
    groups = min(max(1 << (depth // numerics.BLOCK - 1).bit_length(), _GROUPS_PER_WARP), _MAX_GROUPS)
    warps = groups // _GROUPS_PER_WARP
    most_programs = card(call.device).multi_processor_count * _WARPS_PER_MULTIPROCESSOR // warps
    # Values that a 16-bit type holds exactly go through the rotation in one tl.dot.
    rows = call.norm_dtype or call.x.get_dtype()
    exact = rows != torch.float32 and call.pre_scale is None
    values = {
        "GROUPS": groups,
        "STEPS": tuple(call.steps),
        "ROTATE": call.rotate,
        "ROUND": {torch.int8: "int8", numerics.E4M3: "fp8"}.get(call.dtype),
        "TOP": numerics.TOPS.get(call.dtype),
        "NORM_TYPE": triton_type(rows),
        "EXACT_TYPE": triton_type(rows) if exact else None,
    }
    outputs = call.outputs
    return choice(
        "quantize",
        call.inputs | outputs,
        lambda m, cdiv, least, most: least(m, most_programs),
        values,
        layout=contiguous_layout(call.device, call.dtype, [call.m, depth]),
        mutated_inputs=list(outputs.values()) or None,
        num_warps=warps,
        num_stages=1,
        K=call.k,
        PADDED=depth,
        EPS=call.eps,
        SMALLEST_SCALE=numerics.SMALLEST_SCALE,
    ).output_node()
