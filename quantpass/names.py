"""Which graph inputs are a model's weights, and what `named_modules()` calls their layers."""

import dataclasses
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import fx, nn

from quantpass import compat
from quantpass.errors import OptionError
from quantpass.recipe import Recipe, needed_settings, scheme_for
from quantpass.sharding.fsdp import is_managed
from quantpass.staging.tensor import OffloadedTensor
from quantpass.statistics import LayerStatistics
from quantpass.tensor import QuantizedTensor

# The attribute in which `quantize_` lists those of a module's parameters that its recipe skipped.
SKIPPED = "_quantpass_skipped"

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\[['\"](.*?)['\"]\]")


class _Place(NamedTuple):
    """Where a model keeps a tensor. A weak reference to the tensor would stop `module.to()` from swapping it."""

    names: list[str]
    owner: "weakref.ref[nn.Module] | None" = None
    key: str = ""

    def holds(self, tensor: torch.Tensor) -> bool:
        """A new tensor often gets the id of the one that it replaced, or of a neighbour."""
        if self.owner is None:
            return True
        if (module := self.owner()) is None:
            return False
        member = (module._parameters if self.key in module._parameters else module._buffers).get(self.key)
        return member is tensor or (member is not None and graph_input(member) is tensor)


_known: "weakref.WeakKeyDictionary[nn.Module, dict[int, _Place]]" = weakref.WeakKeyDictionary()


class Staging(NamedTuple):
    size: int
    capacity: int  # of its model's staging memory


@dataclasses.dataclass(frozen=True)
class Origin:
    """A graph input that belongs to the model."""

    kind: Literal["parameter", "buffer", "subclass", "sharded", "skipped"]  # The last: by `quantize_`
    path: str  # from the module whose frame is being compiled
    names: tuple[str, ...] = ()  # from the compiled model: several when tied, none if there is no model
    staging: Staging | None = None  # for an offloaded weight
    twin: int | None = None  # the position of the first weight that scales its input as this one does


def find_origins(module: fx.GraphModule, inputs: Sequence[Any], recipe: Recipe) -> dict[int, Origin]:
    """The origins of a Dynamo graph's inputs, by position."""
    if any(parameter.dim() >= 2 for parameter in module.parameters()):
        raise OptionError(
            "Dynamo made the weights constants of the graph, which hides them from quantpass. Turn off Inductor's "
            "freezing (or unset TORCHINDUCTOR_FREEZING), and leave Dynamo's inline_inbuilt_nn_modules on."
        )
    graph, origins, is_rooted = module.graph, {}, False
    if (model := compiled_model()) is not None:
        _known.pop(model, None)
    for position, (node, value) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)):
        source = compat.input_source(node)
        expression = source.name if source is not None else node.name
        is_parameter = isinstance(value, nn.Parameter | QuantizedTensor | OffloadedTensor)
        if not is_parameter and not (isinstance(value, torch.Tensor) and "._buffers[" in expression):
            continue
        path = ".".join(_MEMBER.findall(expression)) or re.findall(r"\w+", expression)[-1]
        staging = Staging(record.size, record.stager.capacity) if (record := offload_record(value)) else None
        origin = Origin("parameter" if is_parameter else "buffer", path, full_names(value), staging)
        origins[position] = origin
        owner, found, member = expression.rpartition("._parameters[")
        layer = compat.source_value(owner) if found else None
        if isinstance(layer, nn.Module) and value.dim() >= 2 and not isinstance(value, QuantizedTensor):
            _guard_skips(compat.source_named(source, owner), layer)
        if member[1:-2] in getattr(layer, SKIPPED, ()):
            origins[position] = dataclasses.replace(origin, kind="skipped")
        elif is_managed(layer) and type(value) is nn.Parameter:
            origins[position] = dataclasses.replace(origin, kind="sharded")
        if (recipe.skip or recipe.overrides or recipe.calibration) and is_parameter and origin.names:
            if path not in origin.names:
                _guard_schemes(source, origin.names, recipe)
            elif not is_rooted:
                _guard_root(source, origin.names)
                is_rooted = True
    return origins


def layer_name(origin: Origin, user: fx.Node) -> str:
    """The name of the layer in which `user` reads a weight: the weight's own, less ".weight"."""
    stack = list(user.meta.get("nn_module_stack", {}).values())
    caller = [part for part in stack[-1][0].split(".")[1:] if part != "__self__"] if stack else []
    layers = [layer_of(name) for name in origin.names or (origin.path,)]
    if origin.names:
        # A tied weight goes by the name of the module that uses it here.
        return max(layers, key=lambda layer: _common_ending(layer.split("."), caller))
    return layers[0] if layers[0].split(".")[: len(caller)] == caller else ".".join(caller)


