"""Shapes that exercise every GEMM and quantize kernel of a card, for `quantpass doctor`."""

import functools
from typing import Any

import torch
from torch import Tensor

from quantpass.core import formats
from quantpass.core.formats import FLOATS
from quantpass.lowering.tracing import Spec, traced_by_rows
from quantpass.lowering.triton.cards import card
from quantpass.lowering.triton.choosing.sites import Site
from quantpass.runtime import ops

# Both leave a partial last tile.
_N, _K = 1000, 1088


def sites_for_every_kernel(device: torch.device) -> list[Site]:
    """A norm and a linear layer in int8, FP8, weight-only and int4, at one row and at a dynamic number of rows."""
    sites = []
    pairs = [(each, each) for each in card(device).formats]
    for rows, weight in (*pairs, (FLOATS[torch.float16], formats.INT8), (formats.INT8, formats.INT4[64])):
        codes = (_N, weight.width(_K)), weight.storage
        specs: list[Spec] = [((None, _K), torch.float16), codes, *[((_N,), torch.float32)] * 2]
        for example in (1, 2):
            with traced_by_rows(
                functools.partial(_layer, rows.name, weight.name), specs, device, example, example > 1
            ) as (module, _):
                wanted = (ops.QUANTIZE, ops.SCALED_MM) if example > 1 else (ops.SCALED_MM,)
                sites += [Site.of(node, is_exported=False) for node in module.graph.nodes if node.target in wanted]
    return sites


def _layer(
    rows: str, format: str, count: Any, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor
) -> Tensor:
    codes, scales, _, _ = ops.quantize(x, rows, True, norm="layer", eps=1e-5, norm_dtype=x.dtype)
    return ops.scaled_mm(codes, scales, [weight], [weight_scales], [bias], torch.float32, format)
