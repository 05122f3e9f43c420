"""Quantizes a shared input once, and a shared weight once.

Tracing gives each layer its own reshape and cast of the input, so this finds repeats among all the
nodes that lead up to our ops.
"""

import operator
from typing import Any

import torch
from torch import fx

from quantpass.graph.unit import Unit
from quantpass.offloading.ops import FETCH
from quantpass.patterns.nodes import CAST, aten, is_call, is_view, value
from quantpass.runtime import ops

# Copies, fetches, and the steps from row scales to a tensor's scale.
_PURE = (CAST, aten.clone.default, aten.constant_pad_nd.default, aten.amax.default, operator.getitem, FETCH)


def share_inputs(unit: Unit) -> None:
    numbers: dict[fx.Node, fx.Node] = {}  # each node, and the first that holds the same values
    first: dict[Any, fx.Node] = {}
    for node in list(unit.graph.nodes):
        ours = is_call(node, ops.QUANTIZE, ops.QUANTIZE_WEIGHT)
        if not (ours or is_view(node) or is_call(node, *_PURE)):
            continue
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda arg: _identity(arg, numbers))
        original = numbers[node] = first.setdefault((node.target, repr(arguments)), node)
        # Only our own nodes are replaced: merging the others could make two outputs share memory.
        if ours and original is not node:
            for user in list(node.users):
                user.replace_all_uses_with(unit.output(original, user.args[1]))  # type: ignore[arg-type]


def _identity(node: fx.Node, numbers: dict[fx.Node, fx.Node]) -> Any:
    return ("size", str(value(node))) if isinstance(value(node), torch.SymInt) else numbers.get(node, node)
