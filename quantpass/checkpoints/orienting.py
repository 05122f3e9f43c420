"""Turns another tool's weights the way that the model multiplies by them, which its files do not show."""

import dataclasses

import torch
from torch import nn

from quantpass.checkpoints.contents import Checkpoint
from quantpass.checkpoints.groups import grouped_weight
from quantpass.core.formats import Foreign
from quantpass.core.layouts import WeightLayout
from quantpass.model.planning import known_layouts
from quantpass.tensor import QuantizedTensor
from quantpass.tensor.contents import Contents


def oriented(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` has the model's names in memory."""
    tensors, layouts = dict(checkpoint.tensors), known_layouts(model)
    for name, own in model.named_parameters():
        if not isinstance(weight := tensors.get(name), QuantizedTensor) or (layout := layouts.get(id(own))) is None:
            continue
        if layout.is_matrix and layout.is_transposed and checkpoint.has_a_row_for_each_output:
            tensors[name] = QuantizedTensor(dataclasses.replace(weight._contents, layout=layout), weight.dtype)
        elif layout.is_stack and weight.whole_layout() not in (layout, None):
            tensors[name] = _regrouped(name, weight, layout)
    return dataclasses.replace(checkpoint, tensors=tensors)


def _regrouped(name: str, stack: QuantizedTensor, layout: WeightLayout) -> QuantizedTensor:
    """The same values, with groups along the other axis. That takes FP8 whose scales are for square blocks."""
    format, experts, k = stack.scheme.format, len(stack), stack._contents.k
    if not isinstance(format, Foreign) or format.levels != "e4m3":
        return stack
    codes, scales, _ = format.unpack(stack.codes)
    scales, group = scales.unflatten(0, (experts, -1)), format.group
    if not torch.equal(scales[:, ::group].repeat_interleave(group, 1)[:, : scales.shape[1]], scales):
        return stack
    codes = codes[:, :k].unflatten(0, (experts, -1)).mT.flatten(0, 1)
    scales = scales[:, ::group].mT.repeat_interleave(group, 1)[:, :k].flatten(0, 1)
    rows = grouped_weight(name, "fp8", codes, scales, torch.zeros_like(scales), group, stack.dtype)
    return QuantizedTensor(Contents.of(rows.parts, stack.shape, rows.scheme, layout), stack.dtype)
