"""A site is everything that decides which kernel suits one call of an op. Calls with equal sites share a choice.

A kernel has up to three forms (`tiles.Form`): skinny, medium and large. Each has its own tile and range of rows.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from quantpass.core import compat, formats, formulas
from quantpass.core.formats import Format
from quantpass.core.geometry import Geometry
from quantpass.lowering.triton import tiles
from quantpass.lowering.triton.cards import VENDOR, Card, card
from quantpass.runtime import ops

# The arguments whose first axis is the rows.
_BY_ROW = ("x", "codes", "scales", "row_offsets", "experts")
# The rows at which each form of a dynamic kernel is timed, if its range allows.
_TIMED_ROWS = {"skinny": 16, "medium": 256, "large": 4096}
# A multiple of every tile's height.
_WHOLE_TILES = 128


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str  # of the op's argument, or "epilogue"
    shape: tuple[int | None, ...]  # None stands for the number of rows
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The pointwise work after a GEMM. Each operand has either the product's shape or a single row."""

    formula: str
    inputs: tuple[Operand | None, ...]  # None is the product
    dtype: torch.dtype

    @classmethod
    def of(cls, product: fx.Node, formula: str, inputs: Sequence[fx.Node], dtype: torch.dtype) -> "Epilogue":
        result = product.meta["val"]

        def operand(tensor: Tensor) -> Operand:
            is_whole = statically_known_true(tensor.numel() == result.numel())
            return Operand("epilogue", (None if is_whole else 1, int(result.shape[1])), tensor.dtype)

        return cls(formula, tuple(None if node is product else operand(node.meta["val"]) for node in inputs), dtype)


