"""Lets Inductor generate CUDA code on a machine with no GPU, by answering for the missing card."""

import contextlib
import importlib.util
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from quantpass.errors import MissingCompilerError


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    threads_per_multiprocessor: int


CARDS = {
    "sm_75": Card(75, 40, 1024),  # T4, for which there are no templates
    "sm_80": Card(80, 108, 2048),  # A100
    "sm_86": Card(86, 82, 1536),  # RTX 3090
    "sm_89": Card(89, 128, 1536),  # RTX 4090
    "sm_90": Card(90, 132, 2048),  # H100 SXM
    "sm_100": Card(100, 148, 2048),  # B200
    "sm_103": Card(103, 148, 2048),  # B300
    "sm_120": Card(120, 170, 1536),  # RTX 5090
}
# The target that means this machine's own card, which then checks and times its kernels.
REAL = "cuda"

_GPU = torch.device("cuda", 0)
_SETTINGS = {
    "fx_graph_cache": False,  # A hit would write no wrapper, and a real card must never be served a stand-in's.
    "fx_graph_remote_cache": False,
    "joint_graph_constant_folding": False,  # It allocates on the device.
}


def working_on(device: torch.device) -> Any:
    """There is no card to make current."""
    return contextlib.nullcontext()


def runner(card: Any) -> Any:
    """A stand-in runs no trials, so each op gets the first of its candidates."""
    return None


@contextlib.contextmanager
def on_gpu(module: fx.GraphModule, inputs: Sequence[Any], target: str) -> Iterator[list[Any]]:
    """Moves a Dynamo graph that was traced on the CPU to a stand-in GPU, and yields its fake inputs."""
    if torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        raise MissingCompilerError(
            f"Emitting for {target} needs a CUDA build of torch and its Triton, though no GPU. "
            "On Linux, pip install torch gives both."
        )
    for graph in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in graph.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _moved_argument)
        graph.recompile()
    placeholders = module.graph.find_nodes(op="placeholder")
    card = contextlib.nullcontext() if target == REAL else answering_for(target)
    meshes = mock.patch.object(DeviceMesh, "device_type", _GPU.type)  # A DTensor moves its part to its mesh's device.
    with card, meshes, torch._inductor.config.patch(_SETTINGS), _same_autocast():
        yield [_moved_input(node, value) for node, value in zip(placeholders, inputs, strict=True)]


def wrapper_source(compile_graph: Callable[[], Any]) -> str:
    """Stops Inductor once it has written the wrapper, before it loads that and asks for a driver."""

    def stop(graph: Any) -> None:
        raise _Written(graph.codegen()[0].value)

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", stop):
            compile_graph()
    except _Written as written:
        return written.args[0]
    raise AssertionError("Inductor returned without writing a wrapper")


class _Written(BaseException):
    """Not an Exception, which Inductor would catch and report as a failure."""


def _moved_argument(argument: Any) -> Any:
    return _GPU if isinstance(argument, torch.device) and argument.type == "cpu" else argument


def _moved_input(placeholder: fx.Node, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return _on_gpu(placeholder.meta["example_value"])  # That has the symbolic sizes.


def _on_gpu(traced: Any) -> Any:
    if not isinstance(traced, Tensor):  # a DTensor's mesh
        return traced
    if is_traceable_wrapper_subclass(traced):
        return transform_subclass(traced, lambda name, part: _on_gpu(part))
    return torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=_GPU)


@contextlib.contextmanager
def _same_autocast() -> Iterator[None]:
    """torch.autocast("cuda") turns itself off where there is no GPU, so this sets the state directly."""

    def set_state(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)

    saved, wanted = ((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu"))
    set_state(*wanted)
    try:
        yield
    finally:
        set_state(*saved)


@contextlib.contextmanager
def answering_for(target: str) -> Iterator[None]:
    """torch.cuda.is_available() is left alone: fake tensors rely on it to keep away from the driver."""
    card = CARDS[target]
    major, minor = divmod(card.capability, 10)
    properties = types.SimpleNamespace(
        name="a stand-in card",
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=1 << 16,
        warp_size=32,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": properties,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": card.capability >= 80,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": f"stand-in sm_{card.capability}",
        "torch._inductor.async_compile.AsyncCompile.wakeup": None,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(mock.patch("quantpass.lowering.triton.cards.working_on", working_on))
        stack.enter_context(mock.patch("quantpass.lowering.triton.choosing.trials.runner_for", runner))
        stack.enter_context(torch._inductor.config.patch(compile_threads=1))  # Workers would compile for the card.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused kernels cannot be interpreted.
        DeviceProperties.create.cache_clear()
        stack.callback(DeviceProperties.create.cache_clear)
        yield
