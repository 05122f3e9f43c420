"""Lets Inductor load what it wrote for the card. Kernels are interpreted, and CUDA graphs follow the real rules."""

import contextlib
import functools
from unittest import mock

import torch
from torch._dynamo.mutation_guard import GenerationTracker
from torch._inductor.select_algorithm import extern_kernels
from torch.utils import _pytree as pytree

from quantpass.core.scopes import holding
from quantpass.lowering.triton.choosing import trials
from quantpass.testing import interpreter, libraries, stand_in
from rehearsal import runtime

_last_outputs = {}  # of the graphs that have run, under the number of the entry into Dynamo that ran them


def _as_cuda_graph(model, *args, **settings):
    """The second call is captured. A graph's outputs last until a graph runs in a later entry into Dynamo."""
    calls = 0

    def run(inputs):
        nonlocal calls
        calls += 1
        for generation in _last_outputs.keys() - {GenerationTracker.generation}:
            for storage in _last_outputs.pop(generation):
                storage.fill_(0xFF)
        given = {each.untyped_storage() for each in inputs if isinstance(each, torch.Tensor)}
        with holding(runtime.CAPTURING, calls == 2):
            outputs = model(inputs)
        made = {each.untyped_storage() for each in pytree.tree_leaves(outputs) if isinstance(each, torch.Tensor)}
        _last_outputs.setdefault(GenerationTracker.generation, []).extend(made - given)
        return outputs

    return run


@contextlib.contextmanager
def installed():
    vendor = libraries.Libraries(None)
    replacements = {
        "torch._inductor.async_compile.AsyncCompile.triton": lambda _, name, source, **__: interpreter.Kernel(source),
        "torch._inductor.async_compile.AsyncCompile.use_process_pool": staticmethod(lambda: False),
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": lambda: None,
        "torch._inductor.runtime.benchmarking.benchmarker.benchmark_gpu": lambda run, **_: (run(), 1.0)[1],
        "torch._inductor.compile_fx.cudagraphify": _as_cuda_graph,
        "torch._C._dynamo.guards._empty_strided_cuda": functools.partial(trials.poisoned, device="cuda"),
        "torch._C._cuda_getCurrentRawStream": lambda index: 0,
        "torch._inductor.codegen.wrapper.PythonWrapperCodegen.generate_and_run_autotune_block": runtime.refused(
            "a package's kernels are launched and saved while it is built"
        ),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_in.answering_for("sm_90"))
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        products = {name: getattr(vendor, name) for name in ("_int_mm", "mm_dtype")}
        stack.enter_context(mock.patch.multiple(extern_kernels, create=True, **products))
        yield