@dataclasses.dataclass(frozen=True)
class Site:
    card: Card
    op: Any
    arguments: tuple[tuple[str, Any], ...]  # with an Operand for each tensor
    low: int  # the range of rows
    high: int | None
    epilogue: Epilogue | None = None
    most_elements: int = 0  # the limit on a trial's widest tensor, exceeded only to reach every form
    # A convolution is tried on small images. Its "rows" here are those images, each with several rows of the product.
    geometry: Geometry | None = None

    @classmethod
    def of(cls, node: fx.Node, is_exported: bool, epilogue: Epilogue | None = None) -> "Site":
        """The site of a node. An exported graph is never recompiled, so its dynamic range of rows starts at 1."""

        def described(name: str, given: Any) -> Any:
            if isinstance(given, list | tuple):
                return tuple(described(name, each) for each in given)
            if not isinstance(given, fx.Node):
                return given
            rows, *rest = (tensor := given.meta["val"]).shape
            by_row = name in _BY_ROW or (name in ("operands", "scale") and not statically_known_true(rows == 1))
            return Operand(name, (None if by_row else int(rows), *map(int, rest)), tensor.dtype)

        given = compat.arguments_by_name(node.target, node.args, node.kwargs)
        arguments = tuple(sorted((name, described(name, v)) for name, v in given.items() if name != "kernel"))
        first = next(iter(given.values())).meta["val"]
        low, high = compat.traced_range(first.shape[0])
        site = cls(
            card(first.device), node.target, arguments, 1 if is_exported and low != high else low, high, epilogue
        )
        rows: Any = node.args[0]
        return site._on_images(Geometry.decode(rows.args[1])) if rows.target is ops.WINDOWS else site

    def _on_images(self, geometry: Geometry) -> "Site":
        sizes = [max(2 * axis.stride + axis.span - 2 * axis.padding, 2) for axis in geometry.axes]
        shape = (None, *sizes, self.given["codes"].shape[1] // geometry.taps)
        pixels, given = math.prod(geometry.outputs((1, *shape[1:]))), dict(self.given)
        given["codes"] = dataclasses.replace(given["codes"], shape=shape)
        given["scales"] = given["scales"] and dataclasses.replace(given["scales"], shape=(None, pixels))
        low, high = (rows and -(-rows // pixels) for rows in (self.low, self.high))
        return Site(self.card, self.op, tuple(given.items()), low or 1, high, geometry=geometry)

    @property
    def pixels(self) -> int:
        """The rows of the product for each row of the site."""
        return math.prod(self.geometry.outputs((1, *self.given["codes"].shape[1:]))) if self.geometry else 1

    def __str__(self) -> str:
        given, rows = self.given, f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"
        rows = f"{self.low if self.low == self.high else rows} row{'s' * (self.high != 1)}"
        kind = self.codes.name
        if self.op is ops.QUANTIZE:
            return f"quantize {given['x'].shape[1]} to {kind}{', with a norm' * bool(given.get('norm'))}, {rows}"
        kind += f" by {given['format']}" * isinstance(formats.BY_NAME[given["format"]], formats.Grouped)
        if self.op is ops.EXPERT_MM:
            return f"{given['count']} experts of {self.outputs // given['count']} x {self.depth} on {kind}, {rows}"
        widths = (" * " if given.get("gated") else " + ").join(str(weight.shape[0]) for weight in given["weights"])
        if self.geometry:
            taps = " x ".join(str(axis.taps) for axis in self.geometry.axes)
            return f"{taps} convolution {widths} x {self.depth} on {kind}, {rows} of {self.pixels} windows"
        return f"GEMM {widths} x {self.depth} on {kind}{', with an epilogue' * bool(self.epilogue)}, {rows}"

    @property
    def given(self) -> Mapping[str, Any]:
        return dict(self.arguments)

    @property
    def operands(self) -> list[Operand]:
        """In the order that `compute` takes them."""
        leaves = pytree.tree_leaves((self.arguments, self.epilogue.inputs if self.epilogue else ()))
        return [leaf for leaf in leaves if isinstance(leaf, Operand)]

    @property
    def codes(self) -> Format:
        """The format of the activation codes."""
        given = self.given
        if self.op is ops.SCALED_MM:
            return formats.of_rows(given["codes"].dtype, formats.BY_NAME[given["format"]])
        return formats.BY_NAME[given.get("rows") or given["format"]]

    @property
    def depth(self) -> int:
        return (self.given.get("codes") or self.given["x"]).shape[-1] * (self.geometry.taps if self.geometry else 1)

    @property
    def outputs(self) -> int:
        """The rows of all the weights."""
        return sum(operand.shape[0] or 0 for operand in self.operands if operand.name in ("weights", "weight"))

    def candidates(self) -> list[str]:
        """The kernels that can run this site, in order of preference when they are not timed."""
        if self.op is not ops.QUANTIZE:
            gathers = bool(self.geometry) or self.op is ops.EXPERT_MM
            return [
                *self.card.gemms(self.codes, self.high == 1, gathers, formats.BY_NAME[self.given["format"]]),
                VENDOR,
            ]
        return [self.card.kernel_name("fused"), VENDOR] if self.card.architecture else [VENDOR]

    def compute(self, tensors: Sequence[Tensor], kernel: str | None = None) -> list[Tensor]:
        """Calls the op and its epilogue. Under tracing this uses `kernel`, and otherwise the PyTorch definition."""
        remaining = iter(tensors)
        arguments = pytree.tree_map_only(Operand, lambda _: next(remaining), self.arguments)
        given = dict(arguments)
        if self.geometry is not None:
            images, scales = given["codes"], given["scales"]
            given |= {
                "codes": ops.windows(images, self.geometry.encode()),
                "scales": scales if scales is None else scales.flatten(),
            }
            return [self.op(**given, kernel=kernel).unflatten(0, (images.shape[0], -1)).flatten(1)]
        result = self.op(**given, kernel=kernel)
        if self.op is ops.QUANTIZE:
            made = (True, self.codes.has_scales, self.given.get("mean"), self.given.get("keep_norm"))
            return [tensor for tensor, is_made in zip(result, made, strict=True) if is_made]
        if self.epilogue is None:
            return [result]
        inputs = [(result if operand is None else next(remaining)).float() for operand in self.epilogue.inputs]
        return [formulas.on_tensors(self.epilogue.formula, *inputs).to(self.epilogue.dtype)]

    def raw_product(self) -> "Site":
        """The same product with nothing that would hide a wrong sum: no rounding, activation or epilogue."""
        changes: dict[str, Any] = {}
        if self.op is not ops.QUANTIZE:
            changes = {"dtype": torch.float32} | ({"activation": ""} if self.given.get("gated") else {})
        if self.op is ops.EXPERT_MM:
            changes |= {"rotate": False, "pre_scale": None, "scale": None}
        return dataclasses.replace(
            self, arguments=tuple(sorted((dict(self.arguments) | changes).items())), epilogue=None
        )

    def with_memory_limit(self, most_elements: int) -> "Site":
        """The site with fewer rows if a trial would take much memory. It keeps the form, and the rows modulo a tile."""
        site = dataclasses.replace(self, most_elements=most_elements)
        cut = max(self.low - site._most_rows(), 0) // _WHOLE_TILES * _WHOLE_TILES
        return dataclasses.replace(site, low=self.low - cut, high=self.high and self.high - cut)

    def timed_rows(self) -> list[int]:
        """The row counts to time: one for each form."""
        return [self._nearest(form, _TIMED_ROWS[form.kind] // self.pixels) for form in self._forms(self.low, self.high)]

    def checked_rows(self) -> list[int]:
        """The row counts to check: the timed ones, both ends of each form, and one in each with a partial tile."""
        forms = self._forms(self.low, self.high)
        edges = [
            (form, rows)
            for form in forms
            for rows in (form.low, form.low + _WHOLE_TILES // self.pixels + 1, form.high or 0)
        ]
        return sorted({*self.timed_rows(), *(self._nearest(form, rows) for form, rows in edges)})

    def _forms(self, low: int, high: int | None) -> list[tiles.Form]:
        if self.op is ops.QUANTIZE:
            return [tiles.Form(low, high, "medium")]
        outputs, step = self.outputs // self.given.get("count", 1), self.pixels
        forms = tiles.forms(self.card.multiprocessors, outputs, low * step, high and high * step)
        forms = [form._replace(low=-(-form.low // step), high=form.high and form.high // step) for form in forms]
        return [form for form in forms if form.high is None or form.high >= max(form.low, step > 1)]

    def _most_rows(self) -> int:
        widest = max(self.depth, self.outputs // self.given.get("count", 1)) * self.pixels
        return max(self.most_elements // widest, self._forms(0, None)[-1].low + _WHOLE_TILES + 1)

    def _nearest(self, form: tiles.Form, rows: int) -> int:
        return max(min(rows, form.high or rows, self._most_rows()), form.low, 1)
