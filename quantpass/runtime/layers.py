"""Whole layers, made of the ops in ops.py."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.core import numerics
from quantpass.core.formats import Format
from quantpass.core.geometry import Axis, Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.runtime import ops

# `linear`, with its scheme and its format given.
Multiply = Callable[[Tensor, QuantizedWeight, Tensor | None, Geometry | None], Tensor]


def linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    geometry: Geometry | None = None,
    *,
    scheme: Scheme,
    rows: Format,
    kernel: str | None = None,
) -> Tensor:
    """A layer on x [M, K], or with `geometry` on each window of some images. `rows` is the format of x's codes.

    A scale for each pixel would not factor out of the sum over a window, so each image has one.
    """
    x = x if weight.order is None else x[..., weight.order]
    flat, is_images = x.reshape(-1, x.shape[-1]), geometry is not None

    def quantized(scale: Tensor | None) -> ops.Four:
        return ops.quantize(flat, rows.name, scheme.rotate, weight.pre_scale, weight.mean, scale, row_major=is_images)

    def of_images(scales: Tensor) -> Tensor:
        return scales.view(x.shape[0], math.prod(x.shape[1:-1])).amax(1)

    results, shared = quantized(weight.input_scale if scheme.activations == "static" else None), None
    if scheme.activations == "dynamic" and scheme.activation_scale == "tensor":
        results = quantized(F.pad(results[ops.SCALES], (0, 1), value=numerics.SMALLEST_SCALE).amax(0, keepdim=True))
    elif is_images and rows.has_scales and scheme.activations != "static":
        results = quantized(shared := of_images(results[ops.SCALES]))
    codes, scales = results[ops.CODES], results[ops.SCALES] if rows.has_scales else None
    if geometry is not None:
        codes = ops.windows(codes.view(*x.shape[:-1], codes.shape[1]), geometry.encode())
        if scales is not None:
            shared = of_images(scales) if shared is None else shared
            scales = shared[:, None].expand(-1, math.prod(geometry.outputs(x.shape)[1:])).reshape(-1)
    offsets = None if weight.mean is None else results[ops.ROW_OFFSETS]
    return ops.scaled_mm(
        codes, scales, [weight.codes], [weight.scales], [bias], x.dtype, scheme.dtype, offsets, kernel=kernel
    )


def convolution(
    images: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    layout: WeightLayout,
    multiply: Multiply,
) -> Tensor:
    """The images and the result have their channels last. Each group is a layer of its own."""
    if len(geometry.axes) == 1 and layout is WeightLayout.FILTERS:
        stretches, within = _stretches(images, geometry.axes[0])
        y = _by_groups(stretches.flatten(0, 1), weight, bias, within, groups, layout, multiply)
        y = y.view(images.shape[0], stretches.shape[1] * y.shape[1], y.shape[2])
        return y[:, torch.arange(geometry.outputs(images.shape)[1], device=y.device)]  # A slice would add a guard.
    return _by_groups(images, weight, bias, geometry, groups, layout, multiply)


def _stretches(clips: Tensor, axis: Axis) -> tuple[Tensor, Geometry]:
    """Cuts clips into overlapping stretches of about two windows, which then count as images.

    Sound has quiet parts, and a later norm makes them loud. One scale for a clip left wav2vec2 at 15 dB.
    """
    outputs, length = -(-axis.span // axis.stride), clips.shape[1]
    starts = torch.arange((axis.outputs(length) + outputs - 1) // outputs, device=clips.device) * (
        outputs * axis.stride
    )
    places = starts[:, None] + torch.arange((outputs - 1) * axis.stride + axis.span, device=clips.device) - axis.padding
    is_inside = (places >= 0) & (places < length)
    stretches = torch.where(is_inside[..., None], clips[:, places * is_inside], 0)
    return stretches, Geometry((axis._replace(padding=0),))


def _by_groups(
    images: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    layout: WeightLayout,
    multiply: Multiply,
) -> Tensor:
    results, channels, n = [], images.shape[-1] // groups, weight.codes.shape[0] // groups
    for group in range(groups):
        own, parts, addend = images, weight, bias
        if groups > 1:
            own, kept = images[..., group * channels : (group + 1) * channels], slice(group * n, (group + 1) * n)
            parts = weight._replace(codes=weight.codes[kept], scales=weight.scales[kept])
            addend = None if bias is None else bias[kept]
        if layout is WeightLayout.PATCHES:
            results.append(multiply(geometry.patches(own), parts, addend, None))
        else:
            pre_scale = None if weight.pre_scale is None else weight.pre_scale[:channels]
            results.append(multiply(own, parts._replace(pre_scale=pre_scale), addend, geometry))
    y = results[0] if groups == 1 else torch.cat(results, 1)
    return y.view(*geometry.outputs(images.shape), n * groups)
