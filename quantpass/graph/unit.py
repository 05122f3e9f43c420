"""What the passes work on: one ATen graph, and what is known about it."""

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from quantpass.choices import Choice
from quantpass.core import dynamo
from quantpass.graph.origins import Origin
from quantpass.graph.steps import Step
from quantpass.offloading.ops import FETCH, blank_handle, layout_of
from quantpass.patterns.linear import Linear
from quantpass.patterns.nodes import CAST, aten, constant, equal, is_call, same_shape, source, value
from quantpass.recipe import Recipe


class Decision(NamedTuple):
    """What becomes of one matmul."""

    linear: Linear
    choice: Choice


@dataclasses.dataclass
class Unit:
    module: fx.GraphModule
    recipe: Recipe
    origins: dict[fx.Node, Origin]
    look_up: Any = None  # the step that gives a float weight's calibrated vectors
    launch_capacity: float = math.inf  # the bytes of offloaded weights that one launch may read
    autotune: bool = True
    exported_by: Recipe | None = None  # the recipe that stored an exported program's weights
    # What the passes fill in.
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    weight_steps: list[Step] = dataclasses.field(default_factory=list)
    kernels: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)  # a GPU's choice for each of our ops

    @classmethod
    def from_aten(
        cls, module: fx.GraphModule, recipe: Recipe, origins: Mapping[int, Origin], **settings: Any
    ) -> "Unit":
        """The keys of `origins` are the positions of Dynamo's inputs, which AOTAutograd may rearrange."""
        found = {}
        for node in module.graph.find_nodes(op="placeholder"):
            position, wrapped = dynamo.dynamo_position(node)
            wrapped = wrapped and not any(user.target is FETCH for user in node.users)  # An offloaded weight is ours.
            if position is not None and position in origins and isinstance(node.meta.get("val"), Tensor):
                wrapped = wrapped and not origins[position].is_split
                found[node] = dataclasses.replace(origins[position], kind="subclass") if wrapped else origins[position]
        return cls(module, recipe, found, **settings)

    def copy(self) -> "Unit":
        """A unit with its own graph and no decisions. Call it before any pass has changed the graph."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.graph, copies))
        origins = {copies[node]: origin for node, origin in self.origins.items()}
        return dataclasses.replace(
            self, module=fx.GraphModule(self.module, graph), origins=origins, decisions=[], weight_steps=[], kernels={}
        )

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    def text(self) -> str:
        """The graph, one node a line, without the frees and the comments of FX's own code."""
        source = self.graph.python_code("self").src
        lines = [re.sub(r";  [\w =]+ = None$", "", line).rstrip() for line in source.splitlines()]
        return "\n".join(line.replace("torch.ops.", "").replace(".default(", "(") for line in lines if line)

    def is_constant(self, node: fx.Node) -> bool:
        """Whether a graph input is the model's, or the weight program's."""
        return node in self.origins or node.meta.get("from_weight_program", False)

    def add_step(
        self,
        compute: Any,
        given: Sequence[Any],
        results: Mapping[str, Any],
        result_is_offloaded: bool = False,
        watched: Sequence[fx.Node] = (),
    ) -> list[fx.Node]:
        """Adds an input for each result of a step. The weight, first in `given`, is an input or a fetch of one."""
        inputs = self.graph.find_nodes(op="placeholder")
        weight, *others = (source(node) if is_call(node, FETCH) else node for node in given)
        fixed, changing = (tuple(map(inputs.index, some)) for some in (others, watched))
        self.weight_steps.append(
            Step(compute, inputs.index(weight), fixed, weight is not given[0], result_is_offloaded, changing)
        )
        for role, blank in results.items():
            with self.graph.inserting_after(inputs[-1]):
                inputs.append(self.graph.placeholder(f"w{len(self.weight_steps) - 1}_{role}"))
            inputs[-1].meta.update(val=blank, from_weight_program=True)
        return inputs[len(inputs) - len(results) :]

    def add_codes(self, compute: Any, given: Sequence[Any], results: Mapping[str, Any]) -> list[fx.Node]:
        """`add_step`, where the first result is "codes". Those of an offloaded weight are offloaded too."""
        if not is_call(given[0], FETCH):
            return self.add_step(compute, given, results)
        handle, *others = self.add_step(compute, given, {**results, "codes": blank_handle(results["codes"])}, True)
        return [self.emit(FETCH, handle, layout_of(results["codes"])), *others]

    def calls(self, op: Any) -> list[fx.Node]:
        return self.graph.find_nodes(op="call_function", target=op)

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call at the insertion point. Nothing decomposes it later, so `op` needs a lowering."""
        node = self.graph.call_function(op, args, {key: arg for key, arg in kwargs.items() if arg is not None})
        fake_args, fake_kwargs = fx.node.map_arg((node.args, node.kwargs), value)
        node.meta["val"] = op(*fake_args, **fake_kwargs)
        if isinstance(op, torch._ops.OpOverload):
            node.meta["original_aten"] = op  # Inductor names kernels after this.
        return node

    def inline(self, function: Callable[..., Any], *args: Any) -> Any:
        """Adds the ops that a function of tensors runs, at the insertion point. Some arguments may be None."""
        from torch._inductor.pattern_matcher import fwd_only

        nodes = [arg for arg in args if arg is not None]

        def with_gaps(*tensors: Any) -> Any:
            remaining = iter(tensors)
            return function(*(arg and next(remaining) for arg in args))

        with value(nodes[0]).fake_mode:
            # Each gets an object of its own, or tracing would take two inputs with one value for the same.
            traced = fwd_only(with_gaps, [value(node).detach() for node in nodes], run_functional_passes=False).graph
        traced.eliminate_dead_code()
        return self.graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True)))

    def output(self, node: fx.Node, index: int) -> fx.Node:
        """One of the results of an op that has several."""
        for user in node.users:
            if user.args[1] == index:
                return user
        with self.graph.inserting_after(node):
            return self.emit(operator.getitem, node, index)

    def reshape(self, node: fx.Node, shape: Sequence[int | torch.SymInt]) -> fx.Node:
        if same_shape(value(node).shape, shape):
            return node
        return self.emit(aten.reshape.default, node, [self.size(size) for size in shape])

    def rows(self, node: fx.Node) -> fx.Node:
        """A tensor as a matrix, with its last axis kept."""
        if value(node).dim() == 2:
            return node
        return self.emit(aten.reshape.default, node, [-1, self.size(value(node).shape[-1])])

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if value(node).dtype == dtype else self.emit(CAST, node, dtype)

    def read_sizes_early(self) -> None:
        """Reads each size from the earliest node that has it. Any other node then has only readers of its values."""
        for node in self.calls(aten.sym_size.int):
            with self.graph.inserting_before(node):
                if isinstance(size := self.size(value(node)), fx.Node) and size is not node:
                    node.replace_all_uses_with(size)
                    self.graph.erase_node(node)

    def size(self, size: int | torch.SymInt) -> int | fx.Node:
        """A constant, or a node for a symbolic size. Reading it from the earliest node keeps no later one alive."""
        if (number := constant(size)) is not None:
            return number
        for node in self.graph.nodes:
            if isinstance(found := value(node), torch.SymInt) and equal(found, size):
                return node
            for axis, other in enumerate(found.shape if isinstance(found, torch.Tensor) else ()):
                if isinstance(other, torch.SymInt) and equal(other, size):
                    return self.emit(aten.sym_size.int, node, axis)
        raise AssertionError(f"nothing in the graph has the size {size}")
