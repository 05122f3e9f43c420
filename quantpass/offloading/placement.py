"""Divides a model's tensors between the device and their offloaded home, within a budget."""

import collections
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.core import numerics
from quantpass.core.sizes import parse_size
from quantpass.errors import OffloadError, OptionError
from quantpass.offloading.experts import ExpertCache
from quantpass.offloading.ledger import ALIGNMENT, aligned
from quantpass.offloading.sources import File, Pages
from quantpass.offloading.stager import TRANSPORTS, Record, Stager
from quantpass.offloading.tensor import OffloadedTensor, in_memory, offload_record
from quantpass.plan import is_adapter
from quantpass.tensor import QuantizedTensor, is_stored_stack

# Where a tensor's bytes already lie in a file, if they do.
Locate = Callable[[Tensor], tuple[File, int] | None]


class Placement:
    """Gives each of a model's tensors its offloaded form, or moves it to the device."""

    def __init__(self, tensors: dict[str, Tensor], budget: int | str, device: Any, folder: Any, locate: Locate) -> None:
        """Each call takes its tensor out of `tensors`."""
        self.tensors, self.locate = tensors, locate
        limit, device = parse_size(budget), _compute_device(device, tensors)
        moving = {name: data for name, tensor in tensors.items() if (data := _moving_part(name, tensor)) is not None}
        kept = sum(_kept_bytes(tensor, name in moving) for name, tensor in tensors.items())
        self.moving, self.stacks = (
            set(moving),
            {name: len(tensors[name]) for name in moving if is_stored_stack(tensors[name])},
        )
        dense = {name: data for name, data in moving.items() if name not in self.stacks}
        experts: collections.Counter[int] = collections.Counter()
        for name, count in self.stacks.items():
            experts[aligned(moving[name].nbytes // count)] += count
        _check_budget(
            limit, kept, sum(experts), {name: (tensors[name], aligned(data.nbytes)) for name, data in dense.items()}
        )
        to_copy = [aligned(data.nbytes) for data in moving.values() if locate(data) is None]
        scratch = None if folder is None else File.scratch(Path(folder))
        self.target = scratch or (Pages(sum(to_copy)) if to_copy else None)
        # More memory than the weights take would stay unused. Compiling adds codes to float weights.
        needed = sum(aligned(data.nbytes) * (1 if data.itemsize == 1 else 2) for data in dense.values())
        on_disk = scratch is not None or len(to_copy) < len(moving)
        # Every step reads the other weights, so they come before any expert. They are placed down from the end.
        capacity = min((limit - kept - sum(experts)) // ALIGNMENT * ALIGNMENT, needed)
        self.stager = Stager(device, limit, kept, capacity, scratch, on_disk)
        if experts:
            transport = functools.partial(TRANSPORTS[device.type], device=device)
            self.stager.experts = ExpertCache(experts, limit - kept - capacity, transport)

    def __call__(self, name: str) -> Tensor:
        tensor = self.tensors.pop(name)
        result: Tensor
        if name not in self.moving:
            result = self._resident(tensor)
        elif isinstance(tensor, QuantizedTensor):
            codes = tensor.codes
            result = tensor.with_parts(
                tensor.parts.each(
                    lambda p: self._offloaded(p, self.stacks.get(name, 0)) if p is codes else self._resident(p)
                )
            )
        else:
            result = self._offloaded(tensor)
        return nn.Parameter(result, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else result

    def _resident(self, tensor: Tensor) -> Tensor:
        """The tensor on the device. One that is mapped from a file is copied, so that the mapping can close."""
        return tensor.detach().to(self.stager.device, copy=self.locate(tensor) is not None)

    def _offloaded(self, tensor: Tensor, experts: int = 0) -> OffloadedTensor:
        if (found := self.locate(tensor)) is None:
            record = self.stager.keep(in_memory(tensor), self.target)
        else:
            record = Record(self.stager, *found, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        record.experts = experts
        return OffloadedTensor.of(record)


def _compute_device(given: Any, tensors: Mapping[str, Tensor]) -> torch.device:
    own = [tensor.device for tensor in tensors.values() if tensor.is_cuda or offload_record(tensor)]
    default = own[0] if own else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(default if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device={given!r} is not a device. Use 'cpu' or 'cuda'.") from error
    if device.type not in TRANSPORTS:
        raise OptionError(f"Offloaded weights cannot be staged on {device}. Use device='cpu' or 'cuda'.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise OptionError("torch sees no CUDA GPU. Use device='cpu' with a folder, to offload to disk.")
    return torch.empty(0, device=device).device


def _moving_part(name: str, tensor: Tensor) -> Tensor | None:
    """What is offloaded of a tensor. Vectors are too small to be worth a copy, and adapters must stay writable."""
    if not isinstance(tensor, nn.Parameter) or tensor.dim() < 2 or not tensor.numel() or is_adapter(name):
        return None
    if isinstance(tensor, QuantizedTensor):
        return tensor.codes
    is_plain = type(tensor) in (nn.Parameter, OffloadedTensor) and tensor.layout == torch.strided
    return tensor if is_plain else None


def _kept_bytes(tensor: Tensor, moves: bool) -> int:
    if not isinstance(tensor, nn.Parameter):
        return 0
    if isinstance(tensor, QuantizedTensor):
        folded = (
            0 if tensor.pre_scale is None else 2 * tensor.pre_scale.nbytes
        )  # a folded copy of a norm's gain and bias
        return folded + sum(part.nbytes for part in tensor.parts[moves:] if part is not None)
    if not moves:
        return tensor.nbytes
    # The scales, pre-scale and mean that compiling would give a float weight.
    if tensor.dim() > 2:
        return 4 * len(tensor) * (max(tensor.shape[1:]) if min(tensor.shape[1:]) >= numerics.BLOCK else 3)
    return 4 * (max(tensor.shape) + 2 * min(tensor.shape))


def _check_budget(budget: int, kept: int, experts: int, weights: Mapping[str, tuple[Tensor, int]]) -> None:
    """A gated layer is one launch that reads two neighbours of one shape, so any such pair must fit."""
    needs, previous = {"": 0}, ""
    seen: dict[Any, str] = {}
    for name, (tensor, size) in weights.items():
        if tensor.dim() == 2 and not isinstance(tensor, QuantizedTensor):  # Padded codes can outgrow narrow floats.
            size = max(size, aligned(max(tensor.shape) * numerics.padded(min(tensor.shape))))
        parent = name.rsplit(".", 2)[0] if name.count(".") > 1 else ""
        partner = seen.setdefault((parent, tensor.shape), name)
        partner = previous if previous and weights[previous][0].shape == tensor.shape else partner
        is_pair, previous = partner != name and tensor.dim() == 2, name
        needs[f"{partner} with {name}" if is_pair else name] = size * (1 + is_pair)
    largest = max(needs, key=needs.__getitem__)
    if budget < (least := kept + experts + needs[largest]):
        raise OffloadError(
            f"The budget of {budget} bytes is too small. The minimum is {least} bytes: "
            f"{needs[largest]} for the largest layer ({largest or 'none'}), and {kept} for the vectors that stay "
            "on the device." + f" One expert of each size takes {experts}." * bool(experts)
        )
