"""Turns each fetch of an offloaded weight into wait, prefetch and release around the op that reads it.

It runs inside Inductor, after its own graph passes, when the order of the ops and their fused
patterns are final. The new ops are ordered by the weights alone. An edge from an activation would
force that into memory, and so undo fusions and change the rounding.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from quantpass.offloading.ops import FETCH, PREFETCH, RELEASE, WAIT
from quantpass.patterns.linear import operands_of
from quantpass.patterns.nodes import aten, is_call, is_view, source, value
from quantpass.runtime import image_ops, ops
from quantpass.runtime.fused_ops import CHAIN


def place_weights(graph: fx.Graph) -> None:
    _copy_for_pointwise_readers(graph)
    fetched: dict[fx.Node, fx.Node] = {}  # each fetch and each view of one, with that fetch
    readers = []
    for node in graph.nodes:
        if is_call(node, FETCH):
            fetched[node] = node
        elif is_view(node) and source(node) in fetched:
            fetched[node] = fetched[source(node)]
        elif any(argument in fetched for argument in node.all_input_nodes) and not _may_keep_its_input(node):
            readers.append(node)

    def fetches(reader: fx.Node) -> dict[fx.Node, fx.Node]:
        """The fetches that this op reads, by their handles."""
        return {source(fetched[n]): fetched[n] for n in reader.all_input_nodes if n in fetched}

    launches = list(map(fetches, readers))
    previous: list[fx.Node] = []
    for reader, launch, following in zip(readers, launches, [*launches[1:], {}], strict=False):
        handles, blanks = list(launch), [value(fetch) for fetch in launch.values()]
        with graph.inserting_before(reader):
            layouts = [fetch.args[1] for fetch in launch.values()]
            wait = _call(graph, WAIT, blanks, handles, layouts, None, previous[:1])
            wait.meta["work"] = _work(reader, blanks)
            weights = [_call(graph, operator.getitem, blank, wait, index) for index, blank in enumerate(blanks)]
            if following:
                _call(graph, PREFETCH, None, weights, list(following))
            for argument in [n for n in reader.all_input_nodes if n in fetched]:
                staged = weights[handles.index(source(fetched[argument]))]
                reader.replace_input_with(argument, _same_view(graph, argument, staged))
        with graph.inserting_after(reader):
            _call(graph, RELEASE, None, weights, handles)
        previous = weights
    for node in reversed(fetched):
        if not node.users:
            graph.erase_node(node)


def _copy_for_pointwise_readers(graph: fx.Graph) -> None:
    """Gives 16-bit pointwise ops a copy of the weight. A release would force their fp32 result to be rounded."""
    for reader in list(graph.nodes):
        if torch.Tag.pointwise in getattr(reader.target, "tags", ()) and not is_call(reader, aten.clone.default):
            for argument in reader.all_input_nodes:
                base = argument
                while is_view(base):
                    base = source(base)
                if is_call(base, FETCH) and value(reader).itemsize < 4:
                    with graph.inserting_before(reader):
                        reader.replace_input_with(
                            argument, _call(graph, aten.clone.default, value(argument).clone(), argument)
                        )


def _may_keep_its_input(node: fx.Node) -> bool:
    """Whether the op's result may alias its input. It then keeps its fetch, which makes a private copy."""
    return node.op == "output" or is_call(node, aten.view.dtype)


def _call(graph: fx.Graph, op: Any, result: Any, *args: Any) -> fx.Node:
    node = graph.call_function(op, args)
    node.meta["val"] = result
    return node


def _same_view(graph: fx.Graph, view: fx.Node, staged: fx.Node) -> fx.Node:
    if is_call(view, FETCH):
        return staged
    base = _same_view(graph, source(view), staged)
    return graph.node_copy(view, lambda argument: base if argument is source(view) else argument)


def _work(reader: fx.Node, weights: list[torch.Tensor]) -> Any:
    """The reader's multiply-adds, as a sympy expression. Any op other than a matmul counts as zero."""
    import sympy

    if is_call(reader, ops.SCALED_MM):
        factors = [value(reader).shape[0], sum(weight.numel() for weight in weights)]
    elif is_call(reader, CHAIN):
        factors = [value(reader)[0].shape[0], sum(weight.numel() for weight in weights)]
    elif is_call(reader, image_ops.IMAGE_CHAIN):
        factors = [image_ops.multiply_adds(list(map(value, reader.args[0])), str(reader.args[1]))]  # type: ignore[arg-type]
    elif is_call(reader, ops.EXPERT_MM):
        factors = [value(reader).shape[0], weights[0].numel() // reader.args[4]]  # type: ignore[operator]
    elif is_call(reader, aten.convolution.default):
        factors = [*value(reader).shape, *weights[0].shape[1:]]
    elif (positions := operands_of(reader.target)) is not None:
        factors = [*value(reader).shape, value(reader.args[positions.left]).shape[-1]]
    else:
        return sympy.Integer(0)
    return sympy.sympify(math.prod(size.node.expr if isinstance(size, torch.SymInt) else size for size in factors))
