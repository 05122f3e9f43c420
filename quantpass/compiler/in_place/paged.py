"""`KVBuffers` for the paged cache of transformers' continuous batching. A step's requests form one row of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.compiler.in_place.kv_buffers import KVBuffers, counter

# The keyword arguments that transformers gives each block only for this cache.
KEYWORDS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "read_index", "write_index"})
KEYWORDS |= {"logits_indices", "logits_processor_args", "block_table", "is_causal"}
_ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")


class _Step(NamedTuple):
    """What the layers of one type share in a step. The cached tokens of all requests come first, then the new ones."""

    given: Any  # transformers' `read_index`. It is a new object in each step, so it identifies the step.
    reads: Tensor  # [head, token]: indices into the pages, flattened to [token * head, size]
    mask: Tensor


class PagedBuffers(KVBuffers):
    """A gathered copy of `pages`, the layer's keys and values, each [token, head, size]. `finish` writes back."""

    def __init__(self, pages: Sequence[Tensor], step: _Step, writes: Tensor) -> None:
        self.pages, self.writes, self.mask = pages, writes, step.mask
        heads, end = step.reads.shape
        keys, values = (
            each.flatten(0, 1).index_select(0, step.reads.view(-1)).view(1, heads, end, -1) for each in pages
        )
        super().__init__(keys, values, counter(end - len(writes), keys), counter(0, keys), end)

    def finish(self) -> None:
        for pages, buffer in zip(self.pages, (self.key_buffer, self.value_buffer), strict=True):
            pages.index_copy_(0, self.writes, buffer[0, :, -len(self.writes) :].transpose(0, 1))


def in_pages(cache: Any, index: int, named: dict[str, Any], steps: dict[Any, Any]) -> PagedBuffers | None:
    """Layer `index` as buffers, or None. `named` has the block's arguments, and `steps` caches each type's `_Step`."""
    allocator: Any = getattr(cache, "layer_to_allocator", {}).get(index)
    pages = getattr(allocator, "_kv_token_views", {}).get(index)
    if type(allocator).__name__ not in _ALLOCATORS or named.get("block_table") is not None or pages is None:
        return None
    step, writes = steps.get(kind := allocator.layer_type), named["write_index"][allocator.index]
    if step is None or step.given is not named["read_index"]:
        step = steps[kind] = _step(allocator, named, len(writes), pages[0].shape[1])
    return step and PagedBuffers(pages, step, writes)


def _step(allocator: Any, named: dict[str, Any], count: int, heads: int) -> _Step | None:
    """None if the step is padded."""
    queries, keys = named["cu_seq_lens_q"].long(), named["cu_seq_lens_k"][allocator.layer_type].long()
    reads, mask = named["read_index"][allocator.index], named["attention_mask"]
    if not isinstance(mask, Tensor) or (int(queries[-1]), int(keys[-1])) != (count, mask.shape[-1]):
        return None
    new = torch.arange(count) + (keys[1:] - queries[1:]).repeat_interleave(queries.diff())
    old = torch.ones(mask.shape[-1], dtype=torch.bool).index_fill_(0, new, False).nonzero()[:, 0]
    reads = torch.cat([reads[old], reads.new_full((count,), allocator.read_trash_index)])
    reads = reads * heads + torch.arange(heads)[:, None]
    allowed = mask if mask.dtype == torch.bool else mask == 0
    return _Step(named["read_index"], reads, allowed.index_select(-1, torch.cat([old, new])))
