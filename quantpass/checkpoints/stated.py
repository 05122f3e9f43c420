"""Finds what a folder says about its quantization. Each tool has kept that in several places over the years."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quantpass.checkpoints.reader import read_json
from quantpass.errors import CheckpointError

KEYS = ("quantization_config", "compression_config")
# Files of their own, each with the method that wrote it.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# For early configs, which name no method.
_TELLING_KEYS = {"quant_algo": "modelopt", "config_groups": "compressed-tensors", "load_in_4bit": "bitsandbytes"}
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_PARTS_OF_CODES = (
    ".qweight",
    ".weight_scale",
    ".weight_packed",
    "_scale_inv",
    ".scale_weight",
    "_weight_qdata",
    ".absmax",
    "_proj_blocks",
)


def in_config(config: Mapping[str, Any]) -> Any:
    for level in (config, config.get("text_config")):
        for found in filter(None, map(level.get, KEYS)) if isinstance(level, Mapping) else ():
            is_early = isinstance(found, dict) and found.get("quant_method", "sparseml") == "sparseml"
            method = next((method for key, method in _TELLING_KEYS.items() if is_early and key in found), None)
            return found if method is None else found | {"quant_method": method}
    return None


def in_own_file(folder: Path) -> dict[str, Any] | None:
    for name, method in _FILES.items():
        if (folder / name).exists():
            found = read_json(folder / name)
            found = found["quantization"] if isinstance(found.get("quantization"), dict) else found
            return {"quant_method": method} | {_OLDER_NAMES.get(key, key): value for key, value in found.items()}
    return None


def drop_from(config: dict[str, Any]) -> None:
    """`config` may be an object's own dict."""
    inner = config.get("text_config")
    for level in (config, inner if isinstance(inner, dict) else getattr(inner, "__dict__", {})):
        for key in KEYS:
            level.pop(key, None)


def part_of_codes(names: Iterable[str]) -> str | None:
    """The name of a tensor that only another tool's quantized layer has."""
    return next((name for name in names if name.endswith(_PARTS_OF_CODES)), None)


def refuse_codes(names: Iterable[str]) -> None:
    """For tensors that are about to be read as floats."""
    if name := part_of_codes(names):
        raise CheckpointError(
            f"This checkpoint is quantized already, since it has {name}, and its codes would be taken for floats. "
            "Build the model on the meta device, and open the folder with quantpass.load."
        )
