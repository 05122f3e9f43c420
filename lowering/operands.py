"""The arguments of our ops as Inductor buffers, laid out as every device's kernels expect."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from quantpass.core import compat, formats
from quantpass.core.formats import Format
from quantpass.core.geometry import Geometry
from quantpass.recipe import Scheme
from quantpass.runtime import ops

Buffer = Any  # an Inductor buffer, or a strided view of one


def dense_rows(tensor: Any) -> Buffer:
    """The tensor in memory, with a stride of one along its last axis. Rows may have gaps."""
    if tensor is None:
        return None
    base = tensor.data
    while type(base) is ir.View:  # a reshape
        base = base.data
    if isinstance(base, ir.StorageBox):
        # Left lazy, pointwise work under a reshape would be copied here and recomputed by each later
        # reader, which for a residual stream means every layer. In memory, it is one GEMM's epilogue.
        base.realize()
        if ir.is_storage_and_layout(base):
            ir.as_storage_and_layout(base, want_contiguous=isinstance(base.get_layout(), ir.FlexibleLayout))
    order = list(reversed(range(len(tensor.get_size()))))
    return readable(ir.ExternKernel.realize_input(ir.ExternKernel.require_stride_order(tensor, order)))


def readable(buffer: Buffer) -> Buffer:
    """The buffer itself, or a copy if its last axis has gaps or it is a `view(dtype)`.

    A template's pointer has the type of the storage, whatever the view's.
    """
    known = V.graph.sizevars.statically_known_equals
    has_no_gaps = known(buffer.get_stride()[-1], 1) or known(buffer.get_size()[-1], 1)
    if has_no_gaps and buffer.get_dtype() == V.graph.get_dtype(buffer.get_name()):
        return buffer
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(buffer)))


def contiguous_layout(device: torch.device, dtype: torch.dtype, size: Sequence[Any]) -> Any:
    return ir.FixedLayout(device, dtype, list(size), ir.FlexibleLayout.contiguous_strides(size))


def size_range(size: Any) -> tuple[int, int | None]:
    """The least and the most that a kernel can get for this size, without a guard. None is no limit."""
    low, high = compat.size_range(V.graph.sizevars.shape_env, size)
    # Tracing takes each dynamic size to be 2 or more. Dynamo compiles again for less, and a package cannot.
    return 0 if V.graph.aot_mode and low != high else low, high


def _depth(rows: Buffer) -> int:
    """K. After a flatten it can be a product of dynamic sizes, which the weight's shape fixes."""
    return V.graph.sizevars.guard_int(rows.get_size()[1])


def lowered(op: Any, *args: Any) -> Any:
    """An ATen op on Inductor's tensors."""
    return lowering.lowerings[op](*args)


def empty(device: torch.device, dtype: torch.dtype, size: Sequence[Any]) -> Any:
    return lowering.empty_strided(list(size), ir.FlexibleLayout.contiguous_strides(size), dtype=dtype, device=device)


@dataclasses.dataclass
class Quantize:
    """A call of `ops.quantize`. A template has one output, so the others are buffers that it fills."""

    x: Buffer
    format: Format
    rotate: bool
    pre_scale: Buffer
    mean: Buffer
    scale: Buffer
    steps: list[str]
    eps: float
    operands: list[Buffer]
    norm_dtype: torch.dtype | None
    filled: dict[str, Any]
    row_major: bool
    kernel: str | None

    @classmethod
    def of(cls, x: Any, format: str, rotate: bool, **given: Any) -> "Quantize":
        (m, k), device = x.get_size(), x.get_device()
        wanted = {
            "scales": formats.BY_NAME[format].has_scales and ([m], torch.float32),
            "row_offsets": given.get("mean") is not None and ([m], torch.float32),
            "normed": given.get("keep_norm") and ([m, k], given["norm_dtype"]),
        }
        filled = {name: empty(device, spec[1], spec[0]) for name, spec in wanted.items() if spec}
        return cls(
            dense_rows(x),
            formats.BY_NAME[format],
            rotate,
            pre_scale=dense_rows(given.get("pre_scale")),
            mean=dense_rows(given.get("mean")),
            scale=dense_rows(given.get("scale")),
            steps=(given.get("norm") or "").split(),
            eps=given.get("eps", 0.0),
            operands=[dense_rows(operand) for operand in given.get("operands") or ()],
            norm_dtype=given.get("norm_dtype"),
            filled=filled,
            row_major=bool(given.get("row_major")),
            kernel=given.get("kernel"),
        )

    @property
    def device(self) -> torch.device:
        return self.x.get_device()

    @property
    def m(self) -> Any:
        return self.x.get_size()[0]

    @property
    def k(self) -> int:
        return _depth(self.x)

    @property
    def outputs(self) -> dict[str, Buffer]:
        return {name: ir.ExternKernel.realize_input(tensor) for name, tensor in self.filled.items()}

    @property
    def inputs(self) -> dict[str, Buffer]:
        named = {"x": self.x, "pre_scale": self.pre_scale, "mean": self.mean, "fixed_scale": self.scale}
        named |= {f"operand{i}": operand for i, operand in enumerate(self.operands)}
        return {name: buffer for name, buffer in named.items() if buffer is not None}

    def results(self, codes: Any) -> tuple[Any, ...]:
        return codes, *(self.filled.get(name) for name in ("scales", "row_offsets", "normed"))


