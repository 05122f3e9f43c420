"""`quantize_`: replaces a model's float weights by quantized ones."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quantpass import names
from quantpass.choices import Choice, choose, ties
from quantpass.errors import ModelError, ShardingError, WeightError
from quantpass.recipe import Recipe, as_recipe, is_calibrated, recipe_digest, scheme_for
from quantpass.sharding import fsdp, placing
from quantpass.sharding.ranks import together
from quantpass.staging.tensor import OffloadedTensor
from quantpass.tensor import Contents, QuantizedTensor, is_finite

Model = TypeVar("Model", bound=nn.Module)

# The attribute in which a model keeps the recipe that it was quantized with.
RECIPE = "_quantpass_recipe"
# An integration adds a function here, to be told of each model that gets stored weights.
LISTENERS: list[Callable[[nn.Module, Recipe], None]] = []


def quantize_(model: Model, recipe: Recipe | None = None, example_inputs: Any = None) -> Model:
    """Replaces the weights of linear layers and embeddings by `QuantizedTensor`s, and returns the model.

    It works on each weight's own device, one weight at a time. Given `example_inputs` (a tensor, a
    tuple of arguments or a dict of keywords), it also finds the matrices that other modules use as layers.
    A weight on the meta device is quantized when it gets its values. Call it on every rank of a sharded model.
    """
    root = as_module(model, "quantize_")
    fsdp.refuse_part(root, "quantize_")
    mesh = fsdp.mesh_of(root)
    with together(mesh) as claims:
        recipe = as_recipe(recipe)
        if example_inputs is not None:
            fsdp.refuse_sharded(root, "To use example_inputs, call quantize_ before it.")
        choices = choose(root, recipe, example_inputs)
        _check(root, choices, defers=True)
        claims[fsdp.OTHER_RECIPES] = recipe_digest(recipe), [(name, root.get_parameter(name).shape) for name in choices]
    _replace(root, choices)
    adopt(root, recipe)
    fsdp.refresh(root)
    for module in root.modules():
        if any(map(deferred, module.parameters(recurse=False))):
            module.register_load_state_dict_pre_hook(_quantize_arrivals)
    return model


def store(root: nn.Module, choices: Mapping[str, Choice]) -> None:
    """Checks every weight before it changes any."""
    _check(root, choices, defers=False)
    _replace(root, choices)


def _check(root: nn.Module, choices: Mapping[str, Choice], defers: bool) -> None:
    for name, choice in choices.items():
        weight = root.get_parameter(name)
        if choice.scheme is None or (defers and weight.is_meta and not contents_of(weight)):
            continue
        if fsdp.is_sharded(weight) and fsdp.is_managed(root.get_submodule(name.rpartition(".")[0])):
            placing.check_placement(name, weight)
            if not contents_of(weight):
                check_finite(name, fsdp.local(weight))
                continue
        check_weight(name, weight, choice)


def _replace(root: nn.Module, choices: Mapping[str, Choice]) -> None:
    """A plain weight is given up at once. Shards wait, since their statistics are checked only when gathered."""
    shards = []
    for name, *others in ties(root).values():
        choice, weight = choices.get(name, Choice(None, False)), root.get_parameter(name)
        if choice.scheme is None or contents_of(weight):
            continue
        with torch.inference_mode(False), torch.no_grad():
            if not fsdp.is_sharded(weight):
                whole = choice.defer(name, weight) if weight.is_meta else choice.apply(name, weight)
                assign(root, [name, *others], nn.Parameter(whole, requires_grad=False))
                continue
            blank, floats = choice.defer(name, weight), fsdp.local(weight)
            part = (
                placing.sharded(blank, weight) if weight.is_meta else placing.quantized(floats, blank._contents, weight)
            )
            shards.append(([name, *others], nn.Parameter(part, requires_grad=False)))
    for tie, parameter in shards:
        assign(root, tie, parameter)


def contents_of(weight: Tensor) -> Contents | None:
    """Of a quantized weight, sharded or not. It is None for a float one."""
    weight = fsdp.local(weight)
    return weight._contents if isinstance(weight, QuantizedTensor) else getattr(weight, "rest", None)


def deferred(weight: Tensor) -> Callable[[Tensor], QuantizedTensor] | None:
    return held.deferred if (held := contents_of(weight)) else None


def _quantize_arrivals(module: nn.Module, state: dict[str, Any], prefix: str, settings: Any, *rest: Any) -> None:
    """With assign=True, `load_state_dict` would put the floats in a deferred weight's place."""
    for name, weight in module.named_parameters(recurse=False) if settings.get("assign_to_params_buffers") else ():
        floats: Any = state.get(prefix + name)
        if (apply := deferred(weight)) and type(floats) in (Tensor, nn.Parameter):
            check_finite(prefix + name, floats)
            state[prefix + name] = apply(floats)
        elif apply and fsdp.is_sharded(floats) and not contents_of(floats):
            raise ShardingError(f"load_state_dict cannot quantize the shards of {prefix + name}. Use quantpass.load.")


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
    if any(map(_is_on_diffusers_disk, model.modules())):
        raise WeightError(
            f"diffusers has moved this model's weights to offload_to_disk_path, and left blanks. Call {caller} first."
        )
    return model


def _is_on_diffusers_disk(module: nn.Module) -> bool:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks.values())


def assign(model: nn.Module, tie: list[str], tensor: Tensor) -> None:
    for name in tie:
        owner, _, member = name.rpartition(".")
        setattr(model.get_submodule(owner), member, tensor)


def check_weight(name: str, weight: Tensor, choice: Choice) -> None:
    if held := contents_of(weight):
        wanted = choice.statistics.input.pre_scale if choice.statistics and not held.deferred else None
        has_it = wanted is None or (
            held.parts.pre_scale is not None and torch.equal(held.parts.pre_scale.cpu(), wanted)
        )
        if held.scheme != choice.scheme or not has_it:
            raise WeightError(
                f"{name} is already stored as {held.scheme}, and quantizing twice would add the errors. "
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
    digest = recipe_digest(recipe)
    for module in model.modules():
        vars(module).pop(names.SKIPPED, None)
        vars(module)[fsdp.RECIPE_DIGEST] = digest
    for tie in ties(model).values():
        layers = [names.layer_of(name) for name in tie]
        is_unjudged = model.get_parameter(tie[0]).dim() > 2 and is_calibrated(recipe, layers[0])
        if is_unjudged or any(scheme_for(recipe, layer) is None for layer in layers):
            for owner, _, member in (name.rpartition(".") for name in tie):
                vars(model.get_submodule(owner)).setdefault(names.SKIPPED, set()).add(member)
    for listener in LISTENERS:
        listener(model, recipe)
