"""Teaches transformers' `from_pretrained`, `save_pretrained` and `Trainer` our weights."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CompileConfig
from transformers.core_model_loading import ConversionOps
from transformers.integrations import moe  # noqa: F401 (it defines grouped_mm_fallback)
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import AutoHfQuantizer, HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantpass import stored
from quantpass.checkpoints import naming, native, orienting, stated
from quantpass.checkpoints.contents import Checkpoint, model_tensors
from quantpass.checkpoints.loading import match_tensors, unexplained
from quantpass.checkpoints.reader import Shards
from quantpass.choices import Choice
from quantpass.compiler import in_place
from quantpass.compiler.stored_matmuls import grouped_matmul
from quantpass.core.libraries import lacking
from quantpass.core.numerics import is_finite
from quantpass.errors import CheckpointError, ShardingError
from quantpass.integrations import kv_cache, methods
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
from quantpass.integrations.transformers_names import TransformersNaming
from quantpass.model.members import assign, contents_of, ties
from quantpass.model.planning import describe_weights, known_layouts, plan_model
from quantpass.plan import plan_weight
from quantpass.recipe import Recipe
from quantpass.sharding import fsdp, parallel
from quantpass.sharding.ranks import together, world
from quantpass.tensor import RULES, QuantizedTensor, from_float, writes
from quantpass.tensor.contents import Contents

__all__ = ["QuantpassConfig"]
check_version("transformers")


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
            if name in self.choices and fsdp.is_sharded(model.get_parameter(name)):
                continue  # It needs the other ranks, and is quantized once loading has ended on all.
            if name in self.choices and tensor.shape != model.get_parameter(name).shape:
                del self.choices[name]  # transformers then checks its shape, as `ignore_mismatched_sizes` says.
            elif name in self.choices and is_finite(tensor):  # Otherwise it is reported once loading has ended.
                results[name] = nn.Parameter(from_float(tensor, self.choices[name]), requires_grad=False)
        return results


@register_quantizer(native.KEY)
class _Quantizer(HfQuantizer):
    is_trainable = True  # adapters are
    pre_quantized: bool
    is_compileable = True

    def __init__(self, quantization_config: QuantpassConfig, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self.choices: dict[str, Choice] = {}  # for a float checkpoint
        self.weights: dict[str, Tensor] = {}  # of a quantized one
        self.state: dict[str, Tensor] | None = None  # another tool's tensors, as our files would have them

    def is_serializable(self, *args: Any, **settings: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **settings: Any) -> None:
        refuse_spilling(device_map)

    def param_needs_quantization(self, model: Any, name: str, **settings: Any) -> bool:
        return name in self.weights or name in self.choices

    def param_element_size(self, model: Any, name: str, weight: Tensor) -> float:
        """`device_map="auto"` plans with this."""
        if (choice := self.choices.get(name)) is None and name not in self.weights:
            return weight.element_size()
        contents = Contents.waiting(weight.shape, choice) if choice else contents_of(self.weights[name])
        return contents.nbytes / weight.numel()  # type: ignore[union-attr]

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self.choices)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **settings: Any) -> None:
        with together(world() if getattr(model.config, "distributed_config", None) else None):
            self._prepare(model, checkpoint_files)

    def _prepare(self, model: Any, checkpoint_files: Any) -> None:
        _check_shapes_after_loading(model, self)
        files = [path for path in checkpoint_files or () if str(path).endswith(".safetensors")]
        if not self.pre_quantized:  # transformers does not know every tool, nor every place for its config.
            names = {name for path in files for name in Shards([path]).paths}
            self.pre_quantized = stated.part_of_codes(names - model.state_dict().keys()) is not None
        if not self.pre_quantized:
            # transformers ties weights only after loading them.
            self.choices = plan_model(model, self.quantization_config.recipe, tied=model.all_tied_weights_keys)
            return
        # transformers loads the float tensors, and puts the codes in place as they are on disk.
        with torch.device("cpu"):  # The model is being built under the meta device.
            (self.shards, checkpoint), own = opened(checkpoint_files), model_tensors(model)
            checkpoint, prefix = naming.from_disk(model, checkpoint), f"{model.base_model_prefix}."
            tensors = {
                next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in own.tensors), name): tensor
                for name, tensor in checkpoint.tensors.items()
            }
            tensors = orienting.oriented(model, dataclasses.replace(checkpoint, tensors=tensors)).tensors
            tensors = as_asked(tensors, self.shards, self.quantization_config)
            if native.KEY not in self.shards.metadata:
                if part := stated.part_of_codes(tensors.keys() - own.tensors.keys()):
                    raise unexplained(self.shards.folder, part)
                self.state = dict(native.flatten(Checkpoint(tensors), {}))
                stated.drop_from(vars(model.config))
                model.config.quantization_config = self.quantization_config
            fitting = {name: each for name, each in tensors.items() if each.shape == own.tensors.get(name, each).shape}
            found = match_tensors(own, Checkpoint(fitting), self.shards, strict=False)
        self.weights = {name: tensor for name, tensor in found.items() if isinstance(tensor, QuantizedTensor)}
        present = {*found, *tensors, *model.all_tied_weights_keys} - {*checkpoint.transient}
        for name in lacking(model, lambda name: name not in present)[0]:  # transformers would only warn.
            raise CheckpointError(f"The checkpoint lacks {name}. Load it with its own config.")
        for owner in {name.rpartition(".")[0] for name in self.weights}:  # Some initializers fail on bare codes.
            module = model.get_submodule(owner)
            members = (*module.named_parameters(owner, recurse=False), *module.named_buffers(owner, recurse=False))
            module._is_hf_initialized = all(name in present for name, _ in members)
        ours = [rf"\.({'|'.join(native.PARTS)})$", *(rf"{re.escape(name)}$" for name in checkpoint.transient)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _process_model_after_weight_loading(self, model: Any, **settings: Any) -> None:
        recipe = self.quantization_config.recipe
        mesh, requested = fsdp.mesh_of(model), getattr(model, "_device_mesh", None)
        if mesh is None and requested is not None and requested.size() > 1:  # The ranks would sum whole results.
            raise ShardingError(
                "transformers split this model without DTensors, which a quantized one needs. "
                "Upgrade it, and use distributed_config=DistributedConfig(tp_size=...) or fsdp_size."
            )
        if self.pre_quantized:
            with together(mesh):
                for name, weight in self.weights.items():
                    parallel.check(name, model.get_parameter(name), contents_of(weight))
            self._place_weights(model)
            fsdp.refresh(model)
        elif mesh is not None:
            stored.quantize_(model, recipe)
        # A layer that is still float here is new to the checkpoint. It stays in float, so that it can be trained.
        weights = describe_weights(model, known_layouts(model))
        floats = [name for name in weights if not contents_of(model.get_parameter(name))]
        floats = [name for name in floats if plan_weight(recipe, weights[name]).scheme]
        for name in floats:
            stored.check_finite(name, fsdp.local(model.get_parameter(name)))
        stored.adopt(model, skipping(recipe, floats))

    def _place_weights(self, model: Any) -> None:
        made: dict[int, Tensor] = {}
        dtypes = model._get_dtype_plan(model.config.dtype)
        # transformers has tied a head that the checkpoint lacks to the bare codes of its embedding.
        tied = {
            name: [each for each in tie if each not in self.weights] for tie in ties(model).values() for name in tie
        }
        for name, weight in self.weights.items():
            if id(weight) not in made:
                dtype = next((kept for key, kept in dtypes.items() if re.search(key, name)), model.config.dtype)
                if fsdp.is_sharded(like := model.get_parameter(name)):
                    placed = parallel.placed(weight.to(dtype), like)
                else:
                    placed = self.shards.in_own_memory(weight).to(like.device, dtype)
                made[id(weight)] = nn.Parameter(placed, requires_grad=False)
            assign(model, [name, *tied[name]], made[id(weight)])
        leave_the_files(model, self.shards)
        self.weights, self.state = {}, None
        del self.shards

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_(model, None if dtype == model.config.dtype else dtype)
        vars(model).pop("hqq_quantized", None)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return flat_state(model)


def _check_shapes_after_loading(model: Any, quantizer: _Quantizer) -> None:
    """Older transformers checks no shape under a quantizer, so this adds the mismatches to its report."""
    blanks = dict(model.named_parameters(remove_duplicate=False))

    def check(report: Any) -> None:
        del model.mark_tied_weights_as_initialized
        for name, weight in dict(model.named_parameters()).items():
            if name in blanks and weight.shape != blanks[name].shape and name not in quantizer.weights:
                report.mismatched_keys.add((name, weight.shape, blanks[name].shape))
                assign(model, [name], blanks[name])
        model.mark_tied_weights_as_initialized(report)

    model.mark_tied_weights_as_initialized = check  # the first method that is given the report


def _attach(model: Any, recipe: Recipe) -> None:
    """Makes `save_pretrained` and `dequantize` work after `quantize_` and `load` too."""
    model.config.quantization_config = QuantpassConfig(recipe)
    model.hf_quantizer = _Quantizer(model.config.quantization_config)
    # peft's prepare_model_for_kbit_training has a closed list of quantizers, and nothing else reads this flag.
    model.hqq_quantized = True


def _resize_token_embeddings(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers builds a new float head, unless that is tied to the embedding."""
    old = getattr(model.get_output_embeddings(), "weight", None)
    result = original(model, *args, **kwargs)
    head = model.get_output_embeddings()
    if isinstance(old, QuantizedTensor) and not isinstance(head.weight, QuantizedTensor):
        resized = QuantizedTensor(writes.assigned(old, head.weight), old.dtype)
        head.weight = nn.Parameter(resized, requires_grad=False)
    return result


