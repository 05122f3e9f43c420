"""What the compiled model calls its weights."""

import dataclasses
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantpass.core import call_stack
from quantpass.offloading.tensor import graph_input
from quantpass.plan import layer_of
from quantpass.recipe import Recipe
from quantpass.statistics import LayerStatistics, another_model


class _Place(NamedTuple):
    """Where a model keeps a tensor. A weak reference to the tensor would stop `module.to()` from swapping it."""

    names: list[str]
    owner: "weakref.ref[nn.Module] | None" = None
    key: str = ""

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is still here. Its id is no proof, since Python reuses the ids of freed tensors."""
        if self.owner is None:
            return True
        if (module := self.owner()) is None:
            return False
        member = (module._parameters if self.key in module._parameters else module._buffers).get(self.key)
        return member is tensor or (member is not None and graph_input(member) is tensor)


_known: "weakref.WeakKeyDictionary[nn.Module, dict[int, _Place]]" = weakref.WeakKeyDictionary()


def model_names(model: nn.Module) -> list[str]:
    """Everything that a pattern can name."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    return names + [layer_of(name) for name, _ in model.named_parameters(remove_duplicate=False)]


def forget_names() -> None:
    """Drops the cached names, since the model may have changed since it was last compiled."""
    if (model := call_stack.compiled_model()) is not None:
        _known.pop(model, None)


def full_names(tensor: torch.Tensor) -> tuple[str, ...]:
    """The tensor's names in the model that is being called: several if it is tied, and none if there is no model."""
    model = call_stack.compiled_model()
    return () if model is None else names_in(model, tensor)


def names_in(model: nn.Module, tensor: torch.Tensor) -> tuple[str, ...]:
    if (place := _known.get(model, {}).get(id(tensor))) is None or not place.holds(tensor):
        _known[model] = {id(tensor): _Place([])} | _places(model)
        place = _known[model][id(tensor)]
    return tuple(place.names)


def _places(model: nn.Module) -> dict[int, _Place]:
    """The place of each tensor, under its own id and under that of its graph input."""
    holders = {
        id(member): (weakref.ref(module), key)
        for module in model.modules()
        for key, member in (*module._parameters.items(), *module._buffers.items())
    }
    places: dict[int, _Place] = {}
    for members in (model.named_parameters, model.named_buffers):
        for name, member in members(remove_duplicate=False):
            for key in {id(member), id(graph_input(member))}:
                places.setdefault(key, _Place([], *holders.get(id(member), ()))).names.append(name)
    return places


@dataclasses.dataclass(frozen=True)
class LookUp:
    """The step of the weight program that gives a float weight's calibrated pre-scale and input scale.

    One graph can serve many layers, so it looks up the weight that arrives, and checks that it is the calibrated one.
    """

    recipe: Recipe
    gives_codes: bool = False  # those that GPTQ chose, with their scales, in place of the vectors

    def layer(self, given: Tensor) -> str | None:
        """Two parameters on the same memory may be different layers."""
        return found[0] if (found := calibrated_layer(given, self.recipe)) else None

    def __call__(self, weight: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        if (found := calibrated_layer(given, self.recipe)) is None:
            raise another_model("a weight of this graph has none of its names")
        layer, statistics = found
        (statistics if self.gives_codes else dataclasses.replace(statistics, rounded=None)).check(layer, weight)
        vectors = (statistics.input.pre_scale, statistics.input.input_scale)
        vectors = statistics.rounded[:2] if self.gives_codes and statistics.rounded else vectors
        return tuple(vector.to(weight.device) for vector in vectors if vector is not None)


def calibrated_layer(weight: Tensor, recipe: Recipe) -> tuple[str, LayerStatistics] | None:
    """The first of the weight's names that has statistics, with those statistics."""
    if recipe.calibration is None:
        return None
    layers = map(layer_of, full_names(weight))
    return next(((layer, found) for layer in layers if (found := recipe.calibration.layers.get(layer))), None)
