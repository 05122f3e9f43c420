"""`quantize_`: replaces a model's float weights by quantized ones."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from quantpass import names, numerics
from quantpass.batches import as_batch
from quantpass.errors import ModelError, RecipeError, WeightError
from quantpass.explanation import layer_orientations
from quantpass.patterns.nodes import FLOATS
from quantpass.recipe import Recipe, Scheme, as_recipe, check_patterns, scheme_for, statistics_for
from quantpass.staging.tensor import OffloadedTensor
from quantpass.statistics import LayerStatistics
from quantpass.tensor import QuantizedTensor, from_float, is_finite

Model = TypeVar("Model", bound=nn.Module)

# The attribute in which a model keeps the recipe that it was quantized with.
RECIPE = "_quantpass_recipe"
# An integration adds a function here, to be told of each model that gets stored weights.
LISTENERS: list[Callable[[nn.Module, Recipe], None]] = []


class Choice(NamedTuple):
    scheme: Scheme | None  # None when the recipe skips the weight
    transposed: bool
    statistics: LayerStatistics | None = None

    def apply(self, name: str, weight: Tensor) -> QuantizedTensor:
        assert self.scheme is not None
        if self.statistics is None:
            return from_float(weight, self.scheme, self.transposed)
        self.statistics.check(names.layer_of(name), weight)
        shared = self.statistics.input
        static = shared.input_scale if self.scheme.activations == "static" else None
        return from_float(weight, self.scheme, self.transposed, shared.pre_scale, static)


def quantize_(model: Model, recipe: Recipe | None = None, example_inputs: Any = None) -> Model:
    """Replaces the weights of linear layers and embeddings by `QuantizedTensor`s, and returns the model.

    It works on each weight's own device, one weight at a time. Given `example_inputs` (a tensor, a
    tuple of arguments or a dict of keywords), it also finds the matrices that other modules use as layers.
    """
    root, recipe = as_module(model, "quantize_"), as_recipe(recipe)
    store(root, choose(root, recipe, example_inputs))
    adopt(root, recipe)
    return model


def store(root: nn.Module, choices: Mapping[str, Choice]) -> None:
    """Checks every weight before it changes any."""
    for name, choice in choices.items():
        if choice.scheme is not None:
            check_weight(name, root.get_parameter(name), choice)
    for tie in ties(root).values():
        choice = choices.get(tie[0], Choice(None, False))
        if choice.scheme and not isinstance(weight := root.get_parameter(tie[0]), QuantizedTensor):
            with torch.inference_mode(False):
                assign(root, tie, nn.Parameter(choice.apply(tie[0], weight), requires_grad=False))


def sharing_copy(model: Model) -> Model:
    """A copy whose parameters can be replaced without changing the model's. Until then they are the same."""
    plain = [member for module in model.modules() for member in vars(module).values() if isinstance(member, Tensor)]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *plain)})


def is_settled(model: nn.Module, name: str) -> bool:
    """Whether `quantize_` or `load` has stored this weight, or has skipped it."""
    owner, _, member = name.rpartition(".")
    skipped = getattr(model.get_submodule(owner), names.SKIPPED, ())
    return member in skipped or isinstance(model.get_parameter(name), QuantizedTensor)


def as_module(model: Any, caller: str) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module):
        raise ModelError(f"{caller}() got a {type(model).__name__}. Pass an nn.Module, such as pipeline.transformer.")
    return model


def ties(model: nn.Module, buffers: bool = False) -> dict[int, list[str]]:
    """All the names of each parameter, and if asked of each buffer."""
    found = collections.defaultdict(list)
    for members in (model.named_parameters, model.named_buffers)[: 1 + buffers]:
        for name, tensor in members(remove_duplicate=False):
            found[id(tensor)].append(name)
    return found


def assign(model: nn.Module, tie: list[str], tensor: Tensor) -> None:
    for name in tie:
        owner, _, member = name.rpartition(".")
        setattr(model.get_submodule(owner), member, tensor)


def choose(model: nn.Module, recipe: Recipe, example_inputs: Any = None) -> dict[str, Choice]:
    """What becomes of each matrix that could be stored, under each of its names."""
    check_patterns(recipe, names.model_names(model))
    orientations = _known_orientations(model)
    for name, weight in model.named_parameters():  # Calibration saw how its layers are used.
        if recipe.calibration and (statistics := recipe.calibration.layers.get(names.layer_of(name))):
            orientations.setdefault(id(weight), statistics.transposed)
    if example_inputs is not None:
        orientations = layer_orientations(model, *as_batch(example_inputs)) | orientations
    return choose_among(
        model, recipe, orientations, lambda name: isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
    )


