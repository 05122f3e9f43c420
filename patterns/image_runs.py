"""Runs of steps on one batch of images, with nothing between them that needs their results."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from quantpass.offloading.ops import FETCH
from quantpass.patterns.images import Step, is_max_pool, match_step
from quantpass.patterns.nodes import equal, is_call, is_tensor, is_view, value
from quantpass.patterns.weight import view_chain
from quantpass.runtime.image_ops import CONVOLVE


@dataclasses.dataclass
class Run:
    steps: dict[fx.Node, Step] = dataclasses.field(default_factory=dict)
    waiting: set[fx.Node] = dataclasses.field(default_factory=set)  # views and sizes of those, which can come later

    def add(self, node: fx.Node, step: Step | None, is_needed: bool) -> bool:
        """Returns False if the run must end before this node."""
        depends = any(each in self.steps or each in self.waiting for each in node.all_input_nodes)
        if step is not None and (depends or is_needed) and self._can_read(step):
            if not self._is_alike(node):
                return False
            self.steps[node] = step
        elif depends and self._can_wait(node):
            if step is not None and is_needed:
                return False
            self.waiting.add(node)
        else:
            return not depends
        return True

    def can_be_output(self, node: fx.Node) -> bool:
        return node in self.steps and self.steps[node].name != "channels" and value(node).dtype != torch.bool

    def outputs(self, ignored: Any = None) -> list[fx.Node]:
        """The steps that others read, by any op but `ignored`."""

        def is_read(node: fx.Node) -> bool:
            users = [user for user in node.users if user.target is not ignored]
            is_outside = any(user not in self.steps and user not in self.waiting for user in users)
            return is_outside or any(is_read(user) for user in users if not self.can_be_output(user))

        return [node for node in self.steps if self.can_be_output(node) and is_read(node)]

    def _can_wait(self, node: fx.Node) -> bool:
        """A view, a size, or a few numbers that are computed from sizes."""
        if is_view(node) or is_max_pool(node) or isinstance(value(node), torch.SymInt | torch.SymFloat):
            return True
        return not any(getattr(value(each), "ndim", 0) > 1 for each in (node, *node.all_input_nodes)) and is_tensor(
            node
        )

    def _can_read(self, step: Step) -> bool:
        """A comparison must be part of a formula, and only a layer's own weight may be offloaded."""
        outside = [each for each in step.inputs if each not in self.steps]
        is_fetched = step.name != "convolve" and any(is_call(view_chain(each)[0], FETCH) for each in outside)
        return not is_fetched and not any(each in self.waiting or value(each).dtype == torch.bool for each in outside)

    def _is_alike(self, node: fx.Node) -> bool:
        first, own = value(next(iter(self.steps), node)), value(node)
        return first.dim() == own.dim() and equal(first.shape[0], own.shape[0])


def match_runs(graph: fx.Graph, is_constant: Callable[[fx.Node], bool]) -> list[Run]:
    """Those with a convolution. Each of the graph's is in one."""
    candidates, runs = _candidates(graph, is_constant), [Run()]
    for node in graph.nodes:
        if not runs[-1].add(node, *(given := candidates.get(node, (None, False)))):
            runs.append(Run())
            runs[-1].add(node, *given)
    return [run for run in runs if any(is_call(node, CONVOLVE) for node in run.steps)]


def _candidates(graph: fx.Graph, is_constant: Callable[[fx.Node], bool]) -> dict[fx.Node, tuple[Step, bool]]:
    """Each node that can be a step, and whether it leads to a convolution through such nodes."""
    fixed, found = set[fx.Node](), dict[fx.Node, tuple[Step, bool]]()
    for node in graph.nodes:
        if is_constant(node) if node.op == "placeholder" else fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    for node in reversed(graph.nodes):
        if (node not in fixed or is_call(node, CONVOLVE)) and (step := match_step(node)):
            found[node] = step, is_call(node, CONVOLVE) or any(found[user][1] for user in node.users if user in found)
    return found
