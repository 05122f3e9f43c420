"""Takes quantize_weight out of the graph. Its results become inputs, which the weight program fills."""

from typing import Any

import torch
from torch import fx

from quantpass import ops
from quantpass.passes.unit import Unit
from quantpass.patterns.nodes import is_call, source, value
from quantpass.staging.ops import FETCH, layout_of
from quantpass.weights import Step


def split_weights(unit: Unit) -> None:
    inputs = unit.graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(inputs)}

    def new_input(name: str, blank: Any) -> fx.Node:
        with unit.graph.inserting_after(inputs[-1]):
            inputs.append(unit.graph.placeholder(name))
        inputs[-1].meta["val"] = blank
        return inputs[-1]

    for index, node in enumerate(unit.calls(ops.QUANTIZE_WEIGHT)):
        outputs, offloaded = len(node.users), is_call(source(node), FETCH)
        for slot, role in enumerate(("codes", "scales", "pre_scale", "mean")[:outputs]):
            blank = value(node)[slot]
            if offloaded and role == "codes":  # The codes of an offloaded weight are offloaded too.
                handle = new_input(f"w{index}_handle", blank.new_empty((1, 1), dtype=torch.uint8))
                with unit.graph.inserting_before(node):
                    result = unit.emit(FETCH, handle, layout_of(blank))
            else:
                result = new_input(f"w{index}_{role}", blank)
            unit.output(node, slot).replace_all_uses_with(result)
        _, window, *settings = node.args
        position = positions[source(source(node)) if offloaded else source(node)]
        unit.weight_steps.append(Step(position, (tuple(window), *settings), outputs, offloaded))  # type: ignore[arg-type]
