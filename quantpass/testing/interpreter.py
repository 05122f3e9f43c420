"""Runs an emitted CUDA wrapper on CPU tensors, with its kernels in Triton's interpreter.

It checks more than a GPU does: every access must lie within an argument, and new buffers hold NaN.
It does not model races, fused multiply-adds or the tensor cores' order of addition.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from triton.runtime import interpreter

from quantpass.testing import repairs
from quantpass.testing.machine_code import load_kernel


def interpreted(wrapper: str) -> Callable[[list[Any]], Any]:
    """The wrapper's `call`, which takes a list of CPU tensors and sizes."""

    @functools.cache
    def load() -> Callable[[list[Any]], Any]:
        scope: dict[str, Any] = {"__name__": "interpreted_wrapper"}
        source = re.sub(r"device\(type='cuda', index=0\)", "device(type='cpu')", wrapper)
        with mock.patch.multiple(AsyncCompile, triton=_define_kernel, wait=mock.DEFAULT):
            exec(compile(source, "<emitted wrapper>", "exec"), scope)
        scope |= {"empty_strided_cuda": _poisoned, "get_raw_stream": lambda index: 0}
        return scope["call"]

    def run(args: list[Any]) -> Any:
        call = load()
        with mock.patch.multiple(torch.cuda, _DeviceGuard=contextlib.nullcontext, set_device=mock.DEFAULT):
            return call(args)

    return run


def _poisoned(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With every bit set, a float that no kernel writes is NaN."""
    buffer = torch.empty_strided(size, stride, dtype=dtype)
    buffer.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
    return buffer


def _define_kernel(compiler: Any, name: str, source: str, device_str: str = "cuda") -> "_Kernel":
    return _Kernel(load_kernel(source))


class _Kernel:
    def __init__(self, launcher: Any) -> None:
        self.launcher = launcher

    def run(self, *launch_args: Any, stream: int) -> None:
        launch = self.launcher.configs[0]
        args, grid = self.launcher._interpret_args_grid(launch_args, launch)
        builder = interpreter.interpreter_builder
        with repairs.repaired([arg for arg in args if isinstance(arg, Tensor)]):
            values = [interpreter._implicit_cvt(arg) for arg in args]
            builder.set_grid_dim(*grid)
            for program in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*program)
                self.launcher.fn(*values, **launch.kwargs)
