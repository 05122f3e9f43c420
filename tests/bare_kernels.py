"""The least Triton that does each kernel's job, with no edges, siblings or forms. Ours are counted against these."""

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from quantpass.testing.machine_code import MachineCode

SIZE = tl.constexpr(3072)  # K, and N


def compiled(kernel, types, warps, stages=1, **constants):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind.startswith("*")}
    return MachineCode.of(ASTSource(kernel, signature, constants, aligned), 90, num_warps=warps, num_stages=stages)


@triton.jit
def matrix_product(left, right, row_scales, column_scales, bias, residual, out, TILE: tl.constexpr, GELU: tl.constexpr):
    """With TILE[3], `left` and `right` are descriptors for the copy engine."""
    first_row, first_column = tl.program_id(0) * TILE[0], tl.program_id(1) * TILE[1]
    i, j, step = first_row + tl.arange(0, TILE[0]), first_column + tl.arange(0, TILE[1]), tl.arange(0, TILE[2])
    total = tl.zeros((TILE[0], TILE[1]), tl.int32)
    for start in range(0, SIZE, TILE[2]):
        if TILE[3]:
            pair = left.load([first_row, start]), right.load([first_column, start])
        else:
            pair = tl.load(left + start + i[:, None] * SIZE + step), tl.load(right + start + j[:, None] * SIZE + step)
        total = tl.dot(pair[0], pair[1].T, total, out_dtype=tl.int32)
    y, place = total * tl.load(column_scales + j) * tl.load(row_scales + i)[:, None], i[:, None] * SIZE + j
    if GELU:
        y += tl.load(bias + j)
        y = tl.load(residual + place) + 0.5 * y * (1 + libdevice.erf(y * 0.70710678))
    tl.store(out + place, y)


@triton.jit
def vector_product(row, weight, scales, out):
    """Both operands are words of four codes."""
    outputs = tl.program_id(0) * 4 + tl.arange(0, 4)
    words = tl.broadcast_to(tl.arange(0, 256)[None, :], (4, 256))
    partial = tl.zeros((4, 256), tl.int32)
    for start in tl.static_range(0, SIZE // 4, 256):
        operands = [
            tl.load(row + start + words),
            tl.load(weight + outputs[:, None] * (SIZE // 4) + start + words),
            partial,
        ]
        partial = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    tl.store(out + outputs, tl.sum(partial, 1) * tl.load(scales + outputs))


@triton.jit
def quantized_row(x, gain, shift, codes, scales, NORM: tl.constexpr):
    column = tl.arange(0, 4096)
    place, real = tl.program_id(0) * SIZE + column, column < SIZE
    y = tl.load(x + place, real, 0.0).to(tl.float32)
    if NORM:
        y = tl.where(real, y - tl.sum(y) / SIZE, 0.0)
        y *= tl.rsqrt(tl.sum(y * y) / SIZE + 1e-5)
        y = y * tl.load(gain + column, real, 0.0) + tl.load(shift + column, real, 0.0)
    for digit in tl.static_range(3):
        fours = tl.reshape(y, (1024 >> 2 * digit, 4, 1 << 2 * digit))
        y = tl.reshape(tl.sum(fours, 1, keep_dims=True) * 0.5 - tl.flip(fours, 1), (4096,))
    scale = tl.max(tl.abs(y)) * (1 / 127)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(codes + place, (y * (1 / scale) + 3 * 2.0**22).to(tl.int32, bitcast=True).to(tl.int8), real)
