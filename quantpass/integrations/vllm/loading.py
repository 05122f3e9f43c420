"""Fills the slots of a vLLM model, from our checkpoint or by quantizing a float one, and says what is left in float."""

import bisect
import collections
import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from quantpass.checkpoints import native, stated
from quantpass.checkpoints.reader import Shards
from quantpass.core.layouts import WeightLayout
from quantpass.core.sources import source_digest
from quantpass.errors import ModelError, RecipeError
from quantpass.integrations.shared import opened
from quantpass.integrations.slots import Filling, Slot
from quantpass.integrations.vllm import files
from quantpass.integrations.vllm.methods import LayerMethod
from quantpass.model.members import ties
from quantpass.plan import Weight, layer_of, plan_weight
from quantpass.recipe import Recipe, check_patterns, recipe_from
from quantpass.stored import check_finite
from quantpass.tensor import QuantizedTensor, from_float, with_row_scales

_log = init_logger("vllm.quantpass")


class _Target(NamedTuple):
    """A slot, with each module that holds it and the parameter's name there."""

    filling: Filling
    names: list[str]
    owners: list[Any]


def around(load_weights: Callable[..., None]) -> Callable[..., None]:
    """vLLM's own `load_weights`, which any other model still gets, would take our codes for floats."""

    @functools.wraps(load_weights)
    def load(loader: Any, model: Any, config: Any) -> None:
        if not (targets := _targets(model)):
            return load_weights(loader, model, config)
        recipe = recipe_from((stated.in_config(config.hf_config.to_dict()) or {}).get("recipe"))
        paths = loader._prepare_weights(config.model, None, config.revision, True, None)[1]
        reasons: dict[str, str] = {}
        if paths[0].endswith(".safetensors") and native.KEY in Shards(paths).metadata:
            _load_checkpoint(loader, model, config, paths)
            if recipe.kv_cache:
                _log.info("quantpass: vLLM keeps its own key-value cache, which --kv-cache-dtype sets.")
        else:
            reasons = _quantize_arrivals(model, targets, recipe)
            load_weights(loader, model, config)
        for target in targets:
            _settle(target)
        _choose_methods(model)
        _report(model, {layer_of(name) for target in targets for name in target.names}, reasons)
        # vLLM keeps compiled models under a key that includes this, and checks no guard when it loads one.
        get_current_vllm_config().additional_config[f"{native.KEY} {config.model}"] = _digest(model)

    return load


def _load_checkpoint(loader: Any, model: Any, config: Any, paths: list[str]) -> None:
    if getattr(model, "secondary_weights", None):
        raise ModelError("vLLM reads parts of this model from other folders. Use --quantization quantpass on floats.")
    shards, checkpoint = opened(paths)
    loaded = model.load_weights(files.tensors_of(checkpoint, config.hf_config, config.dtype))
    loader.track_weights_loading(model, loaded)  # By itself, vLLM would not miss a quantized model's norms.
    shards.check_unchanged()


def _targets(model: nn.Module) -> list[_Target]:
    targets = []
    for names in ties(model).values():
        if isinstance(slot := model.get_parameter(names[0]), Slot):
            slot.filling.name = layer_of(names[0])
            targets.append(_Target(slot.filling, names, [model.get_submodule(n.rpartition(".")[0]) for n in names]))
    return targets


def _quantize_arrivals(model: Any, targets: list[_Target], recipe: Recipe) -> dict[str, str]:
    """Has each slot quantize the floats that it gets. Returns the reason for each layer that the plan leaves."""
    if recipe.kv_cache:
        raise RecipeError("vLLM keeps its own key-value cache. Drop kv_cache, and use its --kv-cache-dtype.")
    merged = getattr(model, "packed_modules_mapping", {})
    parts = [_parts(target, merged) for target in targets]
    slots = {layer_of(name) for target in targets for name in target.names}
    names = [layer for own in parts for weight in own.values() for layer in weight.layers]
    names += [name for name, _ in model.named_modules() if name not in slots]
    by_stage: list[Any] = [None] * (stages := get_pp_group()).world_size
    torch.distributed.all_gather_object(by_stage, names, stages.cpu_group)
    check_patterns(recipe, list(itertools.chain(*by_stage)))
    reasons = {}
    for target, own in zip(targets, parts, strict=True):
        choices = {first: plan_weight(recipe, weight).with_statistics(recipe) for first, weight in own.items()}
        target.filling.convert = functools.partial(_quantized, choices)
        if reason := next((choice.reason for choice in choices.values() if choice.reason), None):
            reasons[target.filling.name] = reason
    return reasons


