"""The ops that the passes write. Their bodies are the definitions; lowering/ holds the kernels.

An output that a call does not produce is an empty tensor, and nothing may read it. A `format` is a `Format`'s name.
`kernel` names the GPU kernel that was chosen for a call, and has no part in the definition.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantpass.core import compat, formats, formulas, numerics
from quantpass.core.geometry import Geometry
from quantpass.core.layouts import WeightLayout
from quantpass.recipe import Scheme
from quantpass.runtime import cache_ops

Four = tuple[Tensor, Tensor, Tensor, Tensor]
CODES, SCALES, ROW_OFFSETS, NORMED = range(4)


# Written out, because torch cannot infer a schema with a default for a list of tensors.
_QUANTIZE_SCHEMA = (
    "(Tensor x, str format, bool rotate, Tensor? pre_scale=None, Tensor? mean=None, Tensor? scale=None, "
    "str? norm=None, float eps=0., Tensor[]? operands=None, ScalarType? norm_dtype=None, bool keep_norm=False, "
    "bool row_major=False, str? kernel=None) -> (Tensor, Tensor, Tensor, Tensor)"
)


@torch.library.custom_op("quantpass::quantize", mutates_args=(), schema=_QUANTIZE_SCHEMA)
def quantize(
    x: Tensor,
    format: str,
    rotate: bool,
    pre_scale: Tensor | None = None,
    mean: Tensor | None = None,
    scale: Tensor | None = None,
    norm: str | None = None,
    eps: float = 0.0,
    operands: Sequence[Tensor] | None = None,
    norm_dtype: torch.dtype | None = None,
    keep_norm: bool = False,
    row_major: bool = False,
    kernel: str | None = None,
) -> Four:
    """Prepares the rows of x [M, K] for `scaled_mm`, and returns (codes, scales, row_offsets, normed).

    The steps, in order:
    1. `norm` lists steps of `numerics.normalize`. The result is rounded to `norm_dtype`, and with `keep_norm` returned.
    2. Each row's dot product with `mean` is its offset, which `scaled_mm` adds to all of the row's results.
    3. The rows are multiplied by `pre_scale`, padded and rotated.
    4. They are rounded to `format`, each by its own scale, or in equal runs by each of `scale`.
       Weight-only layers use a float format.

    Once compiled, the layout of `codes` belongs to the device unless `row_major`, and only `scaled_mm` may read them.
    `row_major`, and a `scale` with several values, are for a GPU's convolutions. The CPU's kernel has neither.
    """
    rows = x.float()
    scales, row_offsets, normed = (rows.new_empty(0) for _ in range(3))
    if norm is not None:
        rows = numerics.normalize(rows, norm.split(), eps, operands or ()).to(norm_dtype)
        normed = rows.clone(memory_format=torch.contiguous_format) if keep_norm else normed
        rows = rows.float()
    if mean is not None:
        row_offsets = (rows * mean).sum(1)
    rows = numerics.transform(rows if pre_scale is None else rows * pre_scale, rotate)
    if (codes := formats.BY_NAME[format]).has_scales:
        scales = numerics.row_scales(rows, codes) if scale is None else numerics.given_scales(rows, scale)
        rows = codes.encode(rows, scales)
    return rows.to(codes.storage).clone(memory_format=torch.contiguous_format), scales, row_offsets, normed


@quantize.register_fake
def _(*args: Any, **kwargs: Any) -> Four:
    given = compat.arguments_by_name(QUANTIZE, args, kwargs)
    x, codes, keeps = given["x"], formats.BY_NAME[given["format"]], given.get("keep_norm")
    m, k = x.shape
    return (
        x.new_empty((m, numerics.padded(k)), dtype=codes.storage),
        x.new_empty(m if codes.has_scales else 0, dtype=torch.float32),
        x.new_empty(0 if given.get("mean") is None else m, dtype=torch.float32),
        x.new_empty((m, k), dtype=given.get("norm_dtype")) if keeps else x.new_empty(0, dtype=torch.float32),
    )


@torch.library.custom_op("quantpass::windows", mutates_args=())
def windows(codes: Tensor, geometry: Sequence[int]) -> Tensor:
    """The codes of images, as one row for each window of a convolution.

    Once compiled, these rows are never made. Only `scaled_mm` may read them, and it finds them in the images.
    """
    return Geometry.decode(geometry).windows(codes).clone(memory_format=torch.contiguous_format)


@windows.register_fake
def _(codes: Tensor, geometry: Sequence[int]) -> Tensor:
    where = Geometry.decode(geometry)
    return codes.new_empty((math.prod(where.outputs(codes.shape)), where.taps * codes.shape[-1]))


@torch.library.custom_op("quantpass::scaled_mm", mutates_args=())
def scaled_mm(
    codes: Tensor,
    scales: Tensor | None,
    weights: Sequence[Tensor],
    weight_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    format: str,
    row_offsets: Tensor | None = None,
    gated: bool = False,
    activation: str | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Multiplies the output of `quantize` by each weight's codes, and puts the results side by side.

    `format` is that of the weights. With `gated` there are two weights, and the result is activation(first) * second.
    The activation is written as in core/formulas.py, and None is SiLU.
    """
    layers = zip(weights, weight_scales, biases, strict=True)
    results = [numerics.scaled_mm(codes, scales, row_offsets, *layer, formats.BY_NAME[format]) for layer in layers]
    return (_gated(activation, *results) if gated else torch.cat(results, 1)).to(dtype)


