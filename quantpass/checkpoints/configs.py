"""The config.json that goes with a checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch

from quantpass.checkpoints import stated
from quantpass.checkpoints.contents import dtype_name
from quantpass.checkpoints.reader import read_json
from quantpass.core.libraries import is_from
from quantpass.errors import CheckpointError
from quantpass.sharding import fsdp

_QUANTIZATION = "quantization_config"
# The keys that every save sets again, which therefore cannot conflict.
_STAMPS = (
    _QUANTIZATION,
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_diffusers_version",
    "_name_or_path",
)


def config_files(
    model: Any, quantization: dict[str, Any] | None, dtype: torch.dtype | None, folder: Path, is_replacing: bool
) -> dict[str, bytes]:
    """The config files to write, by name. `is_replacing` means that the folder holds an earlier checkpoint of ours.

    A library's model has a whole config of its own. A plain module's only holds the `dtype` of its layers,
    where the shards do not, and so shares the file with whatever its user keeps there.
    """
    entry = {} if quantization is None else {_QUANTIZATION: quantization}
    configs = _library_configs(model)
    if not configs:
        return _shared_config(folder / "config.json", {} if dtype is None else {"dtype": dtype_name(dtype), **entry})
    for name, config in configs.items():
        found = read_json(folder / name) if (folder / name).exists() and not is_replacing else {}
        for key in (key for key in found if key not in _STAMPS and config.get(key) != found[key]):
            raise _conflict(folder / name, key)
    stated.drop_from(configs["config.json"])
    configs["config.json"] |= entry
    return {name: _encoded(config) for name, config in configs.items()}


def _library_configs(model: Any) -> dict[str, dict[str, Any]]:
    kind = fsdp.own_class(model).__name__
    if is_from(model, "diffusers", "ModelMixin"):
        return {"config.json": json.loads(model.to_json_string()) | {"_class_name": kind}}
    if not is_from(model, "transformers", "PreTrainedModel"):
        return {}
    config = json.loads(model.config.to_json_string()) | {"architectures": [kind], "dtype": dtype_name(model.dtype)}
    if not model.can_generate():
        return {"config.json": config}
    return {"config.json": config, "generation_config.json": json.loads(model.generation_config.to_json_string())}


def _shared_config(path: Path, ours: dict[str, Any]) -> dict[str, bytes]:
    if not ours:  # Our shards describe themselves, and are read before any config.
        return {}
    found = read_json(path) if path.exists() else {}
    if _QUANTIZATION not in found and found.get("dtype", ours["dtype"]) != ours["dtype"]:
        raise _conflict(path, "dtype")
    return {path.name: _encoded(found | ours)}


def _conflict(path: Path, key: str) -> CheckpointError:
    return CheckpointError(
        f"{path} has its own value for {key!r}, which saving this model there would lose. "
        "Choose another folder, or delete that file first."
    )


def _encoded(config: dict[str, Any]) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()
