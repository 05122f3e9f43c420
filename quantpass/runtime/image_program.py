"""Writes an image chain as the numbers that kernels/image_program.h reads. The fields here are in the same order.

A step's result is kept only in the forms that later steps read: floats, or a quantized convolution's prepared input.
Joining and splitting channels copies nothing.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from quantpass.core import formats, numerics
from quantpass.core.geometry import Axis, Geometry
from quantpass.runtime.fused_ops import Chain
from quantpass.runtime.image_ops import BF16, ENDING, FP32, Shape, float_filters, is_one, shapes_in, strides_of
from quantpass.runtime.instructions import float_bits, instructions_for

_TYPES = torch.float32, torch.bfloat16, torch.float16, "held", "codes", "rotated"
_SCALINGS = "none", "window", "image", "batch", "static"
_KINDS = "map", "convolve", "depthwise", "maximum", "sum", "mean", "moments"
_NONE = -1


class Input(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    channels_last: bool


@dataclasses.dataclass(eq=False)
class _Value:
    type: Any
    shape: Shape
    tensor: int = _NONE
    channels_last: bool = False
    scaling: tuple[int, ...] = (0, 0, 0, _NONE, _NONE)  # its kind, the largest code, the rotation and the two vectors
    step: "_Step | None" = None  # that computes it


class _Slice(NamedTuple):
    value: _Value
    first: int
    channels: int


@dataclasses.dataclass(eq=False)
class _Step:
    kind: str
    shape: Shape
    slices: list[list[_Slice]]  # for each register from the first on
    formulas: list[tuple[str, int]]  # applied in turn, each with the next so many of those registers
    source: _Slice | None = None
    axes: Sequence[Sequence[int]] = ()
    layer: Sequence[int] = (_NONE, 0, _NONE, _NONE, _NONE, 0)
    residual: _Value | None = None
    has_relu: bool = False
    norm: tuple[int, int] = (1, 0)
    floats: _Value | None = None
    prepared: _Value | None = None


def multipliers(chain: Chain) -> list[tuple[str, str]]:
    """The formats of the rows and the weights that its convolutions need. Floats are always there, to share a build."""
    used = {(given["rows"], given["format"]) for name, given in chain.steps if name == "convolve"}
    return sorted(used | {(FP32, FP32), (BF16, BF16)})


def program(chain: Chain, inputs: Sequence[Input]) -> list[Any]:
    """Its tensors are the inputs and then the outputs. Sizes may be symbolic."""
    writer = _Writer(chain, inputs)
    for number, (name, given) in enumerate(chain.steps, len(inputs)):
        writer.add(number, name, ENDING | given)
    return _numbers(writer.steps, writer.shapes[chain.outputs[0]][0])


class _Writer:
    def __init__(self, chain: Chain, inputs: Sequence[Input]) -> None:
        self.chain, self.inputs = chain, inputs
        self.shapes = shapes_in(chain, [each.shape for each in inputs])
        self.steps: list[_Step] = []
        self.results: dict[int, list[_Slice]] = {}
        self.copies: dict[Any, _Value] = {}

    def add(self, number: int, name: str, given: dict[str, Any]) -> None:
        shape, is_output = self.shapes[number], number in self.chain.outputs
        parts = [part for each in pytree.tree_leaves(given["x"]) for part in self._read(each, shape, name == "map")]
        result = getattr(self, f"_{name}")(parts, shape, given)
        if isinstance(result, list):
            if not (is_output or given["formula"] or given["dtype"] != torch.float32):
                self.results[number] = result
                return
            result = _Step("map", shape, [result], [])
        result.slices += [self._read(each, shape, True) for each in given["operands"]]
        result.formulas.append((given["formula"], len(given["operands"])))
        if result.kind in ("convolve", "depthwise"):
            _take_first_steps(result)
        tensor = len(self.inputs) + self.chain.outputs.index(number) if is_output else _NONE  # type: ignore[arg-type]
        self.results[number] = self._run(result, _Value(given["dtype"], shape, tensor, given["channels_last"]))

    def _run(self, step: _Step, value: _Value) -> list[_Slice]:
        step.floats, value.step = value, step
        self.steps.append(step)
        return [_Slice(value, 0, value.shape[1])]

    def _read(self, number: int, like: Shape, spreads: bool) -> list[_Slice]:
        """With `spreads`, one channel stands for all those of `like`."""
        if number not in self.results:
            shape, dtype, channels_last = self.inputs[number]
            shape = (1,) * (len(like) - len(shape)) + tuple(shape)
            self.results[number] = [_Slice(_Value(dtype, shape, number, channels_last), 0, int(shape[1]))]
        parts = self.results[number]
        if not spreads or _width(parts) == like[1]:
            return parts
        value = parts[0].value if is_one(parts[0].value.shape[1]) else self._copy(parts, torch.float32)
        return [_Slice(value, 0, int(like[1]))]

    def _copy(self, parts: list[_Slice], type: Any, scaling: tuple[int, ...] = _Value.scaling) -> _Value:
        """The same images in another form. The step that computes them also gives the first prepared one."""
        if (key := (*parts, type, scaling)) not in self.copies:
            value = parts[0].value
            shape, step = (value.shape[0], _width(parts), *value.shape[2:]), value.step
            self.copies[key] = copy = _Value(type, shape, scaling=scaling)
            if isinstance(type, torch.dtype):
                self._run(_Step("map", shape, [parts], []), copy)
            elif _is_whole(parts) and step is not None and step.prepared is None and step.kind != "mean":
                step.prepared = copy
            else:
                self._run(_Step("map", shape, [parts], [], prepared=copy), _Value(torch.float32, shape))
        return self.copies[key]

    def _tiled(self, parts: list[_Slice], dtype: torch.dtype | None = None) -> _Slice:
        """Windows read only the chain's own images, of either type unless one is given. The slice counts words."""
        value, first, channels = parts[0]
        is_own = len(parts) == 1 and value.tensor == _NONE and dtype in (None, value.type)
        if not is_own or (value.type == torch.bfloat16 and not _is_whole(parts)):
            value, first, channels = self._copy(parts, dtype or torch.float32), 0, _width(parts)
        return _Slice(value, first, -(-channels * value.type.itemsize // 4))

    def _map(self, parts: list[_Slice], shape: Shape, given: Any) -> _Step:
        return _Step("map", shape, [parts], [])

    def _cat(self, parts: list[_Slice], shape: Shape, given: Any) -> list[_Slice]:
        return parts

    def _channels(self, parts: list[_Slice], shape: Shape, given: Any) -> list[_Slice]:
        return list(_cut(parts, given["first"], given["count"]))

    def _pool(self, parts: list[_Slice], shape: Shape, given: Any) -> _Step:
        where = Geometry.decode(given["geometry"])
        kind, after = ("maximum", []) if given["is_maximum"] else ("sum", [(f"mul v0 {1 / where.taps}", 0)])
        return _Step(kind, shape, [[]], after, self._tiled(parts), [(*axis, 0) for axis in where.axes])

    def _upsample(self, parts: list[_Slice], shape: Shape, given: Any) -> _Step:
        axes = [(*Axis(), factor.bit_length() - 1) for factor in given["factors"]]
        return _Step("sum", shape, [[]], [], self._tiled(parts), axes)

    def _mean(self, parts: list[_Slice], shape: Shape, given: Any) -> list[_Slice]:
        images = (*shape[:2], *parts[0].value.shape[2:])
        return self._run(_Step("mean", images, [parts], [], norm=(int(shape[1]), 0)), _Value(torch.float32, shape))

    def _group_norm(self, parts: list[_Slice], shape: Shape, given: Any) -> _Step:
        both, n = _Value(torch.float32, (shape[0], 2 * int(shape[1]), 1)), int(shape[1])
        self._run(_Step("moments", shape, [parts], [], norm=(given["groups"], float_bits(given["eps"]))), both)
        return _Step("map", shape, [parts, [_Slice(both, 0, n)], [_Slice(both, n, n)]], [("sub v0 v1; mul v3 v2", 2)])

    def _convolve(self, parts: list[_Slice], shape: Shape, given: Any) -> _Step | list[_Slice]:
        where, groups, rows = Geometry.decode(given["geometry"]), given["groups"], formats.BY_NAME[given["rows"]]
        inputs, n, is_float = _width(parts) // groups, int(shape[1]) // groups, given["format"] in (FP32, BF16)
        depth = float_filters(rows.name, inputs, where.taps)[1] if is_float else where.taps * numerics.padded(inputs)
        tensors = {name: _NONE if given[name] is None else given[name] for name in ("bias", "pre_scale", "scale")}
        multiplier, axes = multipliers(self.chain).index((rows.name, given["format"])), [(*a, 0) for a in where.axes]
        layer = multiplier, depth, given["weight"], given["weight_scales"], tensors["bias"]
        if given["format"] == FP32 and (inputs, n) == (1, 1):
            return _Step("depthwise", shape, [[]], [], self._tiled(parts), axes, (*layer, 0))
        form = "rotated" if rows is not formats.INT8 else "codes" if given["scaling"] == "static" else "held"
        scaling = _SCALINGS.index(given["scaling"]), int(rows.largest or 0), int(given["rotate"])
        scaling += tensors["pre_scale"], tensors["scale"]  # type: ignore[assignment]
        results = []
        for group in range(groups):
            own = list(_cut(parts, group * inputs, inputs))
            source = self._tiled(own, rows.storage) if is_float else _Slice(self._copy(own, form, scaling), 0, inputs)
            step = _Step("convolve", (shape[0], n, *shape[2:]), [[]], [], source, axes, (*layer, group * n))
            if groups == 1:
                return step
            results += self._run(step, _Value(torch.float32, step.shape))
        return results


def _take_first_steps(step: _Step) -> None:
    """A convolution itself can take a ReLU, and the GEMM add a residual first, where that is the whole formula."""
    ((formula, count),), parts = step.formulas, step.slices[-1]
    if step.kind == "convolve" and count == 1 and formula in ("add v0 v1", "add v0 v1; relu v2") and _is_whole(parts):
        if (value := parts[0].value).tensor == _NONE and value.type == torch.bfloat16 and _has_all_pixels(value, step):
            step.residual, step.has_relu, step.slices, step.formulas = value, "relu" in formula, [], []
    elif (formula, count) == ("relu v0", 0):
        step.has_relu, step.formulas = True, []


def _has_all_pixels(value: _Value, step: _Step) -> bool:
    return all(is_one(own) == is_one(other) for own, other in zip(value.shape, step.shape, strict=True))


def _is_whole(parts: Sequence[_Slice]) -> bool:
    return len(parts) == 1 and parts[0].channels == parts[0].value.shape[1]


def _width(parts: Sequence[_Slice]) -> int:
    return sum(int(part.channels) for part in parts)


def _cut(parts: Sequence[_Slice], first: int, count: int) -> Iterator[_Slice]:
    for part in parts:
        if (start := max(first, 0)) < (end := min(first + count, part.channels)):
            yield _Slice(part.value, part.first + start, end - start)
        first -= part.channels


def _sizes(shape: Shape) -> list[Any]:
    """The channels, and always three positions."""
    return [shape[1], *[1] * (5 - len(shape)), *shape[2:]]


def _numbers(steps: Sequence[_Step], images: Any) -> list[Any]:
    last_read: dict[_Value | None, int] = {}
    for place, step in enumerate(steps):
        last_read |= {part.value: place for part in (*pytree.tree_leaves(step.slices, _is_slice), step.source) if part}
        last_read[step.residual] = place
    values: dict[_Value, list[Any]] = {}
    numbers: dict[_Value | None, int] = {None: _NONE}

    def number(value: _Value | None, born: int) -> int:
        if value is not None and value not in numbers:
            numbers[value] = len(values)
            values[value] = [*_value_fields(value), born, last_read.get(value, born)]
        return numbers[value]

    records, slices, instructions = list[Any](), list[list[int]](), list[list[int]]()
    for place, step in enumerate(steps):
        floats, source = step.floats, step.source or (None, 0, 0)
        is_kept = floats is not None and (floats in last_read or (floats.tensor, floats.type) != (_NONE, torch.float32))
        records += [_KINDS.index(step.kind), *_sizes(step.shape)]
        records += [number(floats if is_kept else None, place), number(step.prepared, place)]
        records += [
            numbers[source[0]],
            *source[1:],
            *(*Axis(), 0) * (3 - len(step.axes)),
            *pytree.tree_leaves(step.axes),
        ]
        records += [
            *step.layer,
            numbers[step.residual],
            int(step.has_relu),
            *step.norm,
            len(slices),
            sum(map(len, step.slices)),
        ]
        for register, parts in enumerate(step.slices):
            for index, part in enumerate(parts):
                slices.append([number(part.value, place), *part[1:], register, _width(parts[:index])])
        constants, computing, *registers = instructions_for(tuple(step.formulas))
        records += [len(instructions), len(constants), len(constants) + len(computing), *registers]
        instructions += constants + computing
    counts = images, len(values), len(steps), len(slices)
    return pytree.tree_leaves([counts, list(values.values()), records, slices, instructions])


def _is_slice(item: Any) -> bool:
    return isinstance(item, _Slice)


def _value_fields(value: _Value) -> list[Any]:
    image, channel, *_, pixel = strides_of(value.shape, value.channels_last)
    strides = [0 if is_one(size) else stride for size, stride in zip(value.shape, (image, channel), strict=False)]
    return [_TYPES.index(value.type), *_sizes(value.shape), value.tensor, *strides, pixel, *value.scaling]
