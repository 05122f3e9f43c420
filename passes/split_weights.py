"""Takes quantize_weight out of the graph. Its results become inputs, which the weight program fills."""

from quantpass import ops
from quantpass.passes.unit import Unit
from quantpass.patterns.nodes import source, value
from quantpass.weights import Step


def split_weights(unit: Unit) -> None:
    inputs = unit.graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(inputs)}
    for index, node in enumerate(unit.calls(ops.QUANTIZE_WEIGHT)):
        outputs = len(node.users)
        for slot, role in enumerate(("codes", "scales", "pre_scale", "mean")[:outputs]):
            with unit.graph.inserting_after(inputs[-1]):
                inputs.append(unit.graph.placeholder(f"w{index}_{role}"))
            inputs[-1].meta["val"] = value(node)[slot]
            unit.output(node, slot).replace_all_uses_with(inputs[-1])
        _, window, *settings = node.args
        unit.weight_steps.append(Step(positions[source(node)], (tuple(window), *settings), outputs))  # type: ignore[arg-type]
