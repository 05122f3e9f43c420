"""Gives each of our ops on a GPU the kernel that the card chooses for it.

The choice is an argument of the op, so it is part of Inductor's cache key and of an exported program.
"""

from torch import fx

from quantpass.graph.unit import Unit
from quantpass.lowering.triton.choosing.chooser import choose
from quantpass.lowering.triton.choosing.sites import Epilogue, Site
from quantpass.patterns.nodes import equal, source, value
from quantpass.patterns.pointwise import match_epilogue
from quantpass.runtime import ops


def choose_kernels(unit: Unit) -> None:
    calls = [node for node in unit.graph.nodes if node.target in (ops.QUANTIZE, ops.SCALED_MM, ops.EXPERT_MM)]
    on_gpu = [node for node in calls if (rows := value(source(node))).is_cuda and not equal(rows.shape[0], 0)]
    sites = {node: Site.of(node, unit.exported_by is not None, _epilogue(node)) for node in on_gpu}
    choices = choose(sites.values(), unit.autotune)
    for node, site in sites.items():
        node.update_kwarg("kernel", choices[site].kernel)
        unit.kernels[node] = choices[site]


def _epilogue(node: fx.Node) -> Epilogue | None:
    if (
        node.target is not ops.SCALED_MM
        or source(node).target is ops.WINDOWS
        or (found := match_epilogue(node)) is None
    ):
        return None
    return Epilogue.of(node, found.formula, found.inputs, value(max(found.inner)).dtype)
