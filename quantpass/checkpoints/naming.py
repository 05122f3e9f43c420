"""A library may keep tensors under other names on disk than in memory, and may split or join them on the way.

This is the one hook through which an integration supplies its library's conversions.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from quantpass.checkpoints.contents import Checkpoint, distinct
from quantpass.choices import Choice
from quantpass.core.layouts import WeightLayout
from quantpass.tensor import QuantizedTensor, from_float, is_stored_stack

Tensors = dict[str, Tensor]
# Gets each tensor that a conversion makes, with its name, and returns what is to be kept of it.
Joined = Callable[[str, Tensor], Tensor]


class Naming(Protocol):
    """A tensor that is only renamed must stay the same object."""

    def applies_to(self, model: nn.Module) -> bool: ...

    def to_disk(self, model: Any, tensors: Tensors) -> Tensors: ...

    def from_disk(self, model: Any, tensors: Tensors, joined: Joined) -> Tensors: ...


NAMINGS: list[Naming] = []


def to_disk(
    model: nn.Module, checkpoint: Checkpoint, pending: Mapping[str, Choice]
) -> tuple[Checkpoint, dict[str, Choice]]:
    """The checkpoint and its pending choices under their names on disk.

    Quantized weights that the library would turn into floats keep their names in memory.
    """
    naming = next((each for each in NAMINGS if each.applies_to(model)), None)
    if naming is None:
        return checkpoint, dict(pending)
    pending = {name: choice for name, choice in pending.items() if name in checkpoint.tensors}
    tensors, kept = dict(checkpoint.tensors), set(checkpoint.transient)
    # A stored stack of experts stays one tensor, which can be read where it lies.
    kept |= {name for name, choice in pending.items() if choice.layout.is_stack}
    kept |= {name for name, each in tensors.items() if is_stored_stack(each)}

    def converted() -> Tensors:
        found = naming.to_disk(model, {name: tensor for name, tensor in tensors.items() if name not in kept})
        return found | {name: tensor for name, tensor in tensors.items() if name in kept}

    unchanged = set(map(id, (result := converted()).values()))
    reshaped = [name for name, tensor in tensors.items() if id(tensor) not in unchanged]
    if reshaped := [name for name in reshaped if name in pending or isinstance(tensors[name], QuantizedTensor)]:
        tensors |= {name: from_float(tensors[name], pending[name]) for name in reshaped if name in pending}
        if _count_codes(result := converted()) != _count_codes(tensors):
            kept |= set(reshaped)
            result = converted()
    if result.keys() == tensors.keys() and all(result[name] is tensor for name, tensor in tensors.items()):
        result, as_in_memory = tensors, None
    else:
        as_in_memory = frozenset(kept)
        # The first of a tied weight's names is the one that is stored.
        order = {id(tensor): index for index, tensor in reversed(list(enumerate(tensors.values())))}
        firsts = naming.to_disk(model, {first: tensors[first] for name, first, _ in distinct(tensors) if name != first})
        result = dict(sorted(result.items(), key=lambda item: (order.get(id(item[1]), -1), item[0] not in firsts)))
    choices = {id(tensors[name]): choice for name, choice in pending.items() if name not in reshaped}
    pending = {name: choices[id(tensor)] for name, tensor in result.items() if id(tensor) in choices}
    return dataclasses.replace(checkpoint, tensors=result, as_in_memory=as_in_memory), pending


def from_disk(model: nn.Module, checkpoint: Checkpoint, joined: Joined = lambda name, tensor: tensor) -> Checkpoint:
    """The checkpoint under the model's names in memory."""
    naming = next((each for each in NAMINGS if each.applies_to(model)), None)
    if naming is None or checkpoint.as_in_memory is None:
        return checkpoint
    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name in checkpoint.as_in_memory}
    tensors = naming.from_disk(
        model, {name: each for name, each in checkpoint.tensors.items() if name not in kept}, joined
    )
    return dataclasses.replace(checkpoint, tensors=tensors | kept, as_in_memory=None)


def _count_codes(tensors: Tensors) -> int:
    """Of the weights that can be written as codes."""
    stored = [each for each in tensors.values() if isinstance(each, QuantizedTensor)]
    return sum(
        each.numel() for each in stored if any(way.fits(each.shape) and each.as_layer(way) for way in WeightLayout)
    )
