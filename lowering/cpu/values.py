"""Tensors as the macros in kernels/steps.cpp.jinja see them. Those work on the `rows` rows from row `first` on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, cexpr_index
from torch._inductor.virtualized import V

from quantpass.lowering.operands import Buffer, contiguous_layout

# The ops' arguments that have a row for each of the op's rows.
_BY_ROW = ("x", "codes", "scales", "row_offsets")
# Kernels write codes as whole tiles of up to 16 rows.
_SPARE_ROWS = 15


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Its texts are C++. As a string it is the address of the first row."""

    address: str
    dtype: torch.dtype
    shape: tuple[Any, ...]
    stride: str
    run: str | None = None  # how many of the op's rows share each of its own, unless that is one or all

    def __str__(self) -> str:
        return self.address

    @property
    def type(self) -> str:
        return DTYPE_TO_CPP[self.dtype]

    @property
    def width(self) -> int:
        return V.graph.sizevars.guard_int(self.shape[-1])

    def row(self, m: str) -> str:
        return f"{self.address} + {f'(first + {m}) / {self.run}' if self.run else m} * {self.stride}"


class Values:
    """Makes pointers into a kernel's buffers, for an op with `m` rows."""

    def __init__(self, kernel: Any, m: Any) -> None:
        self.kernel, self.m = kernel, m

    def code(self, size: Any) -> str:
        return f"({cexpr_index(self.kernel.rename_indexing(size))})"

    def whole(self, buffer: Buffer) -> Pointer:
        address = f"&{self.kernel.index(buffer, [0] * len(buffer.get_size()))}"
        return Pointer(f"({address})", buffer.get_dtype(), tuple(buffer.get_size()), self.code(buffer.get_stride()[0]))

    def by_row(self, buffer: Buffer) -> Pointer:
        whole = self.whole(buffer)
        return dataclasses.replace(whole, address=f"({whole.row('first')})")

    def operand(self, buffer: Buffer) -> Pointer:
        """For `numerics.for_each_row`."""
        count, known = buffer.get_size()[0], V.graph.sizevars.statically_known_equals
        if known(count, 1):
            return dataclasses.replace(self.whole(buffer), stride="0")
        if known(count, self.m):
            return self.by_row(buffer)
        return dataclasses.replace(self.whole(buffer), run=f"({self.code(self.m)} / {self.code(count)})")

    def of(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """An op's arguments, with a pointer for each buffer."""

        def seen(name: str, given: Any) -> Any:
            if isinstance(given, list):
                return [seen(name, each) for each in given]
            if not isinstance(given, ir.IRNode):
                return given
            return (self.by_row if name in _BY_ROW else self.operand if name == "operands" else self.whole)(given)

        return {name: seen(name, given) for name, given in arguments.items()}


def codes_layout(device: torch.device, dtype: torch.dtype, m: Any, width: int) -> Any:
    return contiguous_layout(device, dtype, [m + _SPARE_ROWS, width])


def without_spare_rows(codes: Any, m: Any) -> Any:
    return lowering.slice_(codes, 0, 0, m, clamp=False)
