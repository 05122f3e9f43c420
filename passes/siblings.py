"""What the two passes that join sibling layers have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from quantpass import ops
from quantpass.passes.unit import Unit
from quantpass.patterns.nodes import is_call, value


class Gemm(NamedTuple):
    """The positional arguments of a scaled_mm node."""

    codes: Any
    scales: Any
    weights: Any
    weight_scales: Any
    biases: Any
    dtype: Any


def is_single(node: fx.Node) -> bool:
    return is_call(node, ops.SCALED_MM) and len(Gemm(*node.args).weights) == 1


def can_join(nodes: Sequence[fx.Node]) -> bool:
    """Whether one launch can do the work of these scaled_mm nodes."""
    gemms = [Gemm(*node.args) for node in nodes]
    bias_types = {value(bias).dtype for gemm in gemms for bias in gemm.biases if bias is not None}
    kinds = {(gemm.codes, gemm.dtype, value(gemm.weights[0]).dtype) for gemm in gemms}
    return all(map(is_single, nodes)) and len(kinds) == 1 and len(bias_types) < 2


def join(unit: Unit, nodes: Sequence[fx.Node], gated: bool = False) -> fx.Node:
    gemms = [Gemm(*node.args) for node in nodes]
    joined = gemms[0]._replace(
        weights=[gemm.weights[0] for gemm in gemms],
        weight_scales=[gemm.weight_scales[0] for gemm in gemms],
        biases=[gemm.biases[0] for gemm in gemms],
    )
    return unit.emit(ops.SCALED_MM, *joined, **nodes[0].kwargs, gated=gated or None)
