"""Teaches Inductor our ops. Each kind of device is one row of DEVICES."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V

from quantpass.core import compat, formats, numerics
from quantpass.core.formats import FLOATS
from quantpass.errors import QuantpassError
from quantpass.lowering import cpu, offloading, triton  # noqa: F401 (offloading registers its lowerings)
from quantpass.lowering.cache_tag import SourceTag
from quantpass.lowering.cpu import images
from quantpass.lowering.cpu.attention import lower_attention, lower_attention_to_codes
from quantpass.lowering.cpu.cache import lower_from_cache, lower_to_cache
from quantpass.lowering.cpu.chain import lower_chain
from quantpass.lowering.cpu.indices import lower_checked_indices
from quantpass.lowering.dequantize import lower_dequantize
from quantpass.lowering.operands import Device, ExpertGemm, Gemm, Quantize, dense_rows, empty
from quantpass.lowering.triton.cards import VENDOR
from quantpass.runtime import cache_ops, fused_ops, image_ops, ops

DEVICES: dict[str, Device] = {"cpu": cpu.DEVICE, "cuda": triton.DEVICE}

_HOOK = "post_grad_custom_post_pass"
_SETTINGS = {
    "freezing": False,  # It would turn the weights into float constants.
    "shape_padding": False,  # It would pad the weights inside the graph, and time matmuls to decide.
}


def inductor_settings(
    inputs: Sequence[Any], options: Mapping[str, Any], *last_passes: Any, facts: str = ""
) -> dict[str, Any]:
    """Inductor's options for one graph. They hold only while that graph compiles."""
    settings = dict(_SETTINGS)
    for device in {tensor.device for tensor in inputs if isinstance(tensor, torch.Tensor)}:
        if device.type in DEVICES:
            settings |= DEVICES[device.type].settings
    settings |= options
    return settings | {_HOOK: SourceTag(settings.get(_HOOK, getattr(config, _HOOK)), last_passes, facts)}


def without_facts() -> Any:
    """Leaves the recipe and the weights' names out of Inductor's cache key.

    After the passes the graph alone determines the code, so layers with other names can share Inductor's result.
    """
    tag = getattr(config, _HOOK)
    return config.patch({_HOOK: SourceTag(tag.replaced, tag.last)})


@contextlib.contextmanager
def working_on(inputs: Sequence[Any]) -> Iterator[None]:
    """Makes the inputs' card the current one, so that compiling for it touches no other."""
    card = next((tensor.device for tensor in inputs if isinstance(tensor, torch.Tensor) and tensor.is_cuda), None)
    with contextlib.nullcontext() if card is None else DEVICES["cuda"].working_on(card):
        yield


_lowers = functools.partial(register_lowering, type_promotion_kind=None)


@_lowers(ops.DEQUANTIZE)
def _dequantize(
    codes: Any, scales: Any, pre_scale: Any, mean: Any, input_scale: Any, order: Any, *settings: Any
) -> Any:
    if order is not None or not _has_kernels(codes.get_device()):
        return fallback_handler(ops.DEQUANTIZE, False)(codes, scales, pre_scale, mean, input_scale, order, *settings)

    def rotated(x: Any) -> Any:
        # Every device lays float rows out row-major. Plain Inductor ops need no check on a GPU.
        return _quantized(Quantize.of(x, FLOATS[torch.float32].name, True, kernel=VENDOR))[0]

    return lower_dequantize(rotated, codes, scales, pre_scale, mean, *settings)


@_lowers(ops.QUANTIZE)
def _quantize(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return _quantized(Quantize.of(**_arguments(ops.QUANTIZE, args, kwargs)))


def _quantized(call: Quantize) -> tuple[Any, ...]:
    if call.m == 0:
        return call.results(empty(call.device, call.format.storage, [0, numerics.padded(call.k)]))
    return call.results(_named_after_op(DEVICES[call.device.type].quantize(call)))


@_lowers(ops.WINDOWS)
def _windows(codes: Any, geometry: Any) -> Any:
    """The images stand for their windows. `Gemm.of` finds the geometry in the graph."""
    return ir.TensorBox(ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(codes)))


