"""Lowers `scaled_mm` to the Triton kernel that was chosen for it. Inductor adds the pointwise work that follows."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch._inductor.virtualized import OpsWrapper, V

from quantpass.core import formats
from quantpass.lowering.operands import Gemm, size_range
from quantpass.lowering.triton import tiles, vendor
from quantpass.lowering.triton.cards import VENDOR, card
from quantpass.lowering.triton.output import finished
from quantpass.lowering.triton.template import code_settings, launch
from quantpass.lowering.triton.tiles import Gemv, Tile, Tiled

# The row tiles that neighbouring programs cover before they move to the next columns.
_BAND = 8
# The sums that a thread takes through the epilogue at a time.
_PIECE = 64
# The fewer the rows, the more experts one tile has.
_TURNS = {"skinny": 16, "medium": 4, "large": 1}


class _Branch(NamedTuple):
    """One form of a kernel, as gemm.py.jinja reads it."""

    tile: Tile
    most_rows: int | None
    conditions: list[str]
    across: int  # column tiles
    pieces: int
    tma: bool
    turns: int  # programs that share the experts of one tile


def lower_scaled_mm(call: Gemm) -> Any:
    if call.kernel == VENDOR:
        return vendor.scaled_mm(call)
    gathers = call.geometry is not None or call.experts is not None
    kernel = card(call.device).gemms(call.rows, size_range(call.m)[1] == 1, gathers, call.format)[str(call.kernel)]
    return _gemv(call, kernel) if isinstance(kernel, Gemv) else _tiled(call, kernel)


def _gemv(call: Gemm, kernel: Gemv) -> Any:
    programs = tiles.column_tiles(call.output_widths, kernel.n)
    values = {"BN": kernel.n, "BK": _step(kernel.k, call.k)}
    return _launch("gemv", call, lambda *_: programs, values, num_warps=kernel.warps, num_stages=1)


def _tiled(call: Gemm, kernel: Tiled) -> Any:
    gpu = card(call.device)
    assert gpu.architecture is not None
    forms = tiles.forms(gpu.multiprocessors, sum(call.widths), *size_range(call.m))
    branches = []
    for form in forms:
        tile = form.tile(kernel, call.gated)
        conditions = [f"M >= {form.low}"] * (form is not forms[0]) + [f"M <= {form.high}"] * (form is not forms[-1])
        branches.append(
            _Branch(
                tile._replace(k=_step(tile.k, -(-call.k // tile.split))),
                None if form is forms[-1] else form.high,
                conditions,
                across=tiles.column_tiles(call.output_widths, tile.n),
                pieces=max(tile.m * tile.n * (1 + call.gated) // (32 * kernel.warps * _PIECE), 1),
                tma=kernel.tma and form.kind == "large",
                turns=min(call.count, _TURNS[form.kind]),
            )
        )
    resident = kernel.resident if forms[-1].kind == "large" else 0

    def programs(m: Any, cdiv: Any, least: Any, most: Any) -> Any:
        rows = [m if branch.most_rows is None else least(m, branch.most_rows) for branch in branches]
        needed = functools.reduce(
            most, (cdiv(count, b.tile.m) * b.across * b.turns for count, b in zip(rows, branches, strict=True))
        )
        return least(needed, resident * gpu.multiprocessors) if resident else needed

    values = {
        "FORMS": branches,
        "PERSISTENT": bool(resident),
        "BAND": _BAND,
        "PROMOTION": call.rows is formats.FP8 and gpu.architecture.fp8_promotion,
        "SINGLE_OUTPUT": call.layout.size == [1, 1],
    }
    settings = {"num_warps": kernel.warps, "num_stages": branches[-1].tile.stages, "USES_TMA": branches[-1].tma}
    return _launch("gemm", call, programs, values, **settings)


def _launch(name: str, call: Gemm, programs: Any, values: dict[str, Any], **settings: int) -> Any:
    indices, width = range(len(call.weights)), call.format.width(call.k)
    factors = [
        (
            [f"WEIGHT{i}" for i in group],
            [f"WEIGHT_SCALES{i}" for i in group],
            [None if call.biases[i] is None else f"BIAS{i}" for i in group],
        )
        for group in ([[i] for i in indices] if call.gated else [list(indices)])
    ]
    if call.experts is not None:  # Both factors lie in one stack.
        starts = [f"(stack_row + {i * call.widths[0]})" for i in indices]
        factors = [([f"WEIGHT0 + {at} * {width}"], [f"WEIGHT_SCALES0 + {at}"], [None]) for at in starts]
    shared = {
        "AXES": call.geometry.axes if call.geometry else (),
        "CHANNELS": call.k // (call.geometry.taps if call.geometry else 1),
        "COUNT": call.count,
        "DEPTH": call.k,
        "ROW_WIDTH": width,
        "WIDTHS": call.output_widths,
        "OFFSETS": [0, *itertools.accumulate(call.output_widths[:-1])],
        "FACTORS": factors,
        **code_settings(call.rows, call.format, call.device),
    }

    def finish(y0: Any) -> Any:
        up = [V.kernel.cse.namedvar("y1", dtype=torch.float32, shape=y0.shape)] if call.gated else []
        return OpsWrapper._unwrap(finished(call, y0, *up))

    return launch(name, call.inputs, programs, shared | values, layout=call.layout, epilogue_fn=finish, **settings)


def _step(step: int, depth: int) -> int:
    """A step along K, halved while half would still cover `depth`. An 8-bit tl.dot needs 32."""
    while step > 32 and step // 2 >= depth:
        step //= 2
    return step
