"""Converts between transformers' tensor names in memory and on disk, by transformers' own tables."""

import copy
import re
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
        groups: dict[str, WeightConverter] = {}
        for name in sorted(tensors, key=dot_natural_key):  # Experts must be stacked in order.
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if target not in own:
                target, pattern = rename_source_key(name, [], [], model.base_model_prefix, own)
            if pattern is not None:
                groups[target] = groups.get(target) or copy.deepcopy(by_pattern[pattern])
                groups[target].add_tensor(target, name, pattern, tensors[name])
            elif target in own or not any(
                re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ()
            ):
                found[target] = tensors[name]
        for target, converter in groups.items():
            try:
                results = converter.convert(target, model=model, config=model.config)
            except (RuntimeError, ValueError, LookupError) as error:
                raise CheckpointError(
                    f"The parts of {target} in the checkpoint do not fit together ({error}). Copy it again."
                ) from error
            found |= {name: joined(name, each[0] if isinstance(each, list) else each) for name, each in results.items()}
            del results
        return found


def _unsharded(model: Any) -> Any:
    """transformers looks its tables up by the class's name, which `fully_shard` changes."""
    if (kind := fsdp.own_class(model)) is not type(model):
        model, state = object.__new__(kind), vars(model)
        vars(model).update(state)
    return model
