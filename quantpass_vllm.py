"""The entry point that every vLLM process runs. It lies outside the package, so that it can avoid importing it."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "quantpass"


class Config(QuantizationConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        if unknown := config.keys() - {"quant_method", "recipe"}:
            raise ValueError(f'quantization_config has {", ".join(sorted(unknown))}. Put settings under "recipe".')
        return cls()  # The loader reads the recipe.

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from quantpass.integrations.vllm import method_for

        return method_for(layer)


def register() -> None:
    register_quantization_config(NAME)(Config)
