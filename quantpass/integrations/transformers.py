"""After this import, transformers' `from_pretrained` and `save_pretrained` know our weights."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantpass import stored
from quantpass.checkpoints import native
from quantpass.checkpoints.contents import model_tensors
from quantpass.checkpoints.loading import match_tensors
from quantpass.choices import Choice
from quantpass.core.numerics import is_finite
from quantpass.errors import CheckpointError, OptionError
from quantpass.integrations.shared import RecipeConfig, flat_state, guard_saving, leave_the_files, opened
from quantpass.model.libraries import lacking_from_body
from quantpass.model.members import assign, ties
from quantpass.model.planning import plan_model
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor, from_float

__all__ = ["QuantpassConfig"]


@register_quantization_config(native.KEY)
class QuantpassConfig(RecipeConfig, QuantizationConfigMixin):
    __doc__ = RecipeConfig.__doc__


class _Quantize(ConversionOps):
    """Quantizes each weight as it arrives, so that the float model is never whole in memory."""

    def __init__(self, choices: dict[str, Choice]) -> None:
        self.choices = choices

    def convert(self, tensors: dict[str, Any], model: Any = None, **context: Any) -> dict[str, Tensor]:
        results = {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in tensors.items()}
        for name, tensor in results.items():
            # A weight that cannot be quantized stays as it is, and is reported once loading has ended.
            if name in self.choices and tensor.shape == model.get_parameter(name).shape and is_finite(tensor):
                results[name] = nn.Parameter(from_float(tensor, self.choices[name]), requires_grad=False)
        return results


@register_quantizer(native.KEY)
class _Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: QuantpassConfig, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self.choices: dict[str, Choice] = {}
        self.weights: dict[str, Tensor] = {}

    def is_serializable(self, *args: Any, **settings: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **settings: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise OptionError(
                "Quantized weights cannot be offloaded through device_map. Load them on the CPU, then call "
                "quantpass.offload."
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **settings: Any) -> None:
        if not self.pre_quantized:
            # transformers ties weights only after loading them.
            self.choices = plan_model(model, self.quantization_config.recipe, tied=model.all_tied_weights_keys)
            self.shapes = {name: model.get_parameter(name).shape for name in self.choices}
            return
        # transformers loads the float tensors, and puts the codes in place as they are on disk.
        with torch.device("cpu"):  # The model is being built under the meta device.
            (self.shards, checkpoint), own = opened(checkpoint_files), model_tensors(model)
            prefix = f"{model.base_model_prefix}."
            checkpoint.tensors = {
                next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in own.tensors), name): tensor
                for name, tensor in checkpoint.tensors.items()
            }
            found = match_tensors(own, checkpoint, self.shards, strict=False)
        self.weights = {name: tensor for name, tensor in found.items() if isinstance(tensor, QuantizedTensor)}
        # transformers would only warn, and make up values.
        for name in lacking_from_body(
            model, lambda name: name not in found and name not in model.all_tied_weights_keys
        ):
            raise CheckpointError(f"The checkpoint lacks {name}. Load it with its own config.")
        ours = [rf"\.({'|'.join(native.PARTS)})$", *(rf"{re.escape(name)}$" for name in checkpoint.transient)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def param_needs_quantization(self, model: Any, name: str, **settings: Any) -> bool:
        return name in self.weights or name in self.choices

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self.choices)

    def _process_model_after_weight_loading(self, model: Any, **settings: Any) -> None:
        if not self.pre_quantized:
            for name, shape in self.shapes.items():  # transformers leaves this check to quantizers.
                if model.get_parameter(name).shape != shape:
                    raise CheckpointError(f"{name} in the checkpoint is not {list(shape)}, as its config says.")
            stored.quantize_(model, self.quantization_config.recipe)  # weights that the checkpoint lacked
            return
        made: dict[int, Tensor] = {}
        dtypes = model._get_dtype_plan(model.config.dtype)
        # transformers has tied a head that the checkpoint lacks to the bare codes of its embedding.
        tied = {
            name: [each for each in tie if each not in self.weights] for tie in ties(model).values() for name in tie
        }
        for name, weight in self.weights.items():
            if id(weight) not in made:
                dtype = next((kept for key, kept in dtypes.items() if re.search(key, name)), model.config.dtype)
                placed = self.shards.in_own_memory(weight).to(model.get_parameter(name).device, dtype)
                made[id(weight)] = nn.Parameter(placed, requires_grad=False)
            assign(model, [name, *tied[name]], made[id(weight)])
        leave_the_files(model, self.shards)
        self.weights = {}
        del self.shards
        stored.adopt(model, self.quantization_config.recipe)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        model._weight_conversions = []  # Our description uses the model's own names, so none may be changed.
        return flat_state(model)


def _attach(model: nn.Module, recipe: Recipe) -> None:
    """Makes `save_pretrained` work after `quantize_` and `load` too."""
    if isinstance(model, PreTrainedModel):
        model.config.quantization_config = QuantpassConfig(recipe)
        model.hf_quantizer = _Quantizer(model.config.quantization_config)


stored.LISTENERS.append(_attach)
guard_saving(PreTrainedModel, _attach)
