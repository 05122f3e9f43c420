"""What the transformers and diffusers integrations have in common."""

import enum
import json
from typing import Any

from torch import Tensor, nn

from quantpass.checkpoints import native
from quantpass.checkpoints.saving import checked_tensors, unshared
from quantpass.errors import OptionError
from quantpass.recipe import Recipe, as_recipe
from quantpass.sharding.fsdp import refuse_sharded
from quantpass.stored import RECIPE, as_module


class Method(enum.StrEnum):
    """Both libraries expect `quant_method` to be a string with a `.value`."""

    QUANTPASS = native.KEY


class RecipeConfig:
    """`quantization_config=QuantpassConfig(recipe)` quantizes a model while it loads."""

    def __init__(self, recipe: Recipe | str | None = None, **ignored: Any) -> None:
        # In config.json the recipe is text, because the libraries sort keys, and overrides are ordered.
        self.recipe = Recipe(**json.loads(recipe)) if isinstance(recipe, str) else as_recipe(recipe)
        self.quant_method = Method.QUANTPASS
        if unknown := set(ignored) - {"quant_method"}:
            raise OptionError(
                f"QuantpassConfig got {', '.join(sorted(unknown))}. Put settings in a Recipe, and pass that."
            )

    def to_dict(self) -> dict[str, Any]:
        return native.quantization_config(self.recipe)

    to_diff_dict = to_dict


def flat_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata for `save_pretrained` to write."""
    refuse_sharded(model, "Save it with quantpass.save, on every rank.")
    checkpoint = checked_tensors(as_module(model, "save_pretrained"), getattr(model, RECIPE, None))
    return dict(unshared(native.flatten(checkpoint, {}))), native.describe(checkpoint, {})
