"""The nodes that can be steps of an image chain."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from quantpass.core import compat
from quantpass.core.formats import FLOATS
from quantpass.core.geometry import Geometry
from quantpass.patterns.nodes import CAST, aten, constant, equal, is_call, is_tensor, keeps_order, source, value
from quantpass.patterns.pointwise import is_readable, number_in
from quantpass.runtime.image_ops import CONVOLVE, GROUP_NORM, broadcast, is_one

POINTWISE = "pointwise"
_MAX_POOL = "prims._low_memory_max_pool_with_offsets.default"


class Step(NamedTuple):
    name: str  # one of `image_ops.STEPS`, or POINTWISE for a part of a formula
    arguments: dict[str, Any]

    @property
    def inputs(self) -> list[fx.Node]:
        found = list[fx.Node]()
        fx.node.map_arg(self.arguments, found.append)
        return found


def match_step(node: fx.Node) -> Step | None:
    if is_call(node, CONVOLVE, GROUP_NORM):
        given = compat.arguments_by_name(node.target, node.args, node.kwargs)
        del given["dtype"], given["channels_last"]
        return Step(node.target._opname, given)  # type: ignore[union-attr]
    if node.op != "call_function" or not _is_images(node):
        return None
    if step := _channels(node):
        return step
    if has_channels_last(node) is None:
        return None
    step = _pool(node) or _upsample(node) or _joined(node) or _pointwise(node)
    return step if step and all(value(each).dtype in FLOATS or step.name == POINTWISE for each in step.inputs) else None


def is_max_pool(node: fx.Node) -> bool:
    """It has two results, of which a step is the first."""
    return str(node.target) == _MAX_POOL


def has_channels_last(node: fx.Node) -> bool | None:
    """None for any other order than that, or channels first."""
    shape, strides = _examples(value(node).shape), _examples(value(node).stride())
    if None in shape + strides:
        return None
    example = torch.empty_strided(shape, strides, device="meta")
    return False if example.is_contiguous() else True if example.movedim(1, -1).is_contiguous() else None


def _examples(sizes: Any) -> list[Any]:
    """The sizes of the traced call. Where an op took two of them as equal, a guard keeps them so."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def _is_images(node: fx.Node) -> bool:
    x = value(node)
    is_float = isinstance(x, Tensor) and x.is_cpu and (x.dtype in FLOATS or x.dtype == torch.bool)
    return is_float and x.dim() in (3, 4, 5) and bool(constant(x.shape[1])) and 0 not in _examples(x.shape)


def _channels(node: Any) -> Step | None:
    whole: Any
    if is_call(node, operator.getitem) and is_call(source(node), aten.split.Tensor, aten.split_with_sizes.default):
        whole, axis = source(source(node)), (*source(node).args, 0)[2]
        first = sum(part.shape[1] for part in value(source(node))[: node.args[1]])
    elif is_call(node, aten.slice.Tensor) and len(node.args) == 4 and not node.kwargs:
        whole, axis, first = node.args[:3]
    else:
        return None
    is_plain = _is_images(whole) and value(node).dtype in FLOATS and not isinstance(first, fx.Node | None)
    if not is_plain or axis % value(node).dim() != 1 or (first := constant(first)) is None:
        return None
    first = max(first + int(value(whole).shape[1]), 0) if first < 0 else first
    return Step("channels", {"x": whole, "first": first, "count": int(value(node).shape[1])})


def _pool(node: Any) -> Step | None:
    axes, is_maximum, args = value(node).dim() - 2, is_call(node, operator.getitem), list[Any](node.args)
    if is_maximum and is_max_pool(source(node)) and len(source(node).users) == 1 and args[1] == 0:
        x, taps, stride, padding, dilation, rounds_up = args[0].args
    elif is_call(node, {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}.get(axes)) and not node.kwargs:
        args += [None, None, [], [0], False, True, None][len(args) :]
        x, taps, stride, padding, rounds_up, counts_padding, divisor = args
        taps, dilation = list(taps) * (axes // len(taps)), [1]
        if divisor or (any(padding) and not counts_padding):
            return None
    else:
        return None
    settings = taps, stride or taps, padding, dilation
    if rounds_up or len(taps) != axes or any(isinstance(number, fx.Node) for each in settings for number in each):
        return None
    return Step("pool", {"x": x, "geometry": Geometry.of(*settings).encode(), "is_maximum": is_maximum})


def _upsample(node: Any) -> Step | None:
    """To the nearest pixel, by powers of two. torch has decomposed it before any table of ours is asked."""
    if node.target is not aten._unsafe_index.Tensor or list(node.args[1][:2]) != [None, None]:
        return None
    x, factors = source(node), []
    for index, old, new in zip(node.args[1][2:], value(x).shape[2:], value(node).shape[2:], strict=False):
        factors += [factor for factor in (1, 2, 4, 8) if equal(old * factor, new) and _counts_by(index, 1 / factor)]
    return (
        Step("upsample", {"x": x, "factors": factors})
        if len(factors) == value(x).dim() - 2 == value(node).dim() - 2
        else None
    )


def _counts_by(index: Any, step: float) -> bool:
    """Whether it is int((i + offset) * step) for each i. With dynamic sizes, the step is computed from their ratio."""
    while is_call(index, aten.unsqueeze.default):
        index = source(index)
    if not is_call(index, CAST) or not is_call(product := source(index), aten.mul.Tensor):
        return False
    counts, given = product.args
    harmless = [(aten.add.Tensor, 0), (aten.add.Tensor, 0.5), (aten.mul.Tensor, 1)]
    while is_call(counts, CAST) or (isinstance(counts, fx.Node) and (counts.target, *counts.args[1:]) in harmless):
        counts = source(counts)
    if not is_call(counts, torch.ops.prims.iota.default) or counts.kwargs["start"] or counts.kwargs["step"] != 1:
        return False
    return bool(given == step or (isinstance(given, fx.Node) and not getattr(value(given), "ndim", 0)))


def _joined(node: Any) -> Step | None:
    axes = value(node).dim()
    if node.target is aten.cat.default and (*node.args, 0)[1] % axes == 1 and all(map(_is_images, node.args[0])):
        return Step("cat", {"x": list(node.args[0])})
    is_mean = node.target is aten.mean.dim and node.args[2:] == (True,) and not node.kwargs
    if is_mean and sorted(axis % axes for axis in node.args[1] or ()) == list(range(2, axes)):
        return Step("mean", {"x": source(node)}) if _is_images(source(node)) else None
    return None


def _pointwise(node: fx.Node) -> Step | None:
    if not is_readable(node):
        return None
    shape = _examples(value(node).shape)
    if keeps_order(node):
        return Step(POINTWISE, {"x": [source(node)]}) if _examples(value(source(node)).shape) == shape else None
    operands = [each for each in node.all_input_nodes if number_in(each) is None]
    if not operands or not all(is_tensor(each) and value(each).is_cpu for each in operands):
        return None
    shapes = [tuple(value(each).shape) for each in operands]
    # A chain finds the step's shape from these alone, so a tensor that is read as a number must not add to it.
    if list(map(is_one, broadcast(shapes))) != list(map(is_one, value(node).shape)):
        return None
    # Each has all the positions, or one value for them all.
    positions = [((1,) * (len(shape) - len(own)) + own)[2:] for own in shapes]
    fits = all(_examples(own) == shape[2:] or all(map(is_one, own)) for own in positions)
    return Step(POINTWISE, {"x": operands}) if fits else None
