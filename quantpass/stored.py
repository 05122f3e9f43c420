"""Layer 5: `quantize_` replaces a model's float weights by quantized ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.choices import RECIPE, RECIPE_DIGEST, SKIPPED, Choice
from quantpass.compiler.in_place.caches import check_has_cache
from quantpass.core.numerics import is_finite
from quantpass.errors import ShardingError, WeightError
from quantpass.model import releasing
from quantpass.model.members import Model, as_module, assign, contents_of, deferred, ties
from quantpass.model.planning import plan_model
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.plan import is_skipped, layer_of
from quantpass.recipe import Recipe, as_recipe, needed_settings, recipe_digest
from quantpass.sharding import fsdp, parallel
from quantpass.sharding.ranks import together
from quantpass.tensor import QuantizedTensor, from_float
from quantpass.tensor.contents import Contents
from quantpass.tensor.rerounding import requantized, wider

# An integration adds a function here, to be told of each model that gets stored weights.
LISTENERS: list[Callable[[nn.Module, Recipe], None]] = []


def quantize_(model: Model, recipe: Recipe | None = None, example_inputs: Any = None) -> Model:
    """Gives linear layers, convolutions, experts and embeddings `QuantizedTensor`s, and returns the model.

    It works on each weight's own device, one weight at a time. A weight on the meta device is quantized when it
    gets its values. Call it on every rank of a sharded model.

    Args:
        model: It is changed in place.
        recipe: By default, `Recipe()`.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords. With them, the matrices that other
            kinds of module use as layers are found too.

    Example:
        fast = torch.compile(quantize_(model), backend=int8_backend)
    """
    root = as_module(model, "quantize_")
    fsdp.refuse_part(root, "quantize_")
    mesh = fsdp.mesh_of(root)
    with together(mesh) as claims:
        recipe = as_recipe(recipe)
        check_has_cache(root, recipe)
        if example_inputs is not None:
            fsdp.refuse_sharded(root, "To use example_inputs, call quantize_ before it.")
        choices = plan_model(root, recipe, example_inputs)
        _check(root, choices)
        claims[fsdp.OTHER_RECIPES] = recipe_digest(recipe), [(name, root.get_parameter(name).shape) for name in choices]
    foreign = releasing.foreign_memory(root)
    _replace(root, choices)
    with torch.inference_mode(False), torch.no_grad():
        releasing.release(root, foreign)
    adopt(root, recipe)
    fsdp.refresh(root)
    for module in root.modules():
        if any(map(deferred, module.parameters(recurse=False))):
            module.register_load_state_dict_pre_hook(_quantize_arrivals)
    return model


def _check(root: nn.Module, choices: Mapping[str, Choice]) -> None:
    """Checks every weight before any is changed."""
    for name, choice in choices.items():
        weight = root.get_parameter(name)
        parallel.check(name, weight, Contents.waiting(weight.shape, choice) if parallel.is_split(weight) else None)
        if weight.is_meta and not contents_of(weight):
            continue
        if _can_narrow(weight, choice):
            weight = nn.Parameter(weight.dequantize())  # type: ignore[assignment]
        if fsdp.is_sharded(weight) and not contents_of(weight):
            check_finite(name, fsdp.local(weight))
            continue
        check_weight(name, weight, choice)


def _replace(root: nn.Module, choices: Mapping[str, Choice]) -> None:
    """Each plain float weight is freed at once. Shards are replaced last, since quantizing one can still raise."""
    shards = []
    for tie in ties(root).values():
        choice, weight = choices.get(tie[0]), root.get_parameter(tie[0])
        if choice is None or (contents_of(weight) and not _can_narrow(weight, choice)):
            continue
        with torch.inference_mode(False), torch.no_grad():
            blank = QuantizedTensor(Contents.waiting(weight.shape, choice), weight.dtype)
            if contents := contents_of(weight):
                values = contents.values()
                new = (
                    Contents.quantized(values, choice)
                    if choice.statistics
                    else requantized(contents, values, choice.scheme)
                )
                assign(root, tie, nn.Parameter(QuantizedTensor(new, weight.dtype), False))
            elif not fsdp.is_sharded(weight):
                assign(root, tie, nn.Parameter(blank if weight.is_meta else from_float(weight, choice), False))
            elif weight.is_meta:
                shards.append((tie, nn.Parameter(parallel.placed(blank, weight), False)))
            else:
                shards.append(
                    (tie, nn.Parameter(parallel.quantized(fsdp.local(weight), blank._contents, weight), False))
                )
    for tie, parameter in shards:
        assign(root, tie, parameter)


def _can_narrow(weight: Tensor, choice: Choice) -> bool:
    """Whether it is stored as a change leaves a weight of the chosen scheme. Its error is then the smaller by far."""
    if not isinstance(weight, QuantizedTensor) or type(weight.codes) is not Tensor or weight._contents.deferred:
        return False
    return choice.scheme is not None and choice.scheme != weight.scheme == wider(choice.scheme)


def _quantize_arrivals(module: nn.Module, state: dict[str, Any], prefix: str, settings: Any, *rest: Any) -> None:
    """Quantizes the floats that `load_state_dict(assign=True)` would put in a deferred weight's place.

    Pickled models hold this hook, so its module and name must not change.
    """
    for name, weight in module.named_parameters(recurse=False) if settings.get("assign_to_params_buffers") else ():
        floats: Any = state.get(prefix + name)
        if (choice := deferred(weight)) and type(floats) in (Tensor, nn.Parameter):
            check_finite(prefix + name, floats)
            state[prefix + name] = from_float(floats, choice)
        elif choice and fsdp.is_sharded(floats) and not contents_of(floats):
            raise ShardingError(f"load_state_dict cannot quantize the shards of {prefix + name}. Use quantpass.load.")


def check_weight(name: str, weight: Tensor, choice: Choice) -> None:
    """Raises unless the weight can be quantized by this choice, or has been already."""
    if contents := contents_of(weight):
        wanted = None if contents.deferred else choice.layout.for_columns(choice.vectors[0], weight.shape)
        has_it = wanted is None or (
            contents.parts.pre_scale is not None and torch.equal(contents.parts.pre_scale.cpu(), wanted)
        )
        if contents.scheme != choice.scheme or not has_it:
            raise WeightError(
                f"{name} is already stored as {contents.scheme}, and quantizing twice would add the errors. "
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
            choice.statistics.check(layer_of(name), weight)


def check_finite(name: str, weight: Tensor) -> None:
    if not is_finite(weight):
        raise WeightError(f"{name} holds NaN or infinity. Repair the weight, or skip this layer.")


def adopt(model: nn.Module, recipe: Recipe) -> None:
    """Records the recipe on a model whose weights are stored, so that compiling and saving follow it."""
    setattr(model, RECIPE, recipe)
    digest = recipe_digest(recipe)
    for module in model.modules():
        vars(module).pop(SKIPPED, None)
        vars(module)[RECIPE_DIGEST] = digest
    for tie in ties(model).values():
        weight, layers = model.get_parameter(tie[0]), list(map(layer_of, tie))
        # A checkpoint's recipe comes without its calibration, so what that left in float must stay so.
        is_left = weight.dim() > 2 and not contents_of(weight) and needed_settings(recipe, layers[0])
        if is_skipped(recipe, layers) or (is_left and recipe.calibration is None):
            for owner, _, member in (name.rpartition(".") for name in tie):
                vars(model.get_submodule(owner)).setdefault(SKIPPED, set()).add(member)
    for listener in LISTENERS:
        listener(model, recipe)
