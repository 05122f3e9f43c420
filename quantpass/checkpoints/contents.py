"""A checkpoint's contents, whichever tool wrote it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantpass.core import formats, numerics
from quantpass.core.numerics import is_finite
from quantpass.errors import CheckpointError
from quantpass.recipe import Recipe, Scheme
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents

# What Python and torch raise for a description that has the wrong structure.
DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


@dataclasses.dataclass
class Checkpoint:
    tensors: dict[str, Tensor]  # A tied weight is one object under each of its names.
    recipe: Recipe | None = None
    transient: frozenset[str] = frozenset()  # the non-persistent buffers among the tensors
    # The names that are as the model has them in memory. The others are its library's names on disk. None means all.
    as_in_memory: frozenset[str] | None = None
    has_a_row_for_each_output: bool = False  # even where the model's weight has a column for each


def dtype_name(dtype: torch.dtype) -> str:
    """As configs and our shards spell it."""
    return str(dtype).removeprefix("torch.")


def model_tensors(model: nn.Module, state: Mapping[str, Any] | None = None) -> Checkpoint:
    """The model's own tensors, or those of a state dict for it. Tied ones are one object."""
    own = model.state_dict(keep_vars=True)
    tensors: dict[str, Any] = dict(own if state is None else state)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise CheckpointError(
                f"{name} is a {type(tensor).__name__}. Safetensors holds only tensors; use torch.save."
            )
    for name, first, _ in distinct(own) if state is not None else ():  # A state dict has an object for each name.
        if name != first and {name, first} <= tensors.keys() and torch.equal(tensors[name], tensors[first]):
            tensors[name] = tensors[first]
    buffers = model.named_buffers(remove_duplicate=False)
    transient = {name: buffer for name, buffer in buffers if name not in own and name not in tensors}
    return Checkpoint(tensors | transient, transient=frozenset(transient))


def distinct(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
    """Each name, the first name of its tensor, and the tensor."""
    first: dict[int, str] = {}
    for name, tensor in tensors.items():
        yield name, first.setdefault(id(tensor), name), tensor


def checked_weight(name: str, contents: Contents, dtype: torch.dtype) -> QuantizedTensor:
    """Kernels trust these sizes, so a file's parts must be checked against each other first."""
    codes, scales, pre_scale, mean, input_scale, order = contents.parts
    n = codes.shape[0] if codes.dim() else 0
    expected = {"scales": (scales, n), "pre_scale": (pre_scale, contents.k), "mean": (mean, contents.k)}
    if (
        codes.dtype != contents.scheme.format.element
        or codes.shape != (n, contents.scheme.format.width(numerics.padded(contents.k)))
        or not codes.numel()
    ):
        raise CheckpointError(
            f"The codes of {name} are {codes.dtype} {list(codes.shape)}, which does not fit its shape."
        )
    for part, (vector, size) in (expected | {"input_scale": (input_scale, 1)}).items():
        if vector is not None and (vector.dtype, vector.shape) != (torch.float32, (size,)):
            raise CheckpointError(f"The {part} of {name} is {vector.dtype} {list(vector.shape)}, not {size} floats.")
        if vector is not None and not is_finite(vector):
            raise CheckpointError(f"The {part} of {name} holds NaN or infinity. Quantize the float model again.")
    if (contents.scheme.activations == "static") != (input_scale is not None):
        raise CheckpointError(
            f"{name} has {contents.scheme.activations} activations, which its input scale contradicts."
        )
    if order is not None and (
        pre_scale is not None
        or not contents.layout.is_matrix
        or order.dtype != torch.int32
        or not torch.equal(order.sort().values, torch.arange(contents.k))
    ):
        raise CheckpointError(f"The order of {name} does not list each of its {contents.k} inputs once. Save it again.")
    if contents.scheme.format.rows is None and contents.scheme.activations != "float":
        raise CheckpointError(f"{name} is {contents.scheme}, and such codes are always weight-only. Save it again.")
    contents.parts = contents.parts._replace(codes=codes.view(contents.scheme.format.storage))
    return QuantizedTensor(contents, dtype)


def as_scales(name: str, scales: Tensor, are_exponents: bool = False) -> Tensor:
    """In fp32. `are_exponents` says that the config calls for E8M0, which a file may hold as bytes."""
    if are_exponents and scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise CheckpointError(
            f"The scales of {name} are {scales.dtype}, and the config does not say what those stand for. "
            "Copy the folder again, with the config that the tool wrote."
        )
    return scales.float()


def foreign_weight(
    name: str, codes: Tensor, scales: Tensor, activations: tuple[str, str], dtype: torch.dtype, **extras: Tensor | None
) -> QuantizedTensor:
    """Another tool's unrotated [N, K] codes, with one scale or one for each row."""
    if codes.dim() != 2 or scales.numel() not in (1, len(codes)):
        raise CheckpointError(
            f"{name} has codes {list(codes.shape)} and scales {list(scales.shape)}. Only matrices with one scale, "
            "or one for each row, can be read. Quantize the float model with quantize_ instead."
        )
    if (kind := next((each.name for each in (formats.INT8, formats.FP8) if each.element == codes.dtype), None)) is None:
        raise CheckpointError(f"The codes of {name} are {codes.dtype}. Only int8 and FP8 (e4m3) can be read.")
    n, k = codes.shape
    vectors = {key: as_scales(name, vector).flatten() for key, vector in extras.items() if vector is not None}
    codes = (
        codes if k == numerics.padded(k) else F.pad(codes.view(torch.uint8), (0, -k % numerics.BLOCK)).view(codes.dtype)
    )
    parts = numerics.QuantizedWeight(codes, as_scales(name, scales).flatten().expand(n).contiguous(), **vectors)
    scheme = Scheme(kind, activations[0], "row" if scales.numel() == n else "tensor", activations[1], rotate=False)
    return checked_weight(name, Contents(parts, k, scheme), dtype)
