"""Gives vLLM the tensors of our checkpoint as it would find those of the float model."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from quantpass.checkpoints.contents import Checkpoint, distinct
from quantpass.integrations.transformers_names import TransformersNaming
from quantpass.tensor import QuantizedTensor, is_stored_stack
from quantpass.tensor.contents import Contents


def tensors_of(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    stacks = {}
    for name, first, tensor in distinct(checkpoint.tensors):
        if name != first or name in checkpoint.transient:
            continue
        if not isinstance(tensor, QuantizedTensor):
            yield name, tensor
        elif is_stored_stack(tensor):
            stacks[name] = QuantizedTensor(tensor._contents, dtype)
        else:
            yield name, QuantizedTensor(tensor._contents, dtype)
    if stacks:
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(config)
        for name, stack in stacks.items():
            yield from _as_on_disk(model, name, stack)


def _as_on_disk(model: Any, name: str, stack: QuantizedTensor) -> Iterator[tuple[str, Tensor]]:
    """We store a stack of experts whole, and most float files have a matrix for each expert.

    transformers' conversion would dequantize the stack. So it is given the numbers of the rows in its place.
    """
    contents = stack._contents
    matrix = QuantizedTensor(Contents(contents.parts, contents.k, contents.scheme), stack.dtype)
    numbers = torch.arange(len(matrix)).repeat_interleave(2).view(len(stack), -1, 2)  # Its two columns stand for K.
    numbers = numbers.mT if contents.layout.is_transposed else numbers
    for on_disk, rows in TransformersNaming().to_disk(model, {name: numbers}).items():
        if rows.dim() == 3:
            yield on_disk, stack if rows.shape == numbers.shape else stack.mT
        elif rows[0, 0] == rows[0, 1]:
            yield on_disk, matrix.index_select(0, rows[:, 0])
        else:
            yield on_disk, matrix.index_select(0, rows[0]).t()
