"""Picks the parts of a model that do the work."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from quantpass.core.libraries import is_conv1d


def parts_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks and the linear layers outside them. A model with no repeated block is one part."""
    found = list(dict.fromkeys(_parts(model, set(getattr(model, "_repeated_blocks", None) or ()))))
    return [model] if all(map(is_linear, found)) else found


def is_linear(module: nn.Module) -> bool:
    """Whether a module's `forward` is one matmul by its weight."""
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def kind_of(module: nn.Module) -> Any:
    """Equal for modules that can share a graph."""
    return type(module), tuple((name, weight.shape) for name, weight in module.named_parameters())


def _parts(module: nn.Module, declared: set[str]) -> Iterator[nn.Module]:
    """`declared` has the classes that a library names as its blocks."""
    # nn.TransformerEncoder gives its layers nested tensors, unless it is compiled itself.
    if is_linear(module) or type(module).__name__ in declared or isinstance(module, nn.TransformerEncoder):
        yield module
    elif not isinstance(module, nn.MultiheadAttention):  # It never calls its `out_proj`.
        repeated = set() if declared else _repeated(module)
        for child in module.children():
            yield from [child] if child in repeated else _parts(child, declared)


def _repeated(container: nn.Module) -> set[nn.Module]:
    """The members of a list that are blocks: those of a class of which two are alike."""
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
