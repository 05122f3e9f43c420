"""Lowers `chain` to one C++ kernel. The values between its steps get places in a block's own memory."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from quantpass.core import formats
from quantpass.core.cpp import CHAIN
from quantpass.lowering.cpu.template import fill, rows_case, template_buffer
from quantpass.lowering.cpu.values import Pointer, Values, codes_layout, without_spare_rows
from quantpass.lowering.operands import Buffer, contiguous_layout, dense_rows, empty, size_range
from quantpass.runtime import ops
from quantpass.runtime.fused_ops import Chain, Value


def lower_chain(inputs: Sequence[Any], chain: Chain) -> list[Any]:
    weights = [each for _, given in chain.steps for each in given.get("weights", ())]
    buffers = [
        ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(each)) if i in weights else dense_rows(each)
        for i, each in enumerate(inputs)
    ]
    with V.fake_mode:
        fakes = chain.results([node.meta["val"] for node in V.graph.current_node.args[0]])  # type: ignore[union-attr]
    numbers = itertools.count(len(inputs))
    results = [{Value(next(numbers)): fake for fake in own} for own in fakes]
    device, m = buffers[0].get_device(), buffers[0].get_size()[0]  # The first step's rows come first.
    codes = [next(iter(own)) for (name, _), own in zip(chain.steps, results, strict=True) if name != "mm_to_floats"]
    layouts = {
        number: codes_layout(device, fake.dtype, m, fake.shape[1])
        if number in codes
        else contiguous_layout(device, fake.dtype, [m, *map(int, fake.shape[1:])])
        for own in results
        for number, fake in own.items()
        if number in chain.outputs
    }
    main, *others = chain.outputs
    tensors = {number: empty(device, layouts[number].dtype, layouts[number].size) for number in others}
    filled = {number: ir.ExternKernel.realize_input(tensor) for number, tensor in tensors.items()}

    def write(kernel: Any, first: Buffer, *fusion: Any) -> str:
        outputs = filled if first.get_name() in V.graph.removed_buffers else {main: first} | filled
        named = {f"input{i}": buffer for i, buffer in enumerate(buffers)}
        signature = kernel.def_kernel(inputs=named, outputs={f"output{i}": each for i, each in outputs.items()})
        values, scratch = Values(kernel, m), _Scratch()
        known = dict[int, Any](enumerate(buffers)) | {i: values.by_row(each) for i, each in outputs.items()}
        steps = []
        for index, ((name, given), own) in enumerate(zip(chain.steps, results, strict=True)):
            later = {leaf for leaf in pytree.tree_leaves(chain.steps[index + 1 :]) if isinstance(leaf, Value)}
            for number in sorted(_written(own, later.union(outputs)) - known.keys()):
                known[number] = scratch.take(number, own[number].dtype, own[number].shape[1:])
            arguments = values.of(pytree.tree_map_only(Value, known.__getitem__, given))
            arguments["format"] = formats.BY_NAME[given["format"]]
            if name == "mm_to_codes":
                arguments["scratch"] = scratch.take(-1, torch.uint8, [_held_bytes(arguments["weights"][0].shape[0])])
            steps.append((name, arguments, [known.get(number) for number in own]))
            scratch.keep_only(later)
        sizes = {"weights": sum(int(buffers[each].get_numel()) for each in weights), "row_bytes": scratch.most}
        case = rows_case(*size_range(m))
        return fill(
            "chain.cpp.jinja", CHAIN, kernel, {}, signature=signature, values=values, steps=steps, case=case, **sizes
        )

    tensors[main] = template_buffer(layouts[main], buffers, write, list(filled.values()), takes_epilogue=False)
    return [without_spare_rows(tensors[number], m) if number in codes else tensors[number] for number in chain.outputs]


def _written(results: Mapping[Value, torch.Tensor], read: set[Value]) -> set[Value]:
    """Which of a step's results need memory. A row's codes, scale and offset are written together, or not at all."""
    together = [
        number for number in list(results)[: ops.NORMED] if not statically_known_true(results[number].shape[0] == 0)
    ]
    return read.intersection(results).union(together if read.intersection(together) else ())


def _held_bytes(width: int) -> int:
    """For each row, as in kernels/held.h: 64 values in bf16, and their largest."""
    return int(width) // 64 * (2 * 64 + 4)


class _Scratch:
    """Gives each value the lowest free place among a row's bytes, which is the likeliest to be in the cache."""

    def __init__(self) -> None:
        self.taken: dict[int, range] = {}
        self.most = 0

    def take(self, number: int, dtype: torch.dtype, shape: Sequence[Any]) -> Pointer:
        width = int(shape[0]) if shape else 1
        start, size = 0, -(-width * dtype.itemsize // 4) * 4
        for span in sorted(self.taken.values(), key=lambda span: span.start):
            start = span.stop if span.start < start + size else start
        self.taken[number], self.most = range(start, start + size), max(self.most, start + size)
        return Pointer(f"block.value<{DTYPE_TO_CPP[dtype]}>({start})", dtype, (None, width), str(width))

    def keep_only(self, numbers: set[Value]) -> None:
        self.taken = {number: span for number, span in self.taken.items() if number in numbers}
