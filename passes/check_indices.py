"""Makes an index that is out of range raise an exception in a CPU package.

Inductor checks it inside a parallel loop, where an exception ends the process. A token id past the vocabulary
would do that, or an input that is longer than the table of positions. This runs inside Inductor, after its own passes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from quantpass.patterns.nodes import aten, constant, source, value
from quantpass.runtime import ops

_BY_LISTS = (aten.index, aten.index_put, aten.index_put_)
_ALONG_AN_AXIS = (aten.gather, aten.index_select, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def check_indices(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        for indices, axis, wraps in list(_indexings(node)):
            if value(indices).is_cpu and value(indices).dtype in (torch.int32, torch.int64):
                with graph.inserting_before(node):
                    size = _size(graph, source(node), axis)
                    checked = graph.call_function(ops.CHECKED_INDICES, (indices, size, wraps))
                checked.meta["val"] = value(indices).clone(memory_format=torch.contiguous_format)
                node.replace_input_with(indices, checked)


def _indexings(node: fx.Node) -> Iterator[tuple[Any, int, bool]]:
    """Each tensor of indices, the axis of the first argument that it runs over, and whether it may be negative."""
    op, args = getattr(node.target, "overloadpacket", None), list[Any](node.args)
    if op is aten.embedding:
        yield args[1], 0, False
    elif op in _ALONG_AN_AXIS and value(args[0]).dim():
        yield args[2], args[1], False
    elif op in _BY_LISTS and all(each is None or value(each).dtype != torch.bool for each in args[1]):
        yield from ((each, axis, True) for axis, each in enumerate(args[1]) if each is not None)


def _size(graph: fx.Graph, tensor: fx.Node, axis: int) -> fx.Node | int:
    if (number := constant(value(tensor).shape[axis])) is not None:
        return number
    size = graph.call_function(aten.sym_size.int, (tensor, axis))
    size.meta["val"] = value(tensor).shape[axis]
    return size
