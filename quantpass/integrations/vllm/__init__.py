"""Runs vLLM's layers on stored weights. quantpass_vllm.py imports this once a model asks for it."""

from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from quantpass.errors import OptionError
from quantpass.integrations.vllm import loading
from quantpass.integrations.vllm.methods import ExpertsMethod, LayerMethod


def method_for(layer: nn.Module) -> Any:
    """None leaves the layer to vLLM."""
    _check_options(get_current_vllm_config())
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(layer.moe_config)
    return LayerMethod() if isinstance(layer, LinearBase | VocabParallelEmbedding) else None


def _check_options(config: Any) -> None:
    offload = config.offload_config
    refused = {
        f"--load-format {config.load_config.load_format}": not isinstance(
            get_model_loader(config.load_config), DefaultModelLoader
        ),
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--enable-lora": config.lora_config,
        "--enable-expert-parallel": config.parallel_config.enable_expert_parallel,
    }
    for option in filter(refused.get, refused):
        raise OptionError(f"quantpass's weights cannot go with {option}. Leave that option out.")


DefaultModelLoader.load_weights = loading.around(DefaultModelLoader.load_weights)
