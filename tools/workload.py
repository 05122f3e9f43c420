"""A command's model, and the inputs to call it with."""

import copy
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass import QuantizedTensor, Recipe
from quantpass.choices import CODES_ITS_CACHE
from quantpass.compiler.in_place.caches import check_has_cache
from quantpass.core.batches import Batch
from quantpass.errors import OptionError
from quantpass.tools.samples import Texts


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
    if schemes and recipe != Recipe(kv_cache=recipe.kv_cache):
        raise OptionError("This model is already quantized. Drop the recipe options, or start from the float model.")
    if schemes:
        print(f"Its weights are already stored, and stay so: {'; '.join(sorted(schemes))}", file=sys.stderr)


def use_recipes_cache(model: nn.Module, recipe: Recipe) -> bool:
    """Gives the model an int8 cache if the recipe asks for one, and says whether it now has one."""
    if recipe.kv_cache:
        from quantpass.integrations import kv_cache  # It needs transformers.

        check_has_cache(model, recipe)
        kv_cache.follow(model, recipe)
    return any(CODES_ITS_CACHE in vars(module) for module in model.modules())
