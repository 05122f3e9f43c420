"""Moves a smoothing vector out of the quantize op, into the norm or the layer that makes its input.

The product is an input that the weight program computes, so the model's own parameters stay as they
are, and each graph folds only what it can prove safe.
"""

from typing import Any

from quantpass.graph import steps
from quantpass.graph.unit import Unit
from quantpass.patterns.nodes import source, value
from quantpass.patterns.producer import match_producer
from quantpass.runtime import ops


def fold_pre_scales(unit: Unit) -> None:
    # A head is left out, since its row offsets are computed from the unscaled input.
    nodes = [node for node in unit.calls(ops.QUANTIZE) if "pre_scale" in node.kwargs and "mean" not in node.kwargs]
    for node in nodes:
        pre_scale: Any = node.kwargs["pre_scale"]
        if pre_scale.op != "placeholder":
            continue
        if (leaves := match_producer(source(node), [node], unit.is_constant)) is None:
            continue
        for vector, reader in leaves:
            (folded,) = unit.add_step(steps.Fold(), [vector, pre_scale], {"folded": value(vector).clone()})
            reader.replace_input_with(vector, folded)
        node.kwargs = {key: argument for key, argument in node.kwargs.items() if key != "pre_scale"}