def choose_among(
    model: nn.Module, recipe: Recipe, orientations: Mapping[int, bool], is_table: Callable[[str], bool]
) -> dict[str, Choice]:
    """`orientations` holds the candidates, by id, and whether each is laid out as [K, N]."""
    choices: dict[str, Choice] = {}
    for key, tie in ties(model).items():
        weight, layers = model.get_parameter(tie[0]), [names.layer_of(name) for name in tie]
        if key not in orientations or any(map(names.is_adapter, layers)) or not _gains(weight, orientations[key]):
            continue
        schemes = [scheme_for(recipe, layer) for layer in layers]
        # One tensor has one scheme. An embedding has no activations, so its tied head's settings count.
        wanted = {scheme for scheme, name in zip(schemes, tie, strict=True) if not is_table(name)} or {schemes[0]}
        if None not in schemes and len(wanted) > 1:
            raise RecipeError(f"{' and '.join(layers)} share one weight. Give them the same overrides.")
        scheme = None if None in schemes else wanted.pop()
        statistics = statistics_for(recipe, layers[schemes.index(scheme)]) if scheme else None
        choices |= dict.fromkeys(tie, Choice(scheme, orientations[key], statistics))
    return choices


def check_weight(name: str, weight: Tensor, choice: Choice) -> None:
    if isinstance(weight, QuantizedTensor):
        wanted = choice.statistics.input.pre_scale if choice.statistics else None
        has_it = wanted is None or (weight.pre_scale is not None and torch.equal(weight.pre_scale.cpu(), wanted))
        if weight.scheme != choice.scheme or not has_it:
            raise WeightError(
                f"{name} is already stored as {weight.scheme}, and quantizing twice would add the errors. "
                "Start again from the float model."
            )
    elif weight.is_meta:
        raise WeightError(f"{name} is on the meta device, and has no values. Load the weights first, or use load().")
    elif isinstance(weight, OffloadedTensor):
        raise WeightError(f"{name} is offloaded. Call quantize_ before offload, or load a converted checkpoint.")
    elif type(weight) is not nn.Parameter:
        raise WeightError(f"{name} is a {type(weight).__name__}. Quantize the plain float model, or skip this layer.")
    else:
        check_finite(name, weight)
        if choice.statistics is not None:
            choice.statistics.check(names.layer_of(name), weight)


def check_finite(name: str, weight: Tensor) -> None:
    if not is_finite(weight):
        raise WeightError(f"{name} holds NaN or infinity. Repair the weight, or skip this layer.")


def adopt(model: nn.Module, recipe: Recipe) -> None:
    """Records the recipe on a model whose weights are stored, so that compiling and saving follow it."""
    setattr(model, RECIPE, recipe)
    for module in model.modules():
        vars(module).pop(names.SKIPPED, None)
    for tie in ties(model).values():
        if any(scheme_for(recipe, names.layer_of(name)) is None for name in tie):
            for owner, _, member in (name.rpartition(".") for name in tie):
                vars(model.get_submodule(owner)).setdefault(names.SKIPPED, set()).add(member)
    for listener in LISTENERS:
        listener(model, recipe)


def _known_orientations(model: nn.Module) -> dict[int, bool]:
    """By the weight's id: whether it is laid out as [K, N]."""
    found: dict[int, bool] = {}
    for module in model.modules():
        transposed = type(module).__name__ == "Conv1D"  # transformers' class, which is not a convolution
        is_table = isinstance(module, nn.Embedding) and module.max_norm is None  # max_norm writes to the table.
        members = ["weight"] if transposed or is_table or isinstance(module, nn.Linear) else []
        if isinstance(module, nn.MultiheadAttention):
            members = ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
        # Under the older weight_norm and under pruning, `weight` is not a parameter at all.
        found |= {
            id(module._parameters[name]): transposed for name in members if module._parameters.get(name) is not None
        }
    return found


def _gains(weight: Tensor, transposed: bool) -> bool:
    """Whether the kernels take this weight, and its padded codes are smaller than it is."""
    if weight.dim() != 2 or weight.dtype not in FLOATS or not weight.numel():
        return False
    k = weight.shape[0 if transposed else 1]
    return k <= numerics.MAX_DEPTH and numerics.shrinks(k, weight.dtype)
