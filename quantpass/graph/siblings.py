"""Joins siblings, which are layers that read the same codes, into one `scaled_mm`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from quantpass.graph.unit import Unit
from quantpass.offloading.ledger import aligned
from quantpass.offloading.ops import FETCH
from quantpass.patterns.nodes import aten, is_call, value
from quantpass.patterns.weight import view_chain
from quantpass.runtime import ops


class Gemm(NamedTuple):
    """The positional arguments of a scaled_mm node."""

    codes: Any
    scales: Any
    weights: Any
    weight_scales: Any
    biases: Any
    dtype: Any
    format: Any


def is_single(node: fx.Node) -> bool:
    return is_call(node, ops.SCALED_MM) and len(Gemm(*node.args).weights) == 1


def staged_bytes(codes: fx.Node) -> int:
    """How much of an offload budget a launch needs to read these codes."""
    whole = view_chain(codes)[0]
    return aligned(value(whole).numel()) if is_call(whole, FETCH) else 0


def can_join(nodes: Sequence[fx.Node]) -> bool:
    """Whether one launch can do the work of these scaled_mm nodes."""
    if not all(map(is_single, nodes)):
        return False
    gemms = [Gemm(*node.args) for node in nodes]
    bias_types = {value(bias).dtype for gemm in gemms for bias in gemm.biases if bias is not None}
    kinds = {(gemm.codes, gemm.dtype, gemm.format) for gemm in gemms}
    return len(kinds) == 1 and len(bias_types) < 2


def join(
    unit: Unit, nodes: Sequence[fx.Node], columns: Sequence[range] = (), dtype: Any = None, **gate: Any
) -> fx.Node:
    """One scaled_mm node for all of these, or for the given columns of each."""

    def part(tensor: fx.Node | None, index: int) -> fx.Node | None:
        if tensor is None or not columns or len(columns[index]) == value(tensor).shape[0]:
            return tensor
        return unit.emit(aten.slice.Tensor, tensor, 0, columns[index].start, columns[index].stop)

    gemms = [Gemm(*node.args) for node in nodes]
    joined = gemms[0]._replace(
        dtype=dtype or gemms[0].dtype,
        weights=[part(gemm.weights[0], i) for i, gemm in enumerate(gemms)],
        weight_scales=[part(gemm.weight_scales[0], i) for i, gemm in enumerate(gemms)],
        biases=[part(gemm.biases[0], i) for i, gemm in enumerate(gemms)],
    )
    node = unit.emit(ops.SCALED_MM, *joined, **nodes[0].kwargs, **gate)
    node.meta["decisions"] = [number for each in nodes for number in each.meta.get("decisions", ())]
    return node
