"""Recognises classes of transformers and diffusers, without importing either."""

from collections.abc import Callable
from typing import Any

from torch import nn


def is_from(value: object, library: str, base: str) -> bool:
    """Whether a value is an instance of that library's class."""
    return derives_from(type(value), library, base)


def derives_from(kind: type, library: str, base: str) -> bool:
    return any(each.__name__ == base and each.__module__.startswith(library) for each in kind.__mro__)


def lacking(model: Any, is_missing: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """The missing parameters that a transformers model needs: those of its body, and those of its head.

    A pooler counts as part of a head, if there is one. Speech models use `masked_spec_embed` only in training.
    """
    body = {id(weight) for name, weight in model.base_model.named_parameters() if "pooler" not in name}
    missing = [name for name, _ in model.named_parameters() if is_missing(name) and "masked_spec_embed" not in name]
    of_body = [name for name in missing if id(model.get_parameter(name)) in body]
    return of_body, [name for name in missing if name not in of_body and model is not model.base_model]


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is not a convolution. It is a linear layer whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D"


def is_experts(module: nn.Module) -> bool:
    """Whether it holds stacks of experts, with the attributes that transformers gives all such modules."""
    return isinstance(vars(module).get("is_transposed"), bool) and "has_gate" in vars(module)


def is_on_diffusers_disk(module: nn.Module) -> bool:
    """Whether diffusers' group offload has written the module's weights to disk, and left blanks in their place."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks.values())
