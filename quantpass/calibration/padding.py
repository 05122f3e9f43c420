"""Which rows of a layer's input are padding, by the masks among a batch's arguments."""

import contextlib
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantpass.core.batches import Batch
from quantpass.errors import CalibrationError


def token_masks(model: nn.Module, batch: Batch) -> list[Tensor]:
    """The batch's masks. Each is [batch, tokens], and is true for the tokens that are not padding."""
    named = dict(batch.kwargs)
    with contextlib.suppress(TypeError, ValueError):
        named |= inspect.signature(model.forward).bind_partial(*batch.args).arguments
    named = {name: given for name, given in named.items() if isinstance(given, Tensor) and given.dim() == 2}
    # A mask with a negative entry, or with no positive one, is additive.
    kept = [given for name, given in named.items() if name.endswith("attention_mask")]
    masks = [given > 0 for given in kept if given.any() and given.min() >= 0]
    masks += [given == 0 for name, given in named.items() if name.endswith("key_padding_mask")]
    if "decoder_input_ids" in named and "decoder_attention_mask" not in named:
        masks.append(torch.ones_like(named["decoder_input_ids"], dtype=torch.bool))
    return masks


def real_rows(x: Tensor, masks: Sequence[Tensor], grid: Sequence[int] | None = None) -> Tensor:
    """x as [rows, K], less the rows that every mask of its size marks as padding.

    `grid` is the shape that the rows had before they were flattened, where that is known.
    """
    rows, leading = x.reshape(-1, x.shape[-1]), tuple(x.shape[:-1] if grid is None else grid)
    fitting = []
    for mask in masks:
        orders = [order.flatten() for order in (mask, mask.t()) if leading in (order.shape, (order.numel(),))]
        if len(orders) == 2 and not torch.equal(*orders):
            raise CalibrationError(
                f"Under a mask of {list(mask.shape)}, nothing tells whether rows of {list(leading)} go by batch or by "
                "token, and so which are padding. Give batches whose size is not their length, or one text each."
            )
        fitting += orders[:1]
    return rows[torch.stack(fitting).any(0).to(x.device)] if fitting else rows
