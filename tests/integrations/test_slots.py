"""The copies here are those that vLLM's loaders make. tests/in_vllm/ has the loaders themselves."""

import pytest
import torch
from torch import nn

from quantpass import QuantizedTensor, Recipe
from quantpass.choices import Choice
from quantpass.core.layouts import WeightLayout
from quantpass.errors import CheckpointError, ShardingError, WeightError
from quantpass.integrations.slots import Filling, Slot
from quantpass.recipe import scheme_for
from quantpass.tensor import from_float


def stored(*shape, dtype="int8", layout=WeightLayout.PLAIN, centred=False):
    return from_float(torch.randn(shape), Choice(scheme_for(Recipe(dtype), "layer"), layout, centred=centred))


def slot(*shape):
    return nn.Parameter(Slot(Filling(shape, torch.float32, torch.device("cpu"), "merged")), requires_grad=False)


def filled(sources):
    parameter, first = slot(sum(map(len, sources)), sources[0].shape[1]), 0
    for source in sources:
        parameter.data.narrow(0, first, len(source)).copy_(source)
        first += len(source)
    return parameter.filling.take()


@pytest.mark.parametrize("dtype", ["int8", "fp8", "int4"])
def test_a_ranks_rows_and_columns_of_merged_layers_keep_their_codes(dtype):
    views = [
        stored(32, 256, dtype=dtype)[16:, 128:],
        stored(256, 8, dtype=dtype, layout=WeightLayout.TRANSPOSED).t()[:, :128],
    ]
    (weight,) = filled(views)
    assert weight.scheme == views[0].scheme
    assert torch.equal(weight.dequantize(), torch.cat([view.dequantize() for view in views]))


def test_unlike_parts_stay_apart():
    sources = [
        stored(8, 64),
        stored(8, 64),
        torch.randn(8, 64),
        stored(8, 64, dtype="int4"),
        stored(8, 64, centred=True),
    ]
    weights = filled(sources)
    assert [(len(each), isinstance(each, QuantizedTensor)) for each in weights] == [
        (16, True),
        (8, False),
        (8, True),
        (8, True),
    ]
    assert torch.equal(torch.cat([each + 0 for each in weights]), torch.cat([each + 0 for each in sources]))


def test_a_padded_vocabulary_gives_zeros():
    parameter, table = slot(64, 64), stored(50, 64, centred=True)
    parameter[:50].data.copy_(table)
    parameter[50:].data.fill_(0)
    (weight,) = parameter.filling.take()
    assert torch.equal(weight.dequantize(), torch.cat([table.dequantize(), torch.zeros(14, 64)]))


def test_experts_arrive_in_any_order():
    parameter, stack = slot(3, 16, 64), stored(3, 32, 64, layout=WeightLayout.EXPERTS)
    for half, source in enumerate(stack.chunk(2, 1)):
        for expert in (2, 0, 1):
            parameter.data[expert].narrow(0, 8 * half, 8).copy_(source[expert][8:])
    (weight,) = parameter.filling.take()
    assert weight.whole_layout() is WeightLayout.EXPERTS
    assert torch.equal(weight.dequantize(), stack.dequantize().view(3, 2, 16, 64)[:, :, 8:].flatten(1, 2))


def test_what_cannot_be_followed_is_refused():
    with pytest.raises(ShardingError, match="96 of the 192 inputs of merged"):
        filled([stored(8, 192)[:, 96:]])
    with pytest.raises(WeightError, match="pads or reorders the inputs of merged"):
        slot(8, 128)[:, :64].copy_(stored(8, 64))
    with pytest.raises(WeightError, match=r"applies aten\.mul"):
        slot(8, 64).mul_(2)
    (parameter := slot(16, 64))[:8].copy_(stored(8, 64))
    with pytest.raises(CheckpointError, match="lacks part of merged"):
        parameter.filling.take()