def _quantized(choices: dict[int, Any], floats: Tensor, first: int) -> Tensor:
    starts = list(choices)
    choice = choices[starts[bisect.bisect_right(starts, first) - 1]]
    if choice.scheme is None:
        return floats
    check_finite(choice.layer, floats)
    return from_float(floats, choice._replace(layout=WeightLayout.PLAIN))


def _parts(target: _Target, merged: dict[str, list[str]]) -> dict[int, Weight]:
    """The layers in a slot, by their first rows. Each has its whole size, and the name that it has in transformers."""
    filling, owner = target.filling, target.owners[0]
    if isinstance(owner, RoutedExperts):
        stack = "down_proj" if filling.name.endswith("w2_weight") else "gate_up_proj"
        name = (f"{filling.name.rpartition('.')[0].removesuffix('.routed_experts')}.{stack}",)
        return {0: Weight.of(name, name, filling.shape, filling.dtype, WeightLayout.EXPERTS)}
    layers = tuple(map(layer_of, target.names))
    if isinstance(owner, VocabParallelEmbedding):
        heads = tuple(
            name for name, each in zip(layers, target.owners, strict=True) if isinstance(each, ParallelLMHead)
        )
        return {0: Weight(layers, heads, owner.num_embeddings, owner.embedding_dim, filling.dtype)}
    parent, dot, own = filling.name.rpartition(".")
    sizes, ranks = owner.output_partition_sizes, owner.output_size // filling.shape[0]
    names = merged[own] if len(merged.get(own, ())) == len(sizes) else [own] * len(sizes)
    return {
        first: Weight((parent + dot + name,), (parent + dot + name,), size * ranks, owner.input_size, filling.dtype)
        for first, size, name in zip(itertools.accumulate(sizes, initial=0), sizes, names, strict=False)
    }


def _settle(target: _Target) -> None:
    """Puts the weights in the slot's place."""
    taken = target.filling.take()
    # Latent attention reads this weight by multiplying an identity matrix, which only a scale for each row keeps exact.
    taken = list(map(with_row_scales, taken)) if target.filling.name.endswith("kv_b_proj") else taken
    weights = [nn.Parameter(weight, requires_grad=False) for weight in taken]
    for name, owner in zip(target.names, target.owners, strict=True):
        setattr(owner, name.rpartition(".")[2], weights[0] if len(weights) == 1 else None)
        if len(weights) > 1:
            owner.weights = nn.ParameterList(weights)


def _choose_methods(model: nn.Module) -> None:
    """A float layer goes back to vLLM's kernels. A head that vLLM did not offer us may be tied to a stored table."""
    for layer in model.modules():
        if isinstance(layer, LinearBase | VocabParallelEmbedding):
            if layer.weight is None or isinstance(layer.weight, QuantizedTensor):
                layer.quant_method = LayerMethod()
            elif isinstance(layer.quant_method, LayerMethod):
                layer.quant_method = (
                    UnquantizedLinearMethod if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod
                )()


def _report(model: nn.Module, offered: set[str], reasons: dict[str, str]) -> None:
    schemes, floats = collections.Counter[str](), collections.defaultdict(set)
    for name, weight in model.named_parameters():
        layer = re.sub(r"\.weights\.\d+$", "", layer_of(name))
        if isinstance(weight, QuantizedTensor):
            schemes[str(weight.scheme)] += 1
        elif layer in offered:
            floats[reasons.get(layer, "float in the checkpoint, or rearranged by vLLM")].add(layer)
        elif weight.dim() > 1:
            floats["vLLM lets no plug-in quantize it"].add(layer)
    _log.info("quantpass: %s.", "; ".join(f"{count} weights as {scheme}" for scheme, count in schemes.items()))
    for reason, layers in floats.items():
        _log.info("quantpass: in float (%s): %s", reason, ", ".join(sorted(layers)))


def _digest(model: nn.Module) -> str:
    stored = [
        (name, weight.__tensor_flatten__(), weight.shape)
        for name, weight in model.named_parameters()
        if isinstance(weight, QuantizedTensor)
    ]
    return hashlib.sha256(repr((source_digest(), stored)).encode()).hexdigest()
