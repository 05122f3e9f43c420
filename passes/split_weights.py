"""Takes quantize_weight out of the graph. Its results become inputs, which the weight program fills."""

import torch

from quantpass import ops, steps
from quantpass.passes.unit import Unit
from quantpass.patterns.nodes import is_call, value
from quantpass.staging.ops import FETCH, layout_of


def split_weights(unit: Unit) -> None:
    for node in unit.calls(ops.QUANTIZE_WEIGHT):
        weight, window, rotate, per_row = node.args
        roles = zip(("codes", "scales", "pre_scale", "mean"), value(node), strict=True)
        blanks = {role: blank for role, blank in roles if blank.numel()}
        codes, offloads = blanks["codes"], is_call(weight, FETCH)
        if offloads:  # The codes of an offloaded weight are offloaded too.
            blanks["codes"] = codes.new_empty((1, 1), dtype=torch.uint8)
        step = steps.Quantize(tuple(window), rotate, per_row, codes.dtype)  # type: ignore[arg-type]
        given = [node.kwargs["pre_scale"]] if "pre_scale" in node.kwargs else []
        results = unit.add_step(step, [weight, *given], blanks, offloads)
        if offloads:
            with unit.graph.inserting_before(node):
                results[0] = unit.emit(FETCH, results[0], layout_of(codes))
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
