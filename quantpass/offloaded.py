"""What the backend must know about a graph whose weights are offloaded."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import fx

from quantpass import compat, names
from quantpass.passes.merge_siblings import MAX_SIBLINGS
from quantpass.staging.ops import FETCH


def launch_room(module: fx.GraphModule, origins: Mapping[int, names.Origin]) -> float:
    """The bytes of offloaded weights that one launch may read. The graph is then kept from models with less."""
    staged = {position: origin.staging for position, origin in origins.items() if origin.staging is not None}
    if not staged:
        return math.inf
    # Room that no launch could use would only keep the graph from models with a smaller budget.
    useful = sum(sorted(staging.size for staging in staged.values())[-MAX_SIBLINGS:])
    room = min(useful, *(staging.capacity for staging in staged.values()))
    inputs = module.graph.find_nodes(op="placeholder")
    for position in {staging.capacity: position for position, staging in staged.items()}.values():
        if (source := compat.input_source(inputs[position])) is not None:
            _guard_room(source, room)
    return room


def handle_positions(graph: fx.Graph) -> list[int]:
    inputs = graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if any(user.target is FETCH for user in node.users)]


def inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("triton.cudagraphs"):
        warnings.warn(
            "An offloaded model runs without Inductor's CUDA graphs, which would keep a copy of each weight. "
            "To replay a step, capture it with torch.cuda.graph.",
            stacklevel=1,
        )
    # Reordering would move each wait ahead of the kernels that could run during its copy.
    return {"reorder_for_peak_memory": False} | options | {"triton.cudagraphs": False}


def _guard_room(source: Any, room: int) -> None:
    def holds(weight: Any) -> bool:
        return (record := names.offload_record(weight)) is not None and record.stager.capacity >= room

    compat.add_guard(source, holds, f"quantpass: the budget of {source.name} leaves {room} bytes for a launch")
