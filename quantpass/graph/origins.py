"""Which of a model's tensors a graph input is."""

import dataclasses
from typing import Literal

from torch import fx

from quantpass.plan import layer_of


@dataclasses.dataclass(frozen=True)
class Origin:
    """A graph input that belongs to the model."""

    # "skipped" is a parameter that `quantize_` left in float, and "sharded" a float one under FSDP.
    kind: Literal["parameter", "buffer", "subclass", "sharded", "skipped"]
    path: str  # its name from the module whose frame is being compiled
    names: tuple[str, ...] = ()  # its names from the compiled model: several when tied, none if there is no model
    scales_input_like: int | None = None  # the position of the first weight with the same calibrated vectors
    is_split: bool = False  # a float DTensor, of which the graph gets this rank's part

    def layer(self, user: fx.Node) -> str:
        """The name of the layer in which `user` reads this weight."""
        stack = list(user.meta.get("nn_module_stack", {}).values())
        caller = [part for part in stack[-1][0].split(".") if part != "__self__"] if stack else []
        if self.names:  # A tied weight goes by the name of the module that uses it here.
            return max(map(layer_of, self.names), key=lambda layer: _common_ending(layer.split("."), caller))
        layer, caller = layer_of(self.path), caller[1:]  # Dynamo starts with the variable that holds the module.
        return layer if layer.split(".")[: len(caller)] == caller else ".".join(caller)


def _common_ending(first: list[str], second: list[str]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
