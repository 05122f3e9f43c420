"""Converts between transformers' tensor names in memory and on disk, by transformers' own tables."""

import collections
import copy
import re
import warnings
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import PreTrainedModel

from quantpass.checkpoints.naming import Joined, Tensors
from quantpass.errors import CheckpointError
from quantpass.sharding import fsdp
from quantpass.tensor import QuantizedTensor, with_row_scales

# Older releases of transformers saved these, and it now drops them from any model.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class TransformersNaming:
    def applies_to(self, model: nn.Module) -> bool:
        return isinstance(model, PreTrainedModel)

    def to_disk(self, model: Any, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return revert_weight_conversion(_unsharded(model), tensors)

    def from_disk(self, model: Any, tensors: Tensors, joined: Joined) -> Tensors:
        conversions, own = get_model_conversion_mapping(_unsharded(model)), model.state_dict()
        renamings, converters = (
            [c for c in conversions if isinstance(c, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        found: Tensors = {}
        buffers = dict(model.named_buffers(remove_duplicate=False))
        groups: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        dropped = [*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        for name in sorted(tensors, key=dot_natural_key):  # Experts must be stacked in order.
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if target not in own:
                target, pattern = rename_source_key(name, [], [], model.base_model_prefix, own)
            if pattern is not None:
                groups[target].append((name, pattern))
            elif target in own or target in buffers or not any(re.search(each, name) for each in dropped):
                found[target] = tensors[name]
        for target, sources in groups.items():
            converter, given = copy.deepcopy(by_pattern[sources[0][1]]), [tensors[name] for name, _ in sources]
            for (name, pattern), tensor in zip(sources, _able_to_join(given), strict=True):
                converter.add_tensor(target, name, pattern, tensor)
            try:
                results = converter.convert(target, model=model, config=model.config)
            except (RuntimeError, ValueError, LookupError) as error:
                raise CheckpointError(
                    f"The parts of {target} in the checkpoint do not fit together ({error}). Copy it again."
                ) from error
            for name, each in results.items():
                found[name] = joined(name, each := each[0] if isinstance(each, list) else each)
                if not isinstance(each, QuantizedTensor):
                    _warn_of_floats(name, given)
            del results, each
        return found


def _able_to_join(parts: list[Any]) -> list[Any]:
    """A joined weight has one input scale. So parts that each have their own get dynamic scales."""
    scales = [part.input_scale for part in parts if isinstance(part, QuantizedTensor)]
    if len(scales) < len(parts) or any(scale is None for scale in scales) or len(set(map(float, scales))) == 1:
        return parts
    return list(map(with_row_scales, parts))


def _warn_of_floats(name: str, parts: list[Any]) -> None:
    if stored := [part for part in parts if isinstance(part, QuantizedTensor)]:
        is_sorted = any(part.input_order is not None for part in stored)
        cause = "each has its own order of inputs (act-order)" if is_sorted else "their codes cannot be joined"
        warnings.warn(
            f"{re.sub(r'[0-9]+', 'N', name)} is loaded as floats, with the values of its quantized parts, since "
            f"{cause}. That takes more memory, and is slower. Quantize the float model with quantize_ instead.",
            stacklevel=1,
        )


def _unsharded(model: Any) -> Any:
    """transformers looks its tables up by the class's name, which `fully_shard` changes."""
    if (kind := fsdp.own_class(model)) is not type(model):
        model, state = object.__new__(kind), vars(model)
        vars(model).update(state)
    return model
