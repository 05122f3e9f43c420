"""Takes quantize_weight out of the graph. Its results become inputs, which the weight program fills."""

from quantpass.graph import steps
from quantpass.graph.hoisting import hoist
from quantpass.graph.unit import Unit
from quantpass.offloading.ops import FETCH
from quantpass.patterns.nodes import is_call, value
from quantpass.runtime import ops


def split_weights(unit: Unit) -> None:
    for node in unit.calls(ops.QUANTIZE_WEIGHT):
        weight, view, *settings = node.args
        if not is_call(weight, FETCH) and weight.op != "placeholder":  # type: ignore[union-attr]
            hoist(unit, list(node.users))
            continue
        roles = zip(("codes", "scales", "pre_scale", "mean"), value(node), strict=True)
        blanks = {role: blank for role, blank in roles if blank.numel()}
        step = steps.Quantize(tuple(view), tuple(settings))  # type: ignore[arg-type]
        given = [node.kwargs["pre_scale"]] if "pre_scale" in node.kwargs else []
        with unit.graph.inserting_before(node):
            results = unit.add_codes(step, [weight, *given], blanks)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
