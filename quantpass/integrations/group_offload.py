"""Makes diffusers' group offload move, write and read the parts of our weights."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from diffusers.hooks import group_offloading
from diffusers.hooks.group_offloading import ModuleGroup
from torch import Tensor

from quantpass.core.numerics import QuantizedWeight
from quantpass.tensor import QuantizedTensor


class _Part:
    """Stands in a group's tables for one part of a weight. diffusers only gets and sets its `.data`."""

    def __init__(self, weight: QuantizedTensor, field: str, arrived: dict[str, Tensor]) -> None:
        self.weight, self.field, self.arrived = weight, field, arrived

    @property
    def data(self) -> Tensor:
        return self.arrived.get(self.field, getattr(self.weight.parts, self.field))

    @data.setter
    def data(self, part: Tensor) -> None:
        """The weight changes once all its parts are there, since they must be on one device."""
        self.arrived[self.field] = part
        if len(self.arrived) == sum(part is not None for part in self.weight.parts):
            self.weight.data = self.weight.with_parts(QuantizedWeight(**self.arrived))
            self.arrived.clear()


def _install() -> None:
    """Wraps the constructor of diffusers' ModuleGroup. diffusers has no hook, and may make a group at any time.

    A group with none of our weights, or one that is not on disk, is left as it is.
    """
    original = ModuleGroup.__init__

    @functools.wraps(original)
    def initialize(group: Any, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        weights = [tensor for tensor in getattr(group, "tensor_to_key", ()) if isinstance(tensor, QuantizedTensor)]
        if weights:  # diffusers reuses any file of this name, even one with another recipe's codes.
            digest = hashlib.sha256("".join(weight._contents.fingerprint() for weight in weights).encode()).hexdigest()
            path = Path(group.safetensors_file_path)
            group.safetensors_file_path = str(path.with_stem(f"{path.stem}_{digest[:16]}"))
        for weight in weights:
            key, arrived = group.tensor_to_key.pop(weight), dict[str, Tensor]()
            del group.key_to_tensor[key]
            for field in (field for field, part in weight.parts._asdict().items() if part is not None):
                group.key_to_tensor[f"{key}.{field}"] = part = _Part(weight, field, arrived)
                group.tensor_to_key[part] = f"{key}.{field}"

    ModuleGroup.__init__ = initialize


def _assign(original: Any, parameter: Tensor, source: Tensor) -> None:
    """diffusers swaps a subclass, which torch refuses once Dynamo has traced it. Ours can be assigned to."""
    if isinstance(parameter, QuantizedTensor):
        parameter.data = source
    else:
        original(parameter, source)


_install()
if hasattr(group_offloading, "_swap_wrapper_tensor"):
    group_offloading._swap_wrapper_tensor = functools.partial(_assign, group_offloading._swap_wrapper_tensor)
