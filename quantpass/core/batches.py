"""The inputs of one call of a model, and its output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from quantpass.errors import CalibrationError, ModelError


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_batch(given: Any) -> Batch:
    """A batch from a tensor, a tuple or list of arguments, or a dict of keywords."""
    if isinstance(given, Batch):
        return given
    if isinstance(given, Mapping):
        return Batch((), dict(given))
    return Batch(tuple(given) if isinstance(given, tuple | list) else (given,), {})


def each_batch(batches: Any) -> Iterator[Batch]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise CalibrationError(f"batches is a {type(batches).__name__}. Give a list of batches, such as [inputs].")
    return map(as_batch, batches)


def first_output(model: Callable[..., Any], batch: Batch) -> Tensor:
    """Calls the model, and returns its first float output other than a loss. Models are compared by this."""
    outputs = pytree.tree_leaves(model(*batch.args, **batch.kwargs))
    floats = [leaf for leaf in outputs if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not floats:
        raise ModelError("The model returned no float tensor to compare. Wrap it in a module that returns one.")
    return next((tensor for tensor in floats if tensor.dim()), floats[0])
