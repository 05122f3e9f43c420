"""Picks the modules of a model that are compiled, each as one part."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.core.libraries import is_conv1d
from quantpass.plan import Weight, plan_weight
from quantpass.recipe import Recipe

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def parts_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, the convolutional networks, and the linear layers outside those.

    A model with no block is one part. A model that is a convolutional network is one part too, and also has parts
    within it, for methods that do not go through its `forward`.
    """
    declared = set(getattr(model, "_repeated_blocks", None) or ())
    found = list(dict.fromkeys([model] if _is_whole(model, declared) else _parts_within(model, declared)))
    if all(map(is_layer, found)):
        return [model]
    return [model, *found] if _is_convolutional(model, declared) else found


def is_layer(module: nn.Module) -> bool:
    return is_linear(module) or type(module).forward in (each.forward for each in _CONVOLUTIONS)


def is_linear(module: nn.Module) -> bool:
    """Whether a module's `forward` is one matmul by its weight."""
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def kind_of(module: nn.Module) -> Any:
    """A key that is equal for modules that can share a graph: the class, and the parameters' names and shapes."""
    return type(module), tuple((name, weight.shape) for name, weight in module.named_parameters())


def _parts(module: nn.Module, declared: set[str]) -> Iterator[nn.Module]:
    """`declared` has the names of the classes that the model lists in `_repeated_blocks`."""
    if _is_whole(module, declared) or _is_convolutional(module, declared):
        yield module
    else:
        yield from _parts_within(module, declared)


def _parts_within(module: nn.Module, declared: set[str]) -> Iterator[nn.Module]:
    if not isinstance(module, nn.MultiheadAttention):  # It never calls its `out_proj`.
        repeated = set() if declared else _repeated(module)
        for child in module.children():
            yield from [child] if child in repeated else _parts(child, declared)


def _is_whole(module: nn.Module, declared: set[str]) -> bool:
    # nn.TransformerEncoder gives its layers nested tensors, unless it is compiled itself.
    return is_linear(module) or type(module).__name__ in declared or isinstance(module, nn.TransformerEncoder)


def _is_convolutional(module: nn.Module, declared: set[str]) -> bool:
    """Whether at least two thirds of its weights are filters, some of which could be quantized."""
    layers = [each for each in module.modules() if isinstance(each, _CONVOLUTIONS) and not _takes_patches(each)]
    if not layers or type(module).forward is nn.Module.forward:
        return False
    if any(type(each).__name__ in declared for each in module.modules()):
        return False
    weights = [weight.shape for weight in module.parameters() if weight.dim() >= 2]
    is_mostly_filters = 3 * sum(shape.numel() for shape in weights if len(shape) > 2) >= 2 * sum(
        map(math.prod, weights)
    )
    return is_mostly_filters and any(may_gain(_filters(each), torch.float32, each.groups) for each in layers)


def _takes_patches(layer: Any) -> bool:
    return layer.kernel_size == layer.stride and math.prod(layer.stride) > 1


def _filters(layer: Any) -> torch.Size:
    return torch.Size([layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size])


def may_gain(shape: torch.Size, dtype: torch.dtype, groups: int) -> bool:
    """Whether the default recipe would quantize some use of such a weight. `groups` is 0 except for a convolution."""
    if not groups and len(shape) != 2:
        return True
    layouts = [WeightLayout.FILTERS] if groups else MATRICES
    described = (Weight.of(["weight"], ["weight"], shape, dtype, layout, max(groups, 1)) for layout in layouts)
    return any(plan_weight(Recipe(), each).scheme for each in described)


def _repeated(container: nn.Module) -> set[nn.Module]:
    """The container's blocks: the members of each class that has at least two members with the same shapes."""
    if not isinstance(container, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        return set()
    candidates = [
        child
        for child in container.children()
        if type(child).forward is not nn.Module.forward
        and not isinstance(child, nn.Embedding)
        and any(weight.dim() >= 2 for weight in child.parameters())
    ]
    kinds = list(map(kind_of, candidates))
    classes = {type(child) for child, kind in zip(candidates, kinds, strict=True) if kinds.count(kind) > 1}
    return {child for child in candidates if type(child) in classes}
