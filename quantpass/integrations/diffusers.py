"""After this import, diffusers' `from_pretrained`, `save_pretrained` and disk offload know our weights."""

from collections.abc import Sequence
from typing import Any

from diffusers import ModelMixin
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from quantpass import stored
from quantpass.checkpoints import native
from quantpass.checkpoints.contents import Checkpoint, model_tensors
from quantpass.checkpoints.loading import match_tensors
from quantpass.choices import Choice
from quantpass.errors import OptionError
from quantpass.integrations import group_offload
from quantpass.integrations.shared import RecipeConfig, flat_state, guard_saving, leave_the_files, opened
from quantpass.model.members import assign, ties
from quantpass.model.planning import plan_model
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor, from_float

__all__ = ["QuantpassConfig"]


class QuantpassConfig(RecipeConfig, QuantizationConfigMixin):
    __doc__ = RecipeConfig.__doc__


class _Quantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = False
    is_compileable = True
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: QuantpassConfig, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self.choices: dict[str, Choice] = {}
        self.checkpoint: Checkpoint | None = None
        self.model: nn.Module | None = None

    def maybe_update_loaded_keys(self, keys: list[str], files: Sequence[str]) -> list[str]:
        if not self.pre_quantized:
            return keys
        self.shards, self.checkpoint = opened(files)
        return [name for name in self.checkpoint.tensors if name not in self.checkpoint.transient]

    def _process_model_before_weight_loading(self, model: nn.Module, **settings: Any) -> None:
        self.ties = {name: tie for tie in ties(model).values() for name in tie}
        if self.checkpoint is None:
            self.choices = plan_model(model, self.quantization_config.recipe)
        else:
            match_tensors(model_tensors(model), self.checkpoint, self.shards)

    def maybe_update_state_dict(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """A weight arrives whole with the shard that holds its codes. diffusers would cast bare scales."""
        if self.checkpoint is None:
            return shard
        tensors = self.checkpoint.tensors
        arrived = {id(tensors[name]) for name in shard if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) in arrived}

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *args: Any, **settings: Any) -> bool:
        return isinstance(value, QuantizedTensor) or name in self.choices

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *args: Any, **rest: Any
    ) -> None:
        value = (value if self.checkpoint is None else self.shards.in_own_memory(value)).to(device)
        if not isinstance(value, QuantizedTensor):
            stored.check_weight(name, nn.Parameter(value), self.choices[name])
            value = from_float(value, self.choices[name])
        assign(model, self.ties[name], nn.Parameter(value, requires_grad=False))

    def _process_model_after_weight_loading(self, model: nn.Module, **settings: Any) -> None:
        if self.checkpoint is not None:
            leave_the_files(model, self.shards)
            del self.shards
        self.checkpoint, self.choices, self.model = None, {}, model
        stored.adopt(model, self.quantization_config.recipe)

    def get_state_dict_and_metadata(self, state: Any, safe_serialization: bool = False) -> tuple[Any, dict[str, str]]:
        assert self.model is not None
        if not safe_serialization:
            raise OptionError("Quantized weights are saved only as safetensors. Drop safe_serialization=False.")
        return flat_state(self.model)


def _attach(model: nn.Module, recipe: Recipe) -> None:
    """Makes `save_pretrained` work after `quantize_` and `load` too."""
    if isinstance(model, ModelMixin):
        config = QuantpassConfig(recipe)
        model.register_to_config(quantization_config=config)
        model.hf_quantizer = _Quantizer(config)
        model.hf_quantizer.model = model


# diffusers has no function for registering a method.
auto.AUTO_QUANTIZER_MAPPING[native.KEY] = _Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[native.KEY] = QuantpassConfig
stored.LISTENERS.append(_attach)
guard_saving(ModelMixin, _attach)
group_offload.install()