@dataclasses.dataclass
class Gemm:
    """A call of `ops.scaled_mm`."""

    codes: Buffer
    scales: Buffer
    weights: list[Buffer]
    weight_scales: list[Buffer]
    biases: list[Buffer]
    dtype: torch.dtype
    format: Format  # of the weights
    row_offsets: Buffer
    gated: bool
    activation: str | None
    kernel: str | None
    m: Any
    geometry: Geometry | None = None  # With this, `codes` are images, and the rows are their windows.
    # For the GPU's `expert_mm`: each row's expert, and how many there are. Each of `weights` is then the whole stack.
    experts: Buffer = None
    count: int = 1

    @classmethod
    def of(cls, codes: Any, weights: Sequence[Any], dtype: torch.dtype, format: str, **given: Any) -> "Gemm":
        matrices = [ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(weight)) for weight in weights]
        weight_scales, biases = (list(map(dense_rows, given[name])) for name in ("weight_scales", "biases"))
        codes = ir.ExternKernel.realize_input(codes)  # Never copied: their layout is the device's own.
        offsets, scales = dense_rows(given.get("row_offsets")), dense_rows(given["scales"])
        settings = given.get("gated", False), given.get("activation"), given.get("kernel")
        node: Any = V.graph.current_node.args[0]
        geometry = None
        if node.target is ops.WINDOWS:
            geometry = Geometry.decode(node.args[1])  # type: ignore[arg-type]
        m = convert_shape_to_inductor(node.meta["val"].shape)[0] if geometry else codes.get_size()[0]
        layer = matrices, weight_scales, biases, dtype, formats.BY_NAME[format]
        return cls(codes, scales, *layer, offsets, *settings, m, geometry)

    @property
    def device(self) -> torch.device:
        return self.codes.get_device()

    @property
    def k(self) -> int:
        return self.format.depth(int(self.weights[0].get_size()[1]))

    @property
    def rows(self) -> Format:
        return formats.of_rows(self.codes.get_dtype(), self.format)

    @property
    def widths(self) -> list[int]:
        if self.experts is not None:
            return [int(self.weights[0].get_size()[0]) // self.count // len(self.weights)] * len(self.weights)
        return [int(weight.get_size()[0]) for weight in self.weights]

    @property
    def output_widths(self) -> list[int]:
        return self.widths[:1] if self.gated else self.widths

    @property
    def layout(self) -> Any:
        return contiguous_layout(self.device, self.dtype, [self.m, sum(self.output_widths)])

    @property
    def inputs(self) -> dict[str, Buffer]:
        named = {"codes": self.codes, "scales": self.scales, "row_offsets": self.row_offsets, "experts": self.experts}
        for i, layer in enumerate(zip(self.weights, self.weight_scales, self.biases, strict=True)):
            if self.experts is None or i == 0:
                named |= zip((f"weight{i}", f"weight_scales{i}", f"bias{i}"), layer, strict=True)
        return {name: buffer for name, buffer in named.items() if buffer is not None}


@dataclasses.dataclass
class ExpertGemm:
    """A call of `ops.expert_mm`."""

    x: Buffer
    experts: Buffer
    weight: Buffer
    weight_scales: Buffer
    count: int
    format: Format
    rows: Format
    rotate: bool
    dtype: torch.dtype
    pre_scale: Buffer = None
    scale: Buffer = None
    gated: bool = False
    activation: str | None = None
    kernel: str | None = None

    @property
    def k(self) -> int:
        return _depth(self.x)

    @property
    def n(self) -> int:
        return int(self.weight.get_size()[0]) // self.count

    @property
    def layout(self) -> Any:
        return contiguous_layout(self.x.get_device(), self.dtype, [self.x.get_size()[0], self.n // (1 + self.gated)])


@dataclasses.dataclass(frozen=True)
class Device:
    """What the passes and the lowerings need to know about one kind of device."""

    quantize: Callable[[Quantize], Any]  # returns the codes
    scaled_mm: Callable[[Gemm], Any]
    expert_mm: Callable[[ExpertGemm], Any]
    weight_only_rows: Callable[[torch.dtype], Format]  # from the type of the layer's output
    check: Callable[..., None]  # raises unless kernels can be built for a device and, if one is given, a float type
    settings: Mapping[str, Any]  # Inductor options
    multiplies: Callable[[torch.device, Format], bool] = lambda device, format: True  # such codes by such codes
    sums_groups: bool = False  # whether int8 rows can meet other tools' groups, which have scales of their own
    convolves: bool = False  # whether it has `image_chain`. Otherwise a convolution is `windows` and `scaled_mm`.
    has_experts: Callable[[torch.device], bool] = lambda device: True  # whether `expert_mm` is fast there
    kernel: Callable[[fx.Node, str | None], str | None] = lambda node, given: None  # for an op, from its own `kernel`
    working_on: Callable[[torch.device], Any] = lambda device: contextlib.nullcontext()  # to compile within

    def runnable(self, scheme: Scheme, device: torch.device) -> Scheme:
        """The scheme as this device runs it."""
        if isinstance(scheme.format, formats.Foreign) and not self.sums_groups:
            return scheme.weight_only()
        if scheme.activations == "float" or self.multiplies(device, scheme.rows(scheme.format)):
            return scheme
        warnings.warn(
            f"{device} has no tensor cores for {scheme.dtype}, so those layers run weight-only. "
            "For speed on this card, use int8.",
            stacklevel=1,
        )
        return scheme.weight_only()

    def rows(self, scheme: Scheme, output: torch.dtype) -> Format:
        """The format of a layer's activation codes."""
        return scheme.rows(self.weight_only_rows(output))
