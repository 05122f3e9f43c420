"""`offload`: moves a model's weights off the compute device."""

import os
from typing import Any

import torch

from quantpass.core import forks
from quantpass.errors import WeightError
from quantpass.model.members import Model, as_module, assign, ties
from quantpass.offloading.placement import Placement
from quantpass.sharding.fsdp import refuse_sharded


def offload(
    model: Model,
    budget: int | str,
    device: str | torch.device | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Model:
    """Keeps the model's weights in host memory, or on disk in `folder`, and returns the model.

    At most `budget` bytes of its parameters are on `device` at once. The device is by default the
    model's GPU, or else the current GPU, or else the CPU. Matrices become read-only. Vectors and
    buffers move to the device, and stay there.

    Example:
        model = offload(quantize_(model), "4GB", "cuda")
    """
    root = as_module(model, "offload")
    refuse_sharded(root, "To keep its shards in host memory, give fully_shard a CPUOffloadPolicy.")
    tied = {tie[0]: tie for tie in ties(root, buffers=True).values()}
    tensors = dict(root.named_parameters()) | dict(root.named_buffers())
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise WeightError(f"{name} is on the meta device, and has no values. Use load(model, folder, budget=...).")
    place = placement(tensors, budget, device, folder, lambda tensor: None)
    with torch.inference_mode(False), torch.no_grad():
        # A disk can fill up, so the model changes only once all is written. In host memory each
        # weight is given up as soon as it is copied, so that the model is never there twice.
        written = {name: place(name) for name in tied} if folder is not None else {}
        for name, tie in tied.items():
            assign(root, tie, written[name] if written else place(name))
    return model


def placement(*arguments: Any) -> Placement:
    """On a GPU, this also loads the lowerings, which keep plain torch.compile from capturing a copy in a CUDA graph."""
    place = Placement(*arguments)
    if place.stager.device.type == "cuda":
        with forks.building():
            import quantpass.lowering  # noqa: F401 (it needs Inductor, which is slow to import)
    return place
