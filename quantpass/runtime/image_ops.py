"""The CPU's ops on images, [batch, channels, *positions]. Their bodies are the definitions.

An `image_chain` is a list of steps. Each is one of `STEPS`, then a formula of its result and some `operands`, and then
a rounding to its `dtype`. All else is in fp32, whatever the model's type.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from quantpass.core import compat, formats, formulas, numerics
from quantpass.core.formats import Format
from quantpass.core.geometry import Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.core.numerics import QuantizedWeight
from quantpass.recipe import Scheme
from quantpass.runtime.fused_ops import Chain, Value

aten = torch.ops.aten
Shape = tuple[Any, ...]
FP32, BF16 = (formats.FLOATS[dtype].name for dtype in (torch.float32, torch.bfloat16))
# The kernels read float filters where they lie, in whole tiles.
_SPARE_FILTERS, _LINE_WORDS = 31, 16


def float_filters(format: str, channels: int, taps: int) -> tuple[int, int]:
    """For a convolution that stays in float: how many values each tap has in a row of its matrix, and the row has."""
    in_word = 4 // formats.BY_NAME[format].storage.itemsize
    width = channels + -channels % in_word
    return width, taps * width + -(taps * width) % (_LINE_WORDS * in_word)


def filter_matrix(filters: Any, shape: Sequence[int], format: str, call: Callable[..., Any] = operator.call) -> Any:
    """From filters of that format and shape. `call(op, *args)` runs each op."""
    (n, channels, *taps), order = shape, [0, *range(2, len(shape)), 1]
    filters = call(aten.permute.default, filters, order)
    width, depth = float_filters(format, channels, math.prod(taps))
    rows = call(aten.reshape.default, call(aten.constant_pad_nd.default, filters, [0, width - channels]), [n, -1])
    return call(aten.constant_pad_nd.default, rows, [0, depth - math.prod(taps) * width, 0, _SPARE_FILTERS])


def layer_arguments(
    weight: QuantizedWeight, bias: Any, filters: int, groups: int, scheme: Scheme, rows: Format, *where: Any
) -> dict[str, Any]:
    """Those of `CONVOLVE` after the images, in order. `where` is the geometry and the layout.

    One scale for each image lets all its windows share their codes. But sound has quiet parts, which a later norm makes
    loud, so there each window has its own: one scale for a clip left wav2vec2 at 15 dB.
    """
    geometry, layout = where
    own = "window" if len(geometry.axes) == 1 or layout is WeightLayout.PATCHES else "image"
    scaling = "static" if scheme.activations == "static" else "batch" if scheme.activation_scale == "tensor" else own
    tensors = {"weight": weight.codes, "weight_scales": weight.scales, "bias": bias, "pre_scale": weight.pre_scale}
    tensors["scale"] = weight.input_scale if scaling == "static" else None
    sizes = {"filters": int(filters), "groups": groups, "geometry": geometry.encode()}
    numbers = {"format": scheme.dtype, "rows": rows.name, "rotate": scheme.rotate}
    return tensors | sizes | numbers | {"scaling": scaling if rows.has_scales else "none"}


def takes(geometry: Geometry, layout: WeightLayout) -> bool:
    """Whether `convolve` can run a layer. Patches are rotated whole, so they are the rows of a linear layer."""
    return layout is WeightLayout.FILTERS or geometry.taps == 1


def _convolve(x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Any, groups: int, **given: Any) -> Tensor:
    n, where = given["filters"] // groups, Geometry.decode(given["geometry"])
    if given["format"] in (FP32, BF16):
        (taps, *settings), channels = zip(*where.axes, strict=True), x.shape[1] // groups
        width, _ = float_filters(given["format"], channels, where.taps)
        filters = weight[: n * groups, : where.taps * width].view(n * groups, *taps, width)[..., :channels]
        x, filters = x.to(weight.dtype).float(), filters.float().movedim(-1, 1)
        y = aten.convolution(x, filters, None, *settings, False, [0] * len(taps), groups).movedim(1, -1) * weight_scales
    else:
        layers = zip(x.chunk(groups, 1), weight.split(n), weight_scales.split(n), strict=True)
        y = torch.cat([_product(*layer, where, **given) for layer in layers], 1)
        y = y.view(*where.outputs(x.movedim(1, -1).shape), n * groups)
    return (y if bias is None else y + bias).movedim(-1, 1)


def _product(x: Tensor, weight: Tensor, weight_scales: Tensor, where: Geometry, **given: Any) -> Tensor:
    rows, images, pre_scale = formats.BY_NAME[given["rows"]], x.movedim(1, -1), given["pre_scale"]
    pixels = images.flatten(0, -2) if pre_scale is None else images.flatten(0, -2) * pre_scale[: x.shape[1]]
    pixels = numerics.transform(pixels, given["rotate"])
    pixels = numerics.held(pixels) if rows is formats.INT8 else pixels
    windows, scales = where.windows(pixels.view(*images.shape[:-1], pixels.shape[1])), None
    if given["scaling"] == "window":
        scales = numerics.row_scales(windows, rows)
    elif given["scaling"] != "none":
        scales = numerics.row_scales(pixels, rows).view(len(x), math.prod(x.shape[2:])).amax(1)
        scales = scales.amax().expand(len(x)) if given["scaling"] == "batch" and len(x) else scales
        scales = scales * 0 + given["scale"] if given["scaling"] == "static" else scales
        scales = scales.repeat_interleave(math.prod(where.outputs(images.shape)[1:]))
    codes = windows.to(rows.storage) if scales is None else rows.encode(windows, scales)
    return numerics.scaled_mm(codes, scales, None, weight, weight_scales, None, formats.BY_NAME[given["format"]])


def _pool(x: Tensor, geometry: Sequence[int], is_maximum: bool) -> Tensor:
    """An average counts the padding."""
    where = Geometry.decode(geometry)
    padding = [axis.padding for axis in reversed(where.axes) for _ in range(2)]
    x = F.pad(x, padding, value=-math.inf if is_maximum else 0)
    for place, axis in enumerate(where.axes, 2):
        x = x.unfold(place, axis.span, axis.stride)[..., :: axis.dilation]
    windows = x.flatten(-len(where.axes))
    return windows.amax(-1) if is_maximum else windows.sum(-1) * (1 / where.taps)


def _windows_shape(x: Shape, geometry: Sequence[int], **_: Any) -> Shape:
    return *x[:2], *Geometry.decode(geometry).outputs((x[0], *x[2:], x[1]))[1:]


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    axes = max(map(len, shapes))
    columns = zip(*((1,) * (axes - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if not is_one(size)), 1) for sizes in columns)


class _Step(NamedTuple):
    compute: Callable[..., Tensor]
    shape: Callable[..., Shape] = lambda x, **_: x  # from the same arguments, with a shape for each tensor


STEPS = {
    "map": _Step(lambda x: x),
    "convolve": _Step(_convolve, lambda x, filters, **given: (x[0], filters, *_windows_shape(x, **given)[2:])),
    "pool": _Step(_pool, _windows_shape),
    "upsample": _Step(
        lambda x, factors: F.interpolate(x, scale_factor=[float(each) for each in factors]),
        lambda x, factors: (*x[:2], *(size * factor for size, factor in zip(x[2:], factors, strict=True))),
    ),
    "mean": _Step(lambda x: x.mean(list(range(2, x.dim())), True), lambda x: (*x[:2], *[1] * (len(x) - 2))),
    "group_norm": _Step(lambda x, groups, eps: torch.group_norm(x, groups, None, None, eps)),
    "cat": _Step(lambda x: torch.cat(x, 1), lambda x: (x[0][0], sum(each[1] for each in x), *x[0][2:])),
    "channels": _Step(lambda x, first, count: x[:, first : first + count], lambda x, count, **_: (x[0], count, *x[2:])),
}
ENDING: dict[str, Any] = {"formula": "", "operands": (), "dtype": torch.float32, "channels_last": False}


def shapes_in(chain: Chain, inputs: Sequence[Sequence[Any]]) -> list[Shape]:
    """Those of all a chain's values. It adds no guard on a symbolic size."""
    shapes = list(map(tuple, inputs))
    for name, given in chain.steps:
        own, ending = _arguments(given, shapes)
        shapes.append(broadcast([STEPS[name].shape(**own), *ending["operands"]]))
    return shapes


