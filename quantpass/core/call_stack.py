"""The only code that reads Python's call stack, for the few facts that torch passes in no other way.

Each depends on a private function of torch and on its variables. tests/core/test_call_stack.py fails if they change.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn


def compiled_model() -> nn.Module | None:
    """The module that was given to torch.compile and is being called now, if there is one.

    After a graph break, Dynamo compiles a submodule's `forward` alone, and names its weights from that submodule.
    A recipe's patterns start at the whole model.
    """
    for frame in _frames():
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            module = frame.f_locals["self"]
            if isinstance(module, torch._dynamo.OptimizedModule):
                return module._orig_mod
            if module._compiled_call_impl is not None:
                return module
        elif frame.f_code is call_as.__code__ and isinstance(frame.f_locals["model"], nn.Module):
            return frame.f_locals["model"]
        elif frame.f_code.co_name == "compile_wrapper":  # Dynamo's, as in torch.compile(model.forward)
            method = inspect.unwrap(frame.f_locals.get("fn"), stop=inspect.ismethod)  # type: ignore[arg-type]
            if isinstance(getattr(method, "__self__", None), nn.Module):
                return method.__self__
    return None


def call_as(model: Any, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a compiled function. Meanwhile `compiled_model` returns `model`."""
    return compiled(*args, **kwargs)


def is_called_from(package: str) -> bool:
    """Whether the module that is running was called by code of this package."""
    frames = itertools.dropwhile(lambda frame: frame.f_code is not nn.Module._wrapped_call_impl.__code__, _frames())
    caller = next((frame for frame in frames if frame.f_code.co_name not in ("_wrapped_call_impl", "__call__")), None)
    return caller is not None and caller.f_globals.get("__name__", "").startswith(package)


def shard_being_made() -> tuple[Any, Any] | None:
    """While `fully_shard` is sharding a weight: its FSDPParam, and the chunk of each rank."""
    found = _variables_of("_init_sharded_param")
    return None if found is None else (found["self"], found["chunks"])


def mesh_being_distributed_over() -> Any:
    """While `distribute_tensor` runs: its mesh."""
    found = _variables_of("distribute_tensor")
    return None if found is None else found["device_mesh"]


def scattering() -> tuple[Any, Any, int] | None:
    """While `distribute_tensor` sends the parts of one rank's tensor to the others: the placement, group and rank."""
    found = _variables_of("_shard_tensor")
    if found is None or found["src_data_rank"] is None:
        return None
    return found["self"], found["mesh"].get_group(found["mesh_dim"]), found["src_data_rank"]


def is_setting_a_state() -> bool:
    """Whether torch's `set_model_state_dict` is running."""
    return _variables_of("set_model_state_dict") is not None


def checkpoint_being_read() -> tuple[Any, Any] | None:
    """While torch.distributed.checkpoint is loading part of a tensor: its FileSystemReader, and the ReadItem."""
    found = _variables_of("read_data")
    return None if found is None else (found["self"], found["req"])


def _variables_of(function: str) -> Any:
    for frame in _frames():
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("torch."):
            return frame.f_locals
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
