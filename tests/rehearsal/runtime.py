"""Answers for `torch.cuda`: one card, whose streams have always finished their work."""

import contextlib
import contextvars
import types
from unittest import mock

import torch

import rehearsal

CAPTURING = contextvars.ContextVar("capturing", default=False)
is_capturing = CAPTURING.get
_pinned = {}  # the size of each span of pinned memory, by its address


class Event:
    def __init__(self, *args, **settings):
        pass

    def record(self, stream=None):
        pass

    wait = synchronize = record


class Stream(torch.Stream):
    def __new__(cls, device=None, **settings):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=torch._C._autograd.DeviceType.CUDA.value)

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self, other=None):
        pass

    wait_event = wait_stream = synchronize


class Current(contextlib.nullcontext):
    """Makes a device or a stream the current one."""

    def __init__(self, *args):
        super().__init__()


class CUDAGraph:
    def __init__(self, *args, **settings):
        rehearsal.needs_a_card("a CUDA graph")


def _register(address, size, flags):
    _pinned[address] = size
    return 0


def _pin(tensor, device=None):
    copy = tensor.clone()
    _register(copy.data_ptr(), copy.nbytes, 0)
    return copy


def _is_pinned(tensor, device=None):
    address = torch._C._data_address(tensor)
    return tensor.is_cpu and any(0 <= address - start < size for start, size in _pinned.items())


def refused(reason):
    return lambda *args, **kwargs: rehearsal.needs_a_card(reason)


@contextlib.contextmanager
def installed():
    state, runtime = torch.zeros(16, dtype=torch.uint8), types.SimpleNamespace()
    runtime.cudaHostRegister, runtime.cudaHostUnregister = _register, _pinned.pop
    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("_lazy_init", "_lazy_call", "_sleep", "synchronize", "set_device", "set_stream")),
        **dict.fromkeys(("set_rng_state", "empty_cache")),
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_name": "A stand-in card",
        "get_rng_state": state,
        "cudart": runtime,
        "current_stream": Stream(),
        "default_stream": Stream(),
    }
    functions = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    functions |= dict.fromkeys(("device", "stream", "_DeviceGuard"), Current)
    functions |= {"Stream": Stream, "Event": Event, "is_current_stream_capturing": is_capturing}
    functions |= {"CUDAGraph": CUDAGraph, "memory_allocated": refused("its allocator")}
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch, "Event", Event),
        mock.patch.multiple(torch.Tensor, pin_memory=_pin, is_pinned=_is_pinned),
    ):
        yield