def _gated(activation: str | None, gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate) if activation is None else formulas.on_tensors(activation, gate)) * up


@scaled_mm.register_fake
def _(*args: Any, **kwargs: Any) -> Tensor:
    given = compat.arguments_by_name(SCALED_MM, args, kwargs)
    widths = [weight.shape[0] for weight in given["weights"]]
    width = widths[0] if given.get("gated") else sum(widths)
    return given["codes"].new_empty((given["codes"].shape[0], width), dtype=given["dtype"])


@torch.library.custom_op("quantpass::expert_mm", mutates_args=())
def expert_mm(
    x: Tensor,
    experts: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    count: int,
    format: str,
    rows: str,
    rotate: bool,
    dtype: torch.dtype,
    pre_scale: Tensor | None = None,
    scale: Tensor | None = None,
    gated: bool = False,
    activation: str | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Quantizes x [M, K] to the format `rows`, and multiplies each row by its own expert.

    `weight` holds `count` experts of N rows each. A row whose expert is not among them gives zeros.
    With `gated`, the result is activation(first half) * second half.
    """
    codes, scales, _, _ = quantize(x, rows, rotate, pre_scale, None, scale)
    y = x.new_zeros((len(x), len(weight) // count), dtype=torch.float32)
    for expert, layer in enumerate(zip(weight.chunk(count), weight_scales.chunk(count), strict=True)):
        if (own := experts == expert).any():
            own_scales = scales[own] if formats.BY_NAME[rows].has_scales else None
            y[own] = numerics.scaled_mm(codes[own], own_scales, None, *layer, None, formats.BY_NAME[format])
    return (_gated(activation, *y.chunk(2, 1)) if gated else y).to(dtype)


@expert_mm.register_fake
def _(*args: Any, **kwargs: Any) -> Tensor:
    given = compat.arguments_by_name(EXPERT_MM, args, kwargs)
    width = given["weight"].shape[0] // given["count"] // (2 if given.get("gated") else 1)
    return given["x"].new_empty((given["x"].shape[0], width), dtype=given["dtype"])


@torch.library.custom_op("quantpass::quantize_weight", mutates_args=())
def quantize_weight(
    parameter: Tensor,
    view: Sequence[int],
    format: str,
    rotate: bool,
    per_row: bool,
    centred: bool,
    layout: str = "plain",
    pre_scale: Tensor | None = None,
) -> Four:
    """`numerics.quantize_weight` of a view of a parameter. Returns (codes, scales, pre_scale, mean).

    `view` has the sizes, the strides, and the offset from the parameter's first element. `layout` is the value of a
    `WeightLayout`. The last two results are empty unless `centred`.
    """
    axes, seen = len(view) // 2, WeightLayout(layout)
    weight = parameter.as_strided(view[:axes], view[axes:-1], parameter.storage_offset() + view[-1])
    codes, scales, pre_scale, mean, *_ = numerics.quantize_weight(
        seen.matrix(weight),
        formats.BY_NAME[format],
        rotate,
        per_row,
        seen.for_columns(pre_scale, weight.shape),
        centred,
    )
    if pre_scale is None or mean is None:
        return codes, scales, scales.new_empty(0), scales.new_empty(0)
    return codes, scales, pre_scale.clone(), mean


@quantize_weight.register_fake
def _(*args: Any, **kwargs: Any) -> Four:
    given = compat.arguments_by_name(QUANTIZE_WEIGHT, args, kwargs)
    x, view = given["parameter"], given["view"]
    n, k = WeightLayout(given.get("layout", "plain")).sizes(view[: len(view) // 2])
    spread, mean = (x.new_empty(k * given["centred"], dtype=torch.float32) for _ in range(2))
    return *numerics.blank_weight(x, formats.BY_NAME[given["format"]], n, k), spread, mean


@torch.library.custom_op("quantpass::dequantize", mutates_args=())
def dequantize(
    codes: Tensor,
    scales: Tensor,
    pre_scale: Tensor | None,
    mean: Tensor | None,
    input_scale: Tensor | None,
    order: Tensor | None,
    k: int,
    dtype: torch.dtype,
    scheme: str,
) -> Tensor:
    """How a stored weight shows in a graph. Where a matmul reads it, the passes use its arguments."""
    weight = numerics.QuantizedWeight(codes, scales, pre_scale, mean, None, order)
    settings = Scheme.decode(scheme)
    return numerics.dequantize_weight(weight, k, settings.format, settings.rotate, dtype)


@dequantize.register_fake
def _(codes: Tensor, *rest: Any) -> Tensor:
    *_, k, dtype, _ = rest
    return codes.new_empty((codes.shape[0], k), dtype=dtype)


@torch.library.custom_op("quantpass::attention", mutates_args=())
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, may_round: bool = False
) -> Tensor:
    """Attention in float, as [batch, query, head, size]. Keys and values may each have fewer heads.

    With `may_round`, a kernel may round the factors of its two products to bf16. Keys and values of int8 are the rows
    of a cache. A mask that comes with `causal` is read as `cache_ops.whole_mask` reads it.
    """
    if key.dtype == torch.int8:
        key, value = (cache_ops.decode(part, None, query) for part in (key, value))
    if causal and mask is not None:
        mask, causal = cache_ops.spread(mask, query.shape[2]), False
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)
    return mixed.transpose(1, 2).clone(memory_format=torch.contiguous_format)


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    return query.new_empty((query.shape[0], query.shape[2], query.shape[1], mixed_size(query, value)))


def mixed_size(query: Tensor, value: Tensor) -> int:
    return (query if value.dtype == torch.int8 else value).shape[3]


@torch.library.custom_op("quantpass::checked_indices", mutates_args=())
def checked_indices(indices: Tensor, size: int, wraps: bool) -> Tensor:
    """The indices, if they all lie within `size`. With `wraps` they may count from its end."""
    if ((indices >= size) | (indices < (-size if wraps else 0))).any():
        raise IndexError(f"An index is outside a table of {size}")
    return indices.clone(memory_format=torch.contiguous_format)


@checked_indices.register_fake
def _(indices: Tensor, size: int, wraps: bool) -> Tensor:
    return indices.new_empty(indices.shape)


ATTENTION = torch.ops.quantpass.attention.default
CHECKED_INDICES = torch.ops.quantpass.checked_indices.default
DEQUANTIZE = torch.ops.quantpass.dequantize.default
EXPERT_MM = torch.ops.quantpass.expert_mm.default
QUANTIZE = torch.ops.quantpass.quantize.default
SCALED_MM = torch.ops.quantpass.scaled_mm.default
QUANTIZE_WEIGHT = torch.ops.quantpass.quantize_weight.default
WINDOWS = torch.ops.quantpass.windows.default
