"""Lowers `scaled_mm` to one Triton kernel. Inductor adds the pointwise work that follows."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch._inductor import config, select_algorithm
from torch._inductor.virtualized import V

from quantpass import compat
from quantpass.lowering.operands import Gemm, size_range
from quantpass.lowering.triton import tiles
from quantpass.lowering.triton.template import card, choice, code_settings, triton_type
from quantpass.lowering.triton.tiles import Form, Tile

# The row tiles that neighbouring programs cover before they move to the next columns.
_BAND = 8


def lower_scaled_mm(call: Gemm) -> Any:
    device = card(call.device)
    table = tiles.architecture(device.cc).tiles[call.codes.get_dtype().itemsize]
    forms = tiles.forms(table, device.multi_processor_count, _widths(call), call.gated, *size_range(call.m))
    defaults = [form.tiles[0] for form in forms]
    if not (config.max_autotune or config.max_autotune_gemm):
        return _choice(call, forms, defaults, defaults[-1]).output_node()

    # Timing runs at the example's M, so it can only judge the tiles of the form that serves that M.
    example = compat.size_hint(V.graph.sizevars, call.m)
    timed = next((form for form in forms if form.high is None or example <= form.high), forms[-1])
    choices = []
    for tile in timed.tiles:
        if len(forms) == 1 or (tile.warps, tile.stages) == (defaults[-1].warps, defaults[-1].stages):
            choices.append(_choice(call, forms, [tile if form is timed else form.tiles[0] for form in forms], tile))
    best = select_algorithm.autotune_select_algorithm(
        "quantpass_scaled_mm", choices, list(call.inputs.values()), call.layout, return_multi_template=False
    )
    return compat.selected_node(best)


def _widths(call: Gemm) -> list[int]:
    """Of the parts of the output."""
    return call.widths[:1] if call.gated else call.widths


def _choice(call: Gemm, forms: Sequence[Form], chosen: Sequence[Tile], launch: Tile) -> Any:
    device, widths = card(call.device), _widths(call)
    persistent = tiles.architecture(device.cc).persistent and forms[-1].kind == "large"
    pairs = list(zip(forms, chosen, strict=True))

    def programs(m: Any, cdiv: Any, least: Any, most: Any) -> Any:
        counts = [
            cdiv(m if form.high is None else least(m, form.high), tile.m) * tiles.column_tiles(widths, tile)
            for form, tile in pairs
        ]
        needed = functools.reduce(most, counts)
        return least(needed, device.multi_processor_count) if persistent else needed

    # A gated product has two factors of one weight each. Otherwise one factor holds all the siblings.
    indices = range(len(call.weights))
    factors = [
        (
            [f"WEIGHT{i}" for i in group],
            [f"WEIGHT_SCALES{i}" for i in group],
            [None if call.biases[i] is None else f"BIAS{i}" for i in group],
        )
        for group in ([[i] for i in indices] if call.gated else [list(indices)])
    ]
    values = {
        "DEPTH": call.k,
        "FORMS": [(form.low, form.high, tile.m, tile.n, _depth(tile, call.k), tile.split) for form, tile in pairs],
        "WIDTHS": widths,
        "OFFSETS": [0, *itertools.accumulate(widths[:-1])],
        "FACTORS": factors,
        "PERSISTENT": persistent,
        "BAND": _BAND,
        **code_settings(call.codes.get_dtype(), call.weights[0]),
        "OUTPUT_TYPE": triton_type(call.dtype),
    }
    return choice(
        "gemm", call.inputs, programs, values, layout=call.layout, num_warps=launch.warps, num_stages=launch.stages
    )


def _depth(tile: Tile, k: int) -> int:
    """The tile's step along K, halved while half would still cover K. An 8-bit tl.dot needs 32."""
    depth = tile.k
    while depth > 32 and depth // 2 * tile.split >= k:
        depth //= 2
    return depth