def multiply_adds(inputs: Sequence[Tensor], steps: str) -> Any:
    chain = Chain.decode(steps)
    shapes = shapes_in(chain, [each.shape for each in inputs])
    layers = [
        (given, shape)
        for (name, given), shape in zip(chain.steps, shapes[len(inputs) :], strict=True)
        if name == "convolve"
    ]
    return sum(math.prod(shape) * shapes[given["weight"]][1] for given, shape in layers)


def _arguments(given: Mapping[str, Any], values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own = pytree.tree_map_only(Value, values.__getitem__, dict(given))
    return own, {name: own.pop(name, default) for name, default in ENDING.items()}


def strides_of(shape: Shape, channels_last: bool) -> Shape:
    positions = [math.prod(shape[axis + 1 :]) for axis in range(1, len(shape))]
    inner = (1, *(stride * shape[1] for stride in positions[1:])) if channels_last else positions
    return math.prod(shape[1:]), *inner


def output_layouts(chain: Chain, shapes: Sequence[Shape]) -> list[tuple[Shape, Shape, torch.dtype]]:
    steps = [(shapes[number], ENDING | chain.steps[number - len(shapes)][1]) for number in chain.outputs]
    return [(shape, strides_of(shape, own["channels_last"]), own["dtype"]) for shape, own in steps]


def blanks(inputs: Sequence[Tensor], steps: str) -> list[Tensor]:
    chain = Chain.decode(steps)
    layouts = output_layouts(chain, shapes_in(chain, [each.shape for each in inputs]))
    return [inputs[0].new_empty_strided(*layout, dtype=dtype) for *layout, dtype in layouts]


def _chained(inputs: Sequence[Tensor], steps: str) -> list[Tensor]:
    chain, values = Chain.decode(steps), list(inputs)
    for name, given in chain.steps:
        own, ending = _arguments(given, values)
        y = STEPS[name].compute(**own | {"x": pytree.tree_map(Tensor.float, own["x"])})
        y = formulas.on_tensors(ending["formula"], y, *(each.float() for each in ending["operands"]))
        values.append(y.to(ending["dtype"]))
    return [blank.copy_(values[number]) for blank, number in zip(blanks(inputs, steps), chain.outputs, strict=True)]


def one_step(name: str, **given: Any) -> tuple[list[Tensor], str]:
    """The arguments of `image_chain` for a lone step."""
    tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
    settings = {
        key: tuple(each) if isinstance(each, list) else each for key, each in given.items() if key not in tensors
    }
    return list(tensors.values()), _encoded(name, *tensors, **settings)


@functools.lru_cache(maxsize=1024)
def _encoded(name: str, *tensors: str, **settings: Any) -> str:
    """Uncompiled layers ask at each call."""
    numbered = {key: Value(number) for number, key in enumerate(tensors)}
    return Chain([(name, numbered | settings)], [Value(len(tensors))]).encode()


def _as_op(name: str, schema: str) -> Any:
    """A step as an op of its own, which `chain_images` takes out of every graph again."""

    def run(body: Callable[..., list[Tensor]], *args: Any, **kwargs: Any) -> Tensor:
        return body(*one_step(name, **compat.arguments_by_name(op, args, kwargs)))[0]

    schema = f"(Tensor x, {schema}, ScalarType dtype, bool channels_last) -> Tensor"
    definition = functools.partial(run, _chained)
    torch.library.custom_op(f"quantpass::{name}", definition, mutates_args=(), schema=schema).register_fake(
        functools.partial(run, blanks)
    )
    op = getattr(torch.ops.quantpass, name).default
    return op


CONVOLVE = _as_op(
    "convolve",
    "Tensor weight, Tensor weight_scales, Tensor? bias, Tensor? pre_scale, Tensor? scale, int filters, int groups, "
    "int[] geometry, str format, str rows, bool rotate, str scaling",
)
GROUP_NORM = _as_op("group_norm", "int groups, float eps")

torch.library.custom_op("quantpass::image_chain", _chained, mutates_args=()).register_fake(blanks)
IMAGE_CHAIN = torch.ops.quantpass.image_chain.default
