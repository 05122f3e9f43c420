"""Sends a convolution by stored filters to the kernels, from code that our passes never see."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from quantpass.compiler.eager import PLAIN, kernels
from quantpass.core import cpp
from quantpass.core.geometry import Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.offloading.ops import staged
from quantpass.offloading.tensor import OffloadedTensor
from quantpass.plan import beyond_kernels
from quantpass.runtime import image_kernels, image_ops, layers
from quantpass.tensor import QuantizedTensor


def convolve(is_traced: bool, x: Tensor, weight: Any, bias: Tensor | None, *settings: Any) -> Any:
    """`aten.convolution`, or NotImplemented. The float op raises for operands that do not fit."""
    *steps, transposed, _, groups = settings
    layout = weight.whole_layout() if type(weight) is QuantizedTensor else None
    if layout is None or transposed or x.dim() != weight.dim() or x.device.type not in ("cpu", "cuda"):
        return NotImplemented
    geometry, parts, images = Geometry.of(weight.shape[2:], *steps), weight.parts, x.movedim(1, -1)
    given = [each for each in (x, bias) if each is not None]
    fits = layout in (geometry.layout, WeightLayout.FILTERS) and x.shape[1] == groups * weight.shape[1]
    fits = fits and not len(weight) % groups and (bias is None or bias.shape == weight.shape[:1])
    fits = fits and all((each.dtype, each.device) == (weight.dtype, weight.device) for each in given)
    fits = fits and all(axis.stride > 0 and axis.dilation > 0 and axis.padding >= 0 for axis in geometry.axes)
    if (
        not fits
        or min(sizes := geometry.outputs(images.shape)) < 1
        or beyond_kernels(len(weight), layout.sizes(weight.shape)[1], x.dtype)
    ):
        return NotImplemented
    if is_traced and any(map(is_traceable_wrapper_subclass, (*given, parts.codes))):
        return NotImplemented
    if not is_traced and any(type(each) not in PLAIN for each in given):
        return NotImplemented
    scheme, memory_format = kernels.runnable(weight.scheme, x), suggest_memory_format(x)
    with contextlib.ExitStack() as stack:
        if isinstance(parts.codes, OffloadedTensor):
            (codes,) = stack.enter_context(staged([parts.codes.handle], math.prod(sizes) * parts.codes.numel()))
            parts = parts._replace(codes=codes)
        if x.is_cpu and image_ops.takes(geometry, layout):
            layer = parts, bias if bias is None else bias.float(), len(weight), groups
            arguments = image_ops.layer_arguments(
                *layer, scheme, scheme.rows(cpp.float_rows(x.dtype)), geometry, layout
            )
            arguments |= {"dtype": x.dtype, "channels_last": memory_format != torch.contiguous_format}
            run = image_ops.IMAGE_CHAIN if is_traced else image_kernels.run
            return run(*image_ops.one_step("convolve", x=x, **arguments))[0]
        named = kernels.traced_settings(scheme, x) if is_traced else {"scheme": scheme}
        multiply = functools.partial(layers.linear if is_traced else kernels.multiply, **named)
        y = layers.convolution(images.contiguous(), parts, bias, geometry, groups, layout, multiply)
    return y.movedim(-1, 1).contiguous(memory_format=memory_format)
