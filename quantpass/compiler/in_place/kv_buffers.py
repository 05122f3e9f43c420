"""The one form in which a graph sees a cache layer: key and value buffers with spare capacity, and a write position.

One graph then serves a first prompt and a later one, and a default, sliding, static or paged cache.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class KVBuffers:
    """Stands in for a cache layer within a graph, for one call. The buffers are [batch, head, token, head size]."""

    expired = 0  # how many of the first tokens have left the sliding window. The model's mask has no columns for them.

    def __init__(self, key_buffer: Tensor, value_buffer: Tensor, start: Tensor, dropped: Tensor, end: int) -> None:
        """The graph writes at `start`, and attends up to `end`. `dropped` counts tokens from before the buffers."""
        self.key_buffer, self.value_buffer, self.start, self.dropped = key_buffer, value_buffer, start, dropped
        self.end = end
        self.written: Any = None  # how many tokens the block has added, while it is traced

    def tensors(self) -> tuple[Tensor, ...]:
        return self.key_buffer, self.value_buffer, self.start, self.dropped

    def for_graph(self, normalize: Callable[[Tensor], Tensor]) -> "KVBuffers":
        """The same buffers as a plain `KVBuffers`, never a subclass, since Dynamo guards on the class."""
        keys, values, start, dropped = map(normalize, self.tensors())
        return KVBuffers(keys, values, start, dropped, self.end)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.written is not None:
            raise RuntimeError("This block adds to its layer twice.")
        places = torch.arange(keys.shape[2], device=keys.device) + self.start
        self.key_buffer.index_copy_(2, places, keys.to(self.key_buffer.dtype))
        self.value_buffer.index_copy_(2, places, values.to(self.value_buffer.dtype))
        self.start.add_(keys.shape[2])
        self.written = keys.shape[2]
        return self.key_buffer.narrow(2, 0, self.end), self.value_buffer.narrow(2, 0, self.end)

    def get_seq_length(self) -> Tensor:
        return self.start + self.dropped

    def finish(self) -> None:
        """Brings the real layer up to date, once the graph has run."""


@torch.inference_mode(False)
def counter(count: int, like: Tensor) -> Tensor:
    return torch.tensor(count, device=like.device)


@torch.inference_mode(False)
@torch.no_grad()
def with_spare(held: Tensor, tokens: int) -> Tensor:
    """A copy with `tokens` spare slots. They are zeroed: a block may return a view, and saving it saves them too."""
    return F.pad(held, (0, 0, 0, tokens)).contiguous()


_NONE_DROPPED = counter(0, torch.empty(0, device="cpu"))


def in_static_layer(layer: Any, count: int) -> KVBuffers:
    """The buffers of a static layer on the CPU, for a call that adds `count` tokens."""
    length, capacity = layer.cumulative_length, layer.keys.shape[2]
    tensors = layer.keys, layer.values, length.view(()) if length.dim() else length, _NONE_DROPPED
    if not layer.is_sliding:
        return KVBuffers(*tensors, capacity)
    if layer.cumulative_length_int + count <= capacity:
        return _SlidingBuffers(layer, count, *tensors, capacity)
    held = min(layer.cumulative_length_int, capacity)
    seen = min(held, capacity - 1)
    copies = (with_spare(each[:, :, held - seen : held], count) for each in tensors[:2])
    counts = (counter(each, length) for each in (seen, layer.cumulative_length_int - seen))
    return _SlidingBuffers(layer, count, *copies, *counts, seen + count)


class _SlidingBuffers(KVBuffers):
    """A static sliding layer's buffers. Once the window is full its tokens shift, so the graph works on a copy."""

    def __init__(self, layer: Any, count: int, *buffers: Any) -> None:
        super().__init__(*buffers)
        self.layer, self.count = layer, count

    def finish(self) -> None:
        layer = self.layer
        layer.cumulative_length_int += self.count
        if self.key_buffer is not layer.keys:
            layer.keys.copy_(self.key_buffer[:, :, -layer.keys.shape[2] :])
            layer.values.copy_(self.value_buffer[:, :, -layer.keys.shape[2] :])
