"""Whole layers, made of the ops in ops.py."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.core import numerics
from quantpass.core.formats import Format
from quantpass.core.geometry import Axis, Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.runtime import ops

aten = torch.ops.aten
# `linear`, with its scheme and its format given.
Multiply = Callable[[Tensor, QuantizedWeight, Tensor | None, Geometry | None], Tensor]


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **{name: given for name, given in kwargs.items() if given is not None})


def linear(
    x: Any,
    weight: QuantizedWeight,
    bias: Any,
    geometry: Geometry | None = None,
    *,
    scheme: Scheme,
    rows: Format,
    dtype: torch.dtype | None = None,
    kernel: str | None = None,
    call: Callable[..., Any] = _run,
) -> Any:
    """A layer on x [M, K], or with `geometry` on each window of some images. `rows` is the format of x's codes.

    `call(op, *args, **kwargs)` runs each op. The passes give one that adds it to a graph, and nodes for the tensors.
    """
    images = None if geometry is None else x.shape[:-1]
    flat = x if geometry is None else x.reshape(-1, x.shape[-1])
    flat = flat if weight.order is None else call(aten.index.Tensor, flat, [None, weight.order])

    def quantized(scale: Any) -> Callable[[int], Any]:
        vectors = {"pre_scale": weight.pre_scale, "mean": weight.mean, "scale": scale}
        results = call(ops.QUANTIZE, flat, rows.name, scheme.rotate, **vectors, row_major=bool(images) or None)
        return lambda index: call(operator.getitem, results, index)

    shared = shared_scales(lambda: quantized(None)(ops.SCALES), weight.input_scale, scheme, rows, images, call)
    result = quantized(shared)
    codes, scales = result(ops.CODES), result(ops.SCALES) if rows.has_scales else None
    if geometry is not None:
        codes = ops.windows(codes.view(*x.shape[:-1], codes.shape[1]), geometry.encode())
        if scales is not None:  # One given scale becomes NaN for a pixel that is not finite, and so for its image.
            of_images = _of_images(scales, x.shape[:-1]) if _has_one_scale(scheme) else shared
            scales = of_images[:, None].expand(-1, math.prod(geometry.outputs(x.shape)[1:])).reshape(-1)
    layer = [weight.codes], [weight.scales], [bias], dtype or x.dtype, scheme.dtype
    offsets = None if weight.mean is None else result(ops.ROW_OFFSETS)
    return call(ops.SCALED_MM, codes, scales, *layer, row_offsets=offsets, kernel=kernel)


def shared_scales(
    own: Callable[[], Any],
    static: Any,
    scheme: Scheme,
    rows: Format,
    images: Sequence[int] | None,
    call: Callable[..., Any] = _run,
) -> Any:
    """The `scale` that `quantize` is given, or None if each row has its own. `own()` computes those.

    A scale for each pixel would not factor out of the sum over a window, so each image has one.
    """
    if scheme.activations == "static":
        return static
    if _has_one_scale(scheme):  # The padding gives an input with no rows a maximum.
        padded = call(aten.constant_pad_nd.default, own(), [0, 1], numerics.SMALLEST_SCALE)
        return call(aten.amax.default, padded, [0], True)
    return None if images is None or not rows.has_scales else _of_images(own(), images)


def _has_one_scale(scheme: Scheme) -> bool:
    return scheme.activations == "static" or (scheme.activations == "dynamic" and scheme.activation_scale == "tensor")


def _of_images(scales: Tensor, images: Sequence[int]) -> Tensor:
    return scales.view(images[0], math.prod(images[1:])).amax(1)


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
