"""Runs an emitted CUDA wrapper on CPU tensors, with its kernels in Triton's interpreter.

It checks more than a GPU does: every access must lie within an argument, and new buffers hold NaN.
It does not model races, fused multiply-adds or the tensor cores' order of addition.
"""

import contextlib
import contextvars
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.select_algorithm import extern_kernels
from triton.runtime import interpreter

from quantpass.lowering import generated_code
from quantpass.lowering.triton.choosing import trials
from quantpass.testing import libraries, repairs
from quantpass.testing.machine_code import load_kernel


def interpreted(wrapper: str) -> Callable[[list[Any]], Any]:
    """The wrapper's `call`, which takes a list of CPU tensors and sizes."""

    @functools.cache
    def load() -> Callable[[list[Any]], Any]:
        sources, rest = generated_code.split_kernels(wrapper)
        scope = trials.run_wrapper(re.sub(r"device\(type='cuda', index=\d+\)", "device(type='cpu')", rest))
        scope |= {name: Kernel(source) for name, source in sources.items()}
        scope |= {"empty_strided_cuda": trials.poisoned, "get_raw_stream": lambda index: 0}
        scope |= {"extern_kernels": libraries.Libraries(extern_kernels)}
        return scope["call"]

    def run(args: list[Any]) -> Any:
        call = load()
        with mock.patch.multiple(torch.cuda, _DeviceGuard=contextlib.nullcontext, set_device=mock.DEFAULT):
            return contextvars.copy_context().run(call, args)  # The wrapper sets Triton's allocator.

    return run


class InterpretedRunner(trials.Runner):
    """Runs a chooser's trials in the interpreter. `clock(wrapper)` stands in for the time of each."""

    def __init__(self, card: Any, clock: Callable[[str], float]) -> None:
        super().__init__(card)
        self.device, self.clock, self.wrapper = torch.device("cpu"), clock, ""

    def session(self) -> Any:
        return contextlib.nullcontext()

    def load(self, wrapper: str, is_timed: bool) -> trials.Call:
        self.wrapper = wrapper
        return interpreted(wrapper)

    def wait(self) -> None:
        """The interpreter has no queue."""

    def milliseconds(self, run: Callable[[], Any]) -> float:
        return self.clock(self.wrapper)


class Kernel:
    """Takes the place of Inductor's launcher for a Triton kernel."""

    def __init__(self, source: str) -> None:
        self.launcher = load_kernel(source)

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
