"""Turns a command's MODEL into a model and the inputs to call it with."""

import copy
import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass import QuantizedTensor, Recipe
from quantpass.batches import Batch, as_batch
from quantpass.errors import ModelError, OptionError
from quantpass.tools.samples import Texts

_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_CONTRACT = "A factory takes no arguments, and returns (model, inputs). inputs is a tensor, a tuple or a dict."


@dataclasses.dataclass(frozen=True)
class Request:
    """What the command line says about the model and its input."""

    model: str
    batch: int | None = None
    tokens: int | None = None
    texts: Texts = dataclasses.field(default_factory=Texts)
    images: Sequence[Path] = ()
    head: bool = True
    dtype: torch.dtype | None = None
    device: str = "cpu"


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: list[Batch]
    predicts_tokens: bool = False
    padded: Batch | None = None  # a batch of texts of unequal lengths, which are pairs if the model takes those

    def float_model(self) -> nn.Module:
        """The model itself, or for stored weights a copy with their dequantized values."""
        if not is_stored(self.model):
            return self.model
        floats: dict[int, Any] = {
            id(weight): nn.Parameter(weight.dequantize().contiguous())
            for weight in self.model.parameters()
            if isinstance(weight, QuantizedTensor)
        }
        return copy.deepcopy(self.model, floats)

    def unmasked(self) -> "Workload":
        """With the ids or the pixels alone, which is all that the benchmarks give every runtime."""
        dropped = ("attention_mask", "token_type_ids")
        kept = [
            Batch(args, {name: v for name, v in kwargs.items() if name not in dropped}) for args, kwargs in self.batches
        ]
        return dataclasses.replace(self, batches=kept)

    @property
    def input_shape(self) -> str:
        tensors = [leaf for leaf in pytree.tree_leaves(self.batches[0]) if isinstance(leaf, Tensor)]
        return " x ".join(map(str, tensors[0].shape)) if tensors else "no tensor"


def is_stored(model: nn.Module) -> bool:
    return any(isinstance(weight, QuantizedTensor) for weight in model.parameters())


def check_recipe_applies(model: nn.Module, recipe: Recipe) -> None:
    schemes = {str(weight.scheme) for weight in model.parameters() if isinstance(weight, QuantizedTensor)}
    if schemes and recipe != Recipe():
        raise OptionError("This model is already quantized. Drop the recipe options, or start from the float model.")
    if schemes:
        print(f"Its weights are already stored, and stay so: {'; '.join(sorted(schemes))}", file=sys.stderr)


def is_factory(name: str) -> bool:
    return _FACTORY.fullmatch(name) is not None and not Path(name).exists()


def load_workload(request: Request) -> Workload:
    if is_factory(request.model):
        workload = _from_factory(request)
        workload.model.to(dtype=request.dtype)  # transformers casts its own, and keeps some parts in fp32.
    else:
        from quantpass.tools.hub_inputs import from_hub

        workload = from_hub(request)

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(request.device, request.dtype if tensor.is_floating_point() else None)

    workload.model.eval().to(request.device)
    batches, padded = pytree.tree_map_only(Tensor, placed, (workload.batches, workload.padded))
    return dataclasses.replace(workload, batches=batches, padded=padded)


def _from_factory(request: Request) -> Workload:
    if request.batch or request.tokens or request.texts != Texts() or request.images or not request.head:
        raise ModelError("A factory makes its own inputs. Drop --batch, --tokens, --text, --image and --no-head.")
    module_name, name = request.model.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ModelError(f"Cannot import {module_name}: {error}. Install it, or run from its folder.") from error
    if not callable(factory := getattr(module, name, None)):
        raise ModelError(f"{module_name} has no function {name}. {_CONTRACT}")
    made = factory()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ModelError(f"{request.model} returned a {type(made).__name__}. {_CONTRACT}")
    return Workload(made[0], [as_batch(made[1])])