@_lowers(ops.SCALED_MM)
def _scaled_mm(*args: Any, **kwargs: Any) -> Any:
    call = Gemm.of(**_arguments(ops.SCALED_MM, args, kwargs))
    if call.m == 0:
        return empty(call.device, call.dtype, call.layout.size)
    return _named_after_op(DEVICES[call.device.type].scaled_mm(call))


@_lowers(ops.EXPERT_MM)
def _expert_mm(*args: Any, **kwargs: Any) -> Any:
    given = _arguments(ops.EXPERT_MM, args, kwargs)
    given |= {name: formats.BY_NAME[given[name]] for name in ("format", "rows")}
    call = ExpertGemm(**given | {name: dense_rows(each) for name, each in given.items() if isinstance(each, ir.IRNode)})
    if call.layout.size[0] == 0:
        return empty(call.layout.device, call.dtype, call.layout.size)
    return _named_after_op(DEVICES[call.layout.device.type].expert_mm(call))


def _arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, with the kernel that is to run. Each op takes its rows first."""
    given = compat.arguments_by_name(op, args, kwargs)
    if args[0].get_size()[0] == 0:
        return given
    return given | {"kernel": DEVICES[args[0].get_device().type].kernel(V.graph.current_node, given.get("kernel"))}


@_lowers(ops.ATTENTION)
def _attention(*args: Any, **kwargs: Any) -> Any:
    return _named_after_op(lower_attention(*args, **kwargs))


@_lowers(fused_ops.ATTENTION_TO_CODES)
def _attention_to_codes(*args: Any) -> tuple[Any, Any]:
    codes, scales = lower_attention_to_codes(*args)
    return _named_after_op(codes), scales


@_lowers(cache_ops.TO_CACHE)
def _to_cache(x: Any) -> Any:
    return _cache_op(cache_ops.TO_CACHE, lower_to_cache, x)


@_lowers(cache_ops.FROM_CACHE)
def _from_cache(*args: Any) -> Any:
    return _cache_op(cache_ops.FROM_CACHE, lower_from_cache, *args)


def _cache_op(op: Any, on_cpu: Any, *args: Any) -> Any:
    """For a GPU our passes have replaced the op, so it comes here only from plain torch.compile."""
    has_kernel = args[0].get_device().type == "cpu" and args[-1].get_dtype() in FLOATS
    return _named_after_op(on_cpu(*args)) if has_kernel else fallback_handler(op, False)(*args)


_lowers(cache_ops.WHOLE_MASK)(fallback_handler(cache_ops.WHOLE_MASK, False))


@_lowers(fused_ops.CHAIN)
def _chain(inputs: Sequence[Any], text: str) -> list[Any]:
    first, *rest = lower_chain(inputs, fused_ops.Chain.decode(text))
    return [_named_after_op(first), *rest]


@_lowers(image_ops.IMAGE_CHAIN)
def _image_chain(inputs: Sequence[Any], text: str) -> list[Any]:
    if not images.needs_own_kernel():
        return images.call_library(inputs, text)
    first, *rest = images.lower_image_chain(inputs, fused_ops.Chain.decode(text))
    return [_named_after_op(first), *rest]


@_lowers(ops.CHECKED_INDICES)
def _checked_indices(indices: Any, size: Any, wraps: bool) -> Any:
    return indices if indices.get_numel() == 0 else _named_after_op(lower_checked_indices(indices, size, wraps))


def _has_kernels(device: torch.device) -> bool:
    try:
        DEVICES[device.type].check(device)
    except (KeyError, QuantpassError):
        return False
    return True


def _named_after_op(result: Any) -> Any:
    """Inductor would also name the kernel after the ops that made its inputs, which run elsewhere."""
    if not ir.is_storage_and_layout(result):  # Plain Inductor ops have no kernel yet.
        return result
    buffer = V.graph.get_buffer(result.get_name())
    buffer.origins.clear()
    buffer.origins.add(V.graph.current_node)
    return result
