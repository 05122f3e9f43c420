"""Teaches diffusers' `from_pretrained`, `save_pretrained` and `fuse_qkv_projections` our weights."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from quantpass import stored
from quantpass.checkpoints import native, stated
from quantpass.checkpoints.contents import Checkpoint, model_tensors
from quantpass.checkpoints.loading import match_tensors
from quantpass.choices import SKIPPED, Choice
from quantpass.errors import OptionError
from quantpass.integrations import methods
from quantpass.integrations.loading_on_import import check_version
from quantpass.integrations.shared import (
    RecipeConfig,
    as_asked,
    dequantize_,
    flat_state,
    leave_the_files,
    opened,
    refuse_spilling,
    skipping,
    take_other_tools_folders,
)
from quantpass.model.members import assign, contents_of, ties
from quantpass.model.planning import plan_model
from quantpass.recipe import Recipe, Scheme
from quantpass.tensor import QuantizedTensor, from_float

__all__ = ["QuantpassConfig"]
check_version("diffusers")


class QuantpassConfig(RecipeConfig, QuantizationConfigMixin):
    __doc__ = RecipeConfig.__doc__


class _Quantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True  # adapters are
    is_compileable = True
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: QuantpassConfig, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self.choices: dict[str, Choice] = {}
        self.checkpoint: Checkpoint | None = None
        self.waiting: dict[str, Tensor] = {}
        self.model: nn.Module | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **settings: Any) -> None:
        refuse_spilling(device_map)

    def get_special_dtypes_update(self, model: Any, dtype: Any) -> dict[str, torch.dtype]:
        """A `device_map` is planned with these."""
        tensors = self.checkpoint.tensors if self.checkpoint else {}
        schemes = {name: tensor.scheme for name, tensor in tensors.items() if isinstance(tensor, QuantizedTensor)}
        schemes |= {name: choice.scheme for name, choice in self.choices.items()}
        return {name: scheme.format.storage for name, scheme in schemes.items()}

    def maybe_update_loaded_keys(self, keys: list[str], files: Sequence[str]) -> list[str]:
        if not self.pre_quantized and stated.part_of_codes(keys) is None:
            return keys
        self.shards, self.checkpoint = opened(files)
        self.waiting = self.checkpoint.tensors = as_asked(
            self.checkpoint.tensors, self.shards, self.quantization_config
        )
        return [name for name in self.checkpoint.tensors if name not in self.checkpoint.transient]

    def _process_model_before_weight_loading(self, model: nn.Module, **settings: Any) -> None:
        self.ties = {name: tie for tie in ties(model).values() for name in tie}
        if self.checkpoint is None:
            self.choices = plan_model(model, self.quantization_config.recipe)
        else:
            match_tensors(model_tensors(model), self.checkpoint, self.shards)

    def maybe_update_state_dict(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights arrive whole with the first shard. diffusers would cast bare scales."""
        if self.checkpoint is None:
            return shard
        arrived, self.waiting = self.waiting, {}
        return arrived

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
        recipe = self.quantization_config.recipe
        if self.checkpoint is not None:
            if native.KEY not in self.shards.metadata:  # What the other tool left in float stays so.
                floats = [name for name in plan_model(model, recipe) if not contents_of(model.get_parameter(name))]
                recipe = skipping(recipe, floats)
            leave_the_files(model, self.shards)
            del self.shards
        self.checkpoint, self.choices, self.model = None, {}, model
        stored.adopt(model, recipe)

    def _dequantize(self, model: Any) -> Any:
        dequantize_(model)
        model._internal_dict = FrozenDict(
            {key: each for key, each in model.config.items() if key != "quantization_config"}
        )
        vars(model).pop("quantization_method", None)
        return model

    def get_state_dict_and_metadata(self, state: Any, safe_serialization: bool = False) -> tuple[Any, dict[str, str]]:
        assert self.model is not None
        if not safe_serialization:
            raise OptionError("Quantized weights are saved only as safetensors. Drop safe_serialization=False.")
        return flat_state(self.model)


def _attach(model: Any, recipe: Recipe) -> None:
    """Makes `save_pretrained` and `dequantize` work after `quantize_` and `load` too."""
    config = QuantpassConfig(recipe)
    model.register_to_config(quantization_config=config)
    model.hf_quantizer = _Quantizer(config)
    model.hf_quantizer.model = model


def _wrap_fusing(model: nn.Module, recipe: Recipe) -> None:
    """Several kinds of attention have a `fuse_projections` of their own."""
    for kind in {type(module) for module in model.modules()}:
        if hasattr(kind, "fuse_projections") and kind.__module__.startswith("diffusers."):
            methods.wrap(kind, "fuse_projections", _fuse_projections)


def _fuse_projections(original: Any, attention: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers copies the rows of some layers into a new float one. That gets their codes."""
    old = [layer for layer in attention.children() if isinstance(layer, nn.Linear)]
    result = original(attention, *args, **kwargs)
    for layer in attention.children():
        if isinstance(layer, nn.Linear) and layer not in old and not isinstance(layer.weight, QuantizedTensor):
            sources = _sources_of(layer.weight, [each.weight.detach() for each in old])
            schemes = [each.scheme for each in sources if isinstance(each, QuantizedTensor)]
            if not sources or len(schemes) < len(sources):  # The recipe skipped some of these rows.
                setattr(layer, SKIPPED, {"weight"})
                continue
            joined = torch.cat(sources)
            if not isinstance(joined, QuantizedTensor):  # Their settings differ, so the rows are quantized again.
                joined = from_float(joined, Choice(_covering(schemes)))
            layer.weight = nn.Parameter(joined, requires_grad=False)
    return result


def _sources_of(fused: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """The weights whose rows, in this order, make up `fused`. It is empty if there are none."""
    sources, start = [], 0
    while start < len(fused):
        source = next((each for each in weights if torch.equal(fused[start : start + len(each)], each)), None)
        if source is None:
            return []
        sources.append(source)
        start += len(source)
    return sources


def _covering(schemes: list[Scheme]) -> Scheme:
    """A scheme for rows that had these. It needs no calibration."""
    is_weight_only = any(scheme.activations == "float" for scheme in schemes)
    return Scheme(
        schemes[0].dtype, "float" if is_weight_only else "dynamic", "row", "row", any(s.rotate for s in schemes)
    )


# diffusers has no function for registering a method.
auto.AUTO_QUANTIZER_MAPPING[native.KEY] = _Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[native.KEY] = QuantpassConfig
take_other_tools_folders(auto.DiffusersAutoQuantizer)
methods.wrap_model_class(ModelMixin, _attach)
stored.LISTENERS.append(_wrap_fusing)