def _compiled_call(original: Any, model: Any, settings: Any = None) -> Any:
    """With a static cache on a GPU, `generate` compiles each decode step as one graph. This gives that our backend."""
    wanted = (settings or CompileConfig()).to_dict()
    return in_place.as_one_graph(model, **wanted) if wanted.pop("backend") == "inductor" else original(model, settings)


def _load_pretrained_model(model: Any, state: Any, files: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers would read another tool's files itself, and take their codes for floats or for parts of experts."""
    if isinstance(settings.hf_quantizer, _Quantizer) and settings.hf_quantizer.state is not None:
        state = settings.hf_quantizer.state
    return _read_files(model, state, files, settings, *args, **kwargs)


_read_files = PreTrainedModel._load_pretrained_model
PreTrainedModel._load_pretrained_model = staticmethod(_load_pretrained_model)  # type: ignore[method-assign,assignment]
take_other_tools_folders(AutoHfQuantizer)
RULES[torch.ops.transformers.grouped_mm_fallback.default] = grouped_matmul
naming.NAMINGS.append(TransformersNaming())
methods.wrap_model_class(PreTrainedModel, _attach)
methods.wrap(PreTrainedModel, "resize_token_embeddings", _resize_token_embeddings)
methods.wrap(PreTrainedModel, "get_compiled_call", _compiled_call, applies=in_place.parts_in)
stored.LISTENERS.append(kv_cache.follow)