def is_adapter(layer: str) -> bool:
    """peft's LoRA adapters stay in float: they are small, and are swapped through `.data`."""
    return not {"lora_A", "lora_B"}.isdisjoint(layer.split("."))


def model_names(model: nn.Module) -> list[str]:
    """Everything that a pattern can name."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    return names + [layer_of(name) for name, _ in model.named_parameters(remove_duplicate=False)]


def compiled_model() -> nn.Module | None:
    """The module given to torch.compile whose call is in progress, if there is one.

    After a graph break Dynamo compiles a submodule's `forward` on its own, and names things from
    there. Only the call stack still knows the model that the user's patterns speak of.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            module = frame.f_locals["self"]
            if isinstance(module, torch._dynamo.OptimizedModule):
                return module._orig_mod
            if module._compiled_call_impl is not None:
                return module
        elif frame.f_code is call_as.__code__ and isinstance(frame.f_locals["model"], nn.Module):
            return frame.f_locals["model"]
        elif frame.f_code.co_name == "compile_wrapper":  # Dynamo's, as in torch.compile(model.forward)
            method = inspect.unwrap(frame.f_locals.get("fn"), stop=inspect.ismethod)  # type: ignore[arg-type]
            if isinstance(getattr(method, "__self__", None), nn.Module):
                return method.__self__
        frame = frame.f_back
    return None


def call_as(model: Any, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a compiled function that stands for `model`, so that names start there."""
    return compiled(*args, **kwargs)


def full_names(tensor: torch.Tensor) -> tuple[str, ...]:
    model = compiled_model()
    if model is None:
        return ()
    if (place := _known.get(model, {}).get(id(tensor))) is None or not place.holds(tensor):
        _known[model] = {id(tensor): _Place([])} | _places(model)
        place = _known[model][id(tensor)]
    return tuple(place.names)


def _places(model: nn.Module) -> dict[int, _Place]:
    """By the id of each tensor, and of its graph input."""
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


def graph_input(weight: torch.Tensor) -> torch.Tensor:
    """What a running graph gets in a weight's place: its codes, its handle or itself."""
    weight = weight.codes if isinstance(weight, QuantizedTensor) else weight
    return weight.handle if isinstance(weight, OffloadedTensor) else weight


def offload_record(weight: Any) -> Any:
    """Where an offloaded weight lies. It is None for anything else."""
    return getattr(graph_input(weight), "record", None) if isinstance(weight, torch.Tensor) else None


def _guard_skips(source: Any, layer: nn.Module) -> None:
    """To Dynamo, a float weight that `quantize_` skipped looks like any other."""
    if (skipped := vars(layer).get(SKIPPED)) is None:
        compat.guard_absence(source, SKIPPED)
    else:
        compat.add_guard(source, lambda other: vars(other).get(SKIPPED) == skipped, "quantpass: the same are skipped")


def _guard_root(source: Any, names: tuple[str, ...]) -> None:
    """The graph of a block that was compiled alone must not serve it within a model, where it has other names."""
    compat.add_guard(source, lambda weight: full_names(weight) in (names, ()), f"quantpass: it is {names[0]}")


def _guard_schemes(source: Any, names: tuple[str, ...], recipe: Recipe) -> None:
    """Dynamo shares a submodule's graph between its instances. Split those that the recipe tells apart."""
    decided: dict[tuple[str, ...], list[Any]] = {}

    def schemes(names: tuple[str, ...]) -> list[Any]:
        if names not in decided:
            decided[names] = [_treatment(recipe, layer_of(name)) for name in names]
        return decided[names]

    expected = schemes(names)

    def holds(weight: torch.Tensor) -> bool:
        return schemes(full_names(weight) or names) == expected

    compat.add_guard(source, holds, f"quantpass: the recipe treats {source.name} like {names[0]}")


def _treatment(recipe: Recipe, layer: str) -> Any:
    """All that a graph takes from the recipe for a layer."""
    needed = needed_settings(recipe, layer)
    found = recipe.calibration.layers.get(layer, "unknown") if needed and recipe.calibration else None
    has = (found.input.pre_scale is None, found.input.settings) if isinstance(found, LayerStatistics) else found
    return scheme_for(recipe, layer), needed, has


def layer_of(parameter: str) -> str:
    """What patterns and reports call a parameter."""
    return parameter.removesuffix(".weight")


def _common_ending(first: list[str], second: list[str]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
