"""What the backend must do for a graph whose weights are offloaded."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

from torch import fx

from quantpass.core import dynamo
from quantpass.offloading.ops import FETCH
from quantpass.offloading.tensor import offload_record


def launch_capacity(module: fx.GraphModule, positions: Iterable[int], most_weights: int) -> float:
    """The bytes of offloaded weights that one kernel launch may read, if it reads at most `most_weights`.

    `positions` are those of the model's tensors among the graph's inputs.
    Dynamo may reuse the graph for another model, so a guard checks that its budget is as large.
    """
    nodes = module.graph.find_nodes(op="placeholder")
    sources = filter(None, (dynamo.input_source(nodes[position]) for position in positions))
    records = {each: record for each in sources if (record := offload_record(dynamo.source_value(each.name)))}
    if not records:
        return math.inf
    # Asking for more than any launch can use would only make models with a smaller budget compile again.
    useful = sum(sorted(record.size for record in records.values())[-most_weights:])
    capacity = min(useful, *(record.stager.capacity for record in records.values()))

    def holds(weight: Any) -> bool:
        return (record := offload_record(weight)) is not None and record.stager.capacity >= capacity

    for source in {record.stager: source for source, record in records.items()}.values():
        dynamo.add_guard(source, holds, f"quantpass: the budget of {source.name} leaves {capacity} bytes for a launch")
    return capacity


def handle_positions(graph: fx.Graph) -> list[int]:
    """Which of the graph's inputs are handles of offloaded weights."""
    inputs = graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if any(user.target is FETCH for user in node.users)]


def offload_options(options: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, changed to suit offloaded weights."""
    if options.get("triton.cudagraphs"):
        warnings.warn(
            "An offloaded model runs without Inductor's CUDA graphs, which would keep a copy of each weight. "
            "To replay a step, capture it with torch.cuda.graph.",
            stacklevel=1,
        )
    # Reordering would move each wait ahead of the kernels that could run during its copy.
    return {"reorder_for_peak_memory": False} | options | {"triton.cudagraphs": False}
