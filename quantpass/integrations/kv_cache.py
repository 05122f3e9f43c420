"""`Recipe(kv_cache="int8")`: a layer for transformers' caches that holds int8, and the hook that puts it in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from quantpass.choices import CODES_ITS_CACHE
from quantpass.compiler.eager import on_cpu
from quantpass.compiler.in_place.caches import cache_holders
from quantpass.errors import ExportError, RecipeError
from quantpass.recipe import Recipe
from quantpass.runtime import cache_ops

_PLAIN = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


class Int8Layer:
    """It takes and gives floats, and keeps their rows in one of transformers' own layers, to which all else goes.

    Keys first lose their `centre`, the mean of the first call's keys. A softmax does not see it, and a large bias
    would use up the range of the codes. Users' pickles name this class.
    """

    rows: Any
    centre: Tensor | None  # fp32 [batch, head, 1, size]
    like: Any  # the size and the type of a key, and of a value

    def __init__(self, rows: Any, centre: Tensor | None = None, like: Any = None) -> None:
        self.rows, self.centre, self.like = rows, centre, like

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "rows":
            raise AttributeError(name)
        return getattr(self.rows, name)

    def __repr__(self) -> str:
        return f"Int8Layer({self.rows})"

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        length = self.rows.get_seq_length()
        if self.centre is not None and isinstance(length, Tensor):
            self.centre.copy_(torch.where(length == 0, _mean(keys), self.centre))
        elif self.centre is None or length == 0:
            self.centre, self.like = _mean(keys), _described(keys, values)
        held = self.rows.update(_to_rows(keys.detach() - self.centre), _to_rows(values.detach()), *args, **kwargs)
        return _from_rows(held[0], self.centre, keys), _from_rows(held[1], None, values)

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.rows.lazy_initialization(*self.begin(keys, values))

    def begin(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Gets ready for keys and values like these. Returns rows for no tokens."""
        self.centre = keys.new_zeros(*keys.shape[:2], 1, keys.shape[3], dtype=torch.float32)
        self.like = _described(keys, values)
        return [cache_ops.encode(each[:, :, :0]) for each in (keys, values)]

    @property
    def keys(self) -> Tensor | None:
        return self._floats(self.rows.keys, self.centre, 0)

    @keys.setter
    def keys(self, floats: Tensor | None) -> None:
        if floats is None:
            self.centre = self.rows.keys = None
        else:
            self.centre = _mean(floats)
            self.rows.keys = _to_rows(floats.detach() - self.centre)

    @property
    def values(self) -> Tensor | None:
        return self._floats(self.rows.values, None, 1)

    @values.setter
    def values(self, floats: Tensor | None) -> None:
        self.rows.values = None if floats is None else _to_rows(floats.detach())

    @property
    def record_past(self) -> bool:
        return self.rows.record_past

    @record_past.setter
    def record_past(self, records: bool) -> None:
        self.rows.record_past = records

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows.reorder_cache(beam_idx)
        self._keep(lambda centre: centre.index_select(0, beam_idx.to(centre.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.rows.batch_repeat_interleave(repeats)
        self._keep(lambda centre: centre.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rows.batch_select_indices(indices)
        self._keep(lambda centre: centre[indices])

    def _keep(self, change: Any) -> None:
        if self.centre is not None and self.rows.get_seq_length() > 0:
            self.centre = change(self.centre)

    def _floats(self, rows: Tensor | None, centre: Tensor | None, which: int) -> Tensor | None:
        if rows is None or rows.dim() != 4:
            return rows
        size, dtype = self.like[which]
        return _from_rows(rows, None if centre is None else centre.to(rows.device), rows.new_empty(size, dtype=dtype))


cache_utils.CacheLayerMixin.register(Int8Layer)


def _mean(keys: Tensor) -> Tensor:
    return keys.detach().float().mean(2, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


def _described(*tensors: Tensor) -> tuple[tuple[int, torch.dtype], ...]:
    return tuple((each.shape[-1], each.dtype) for each in tensors)


def _has_kernel(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_cpu and not tensor.requires_grad and on_cpu.takes(tensor)


def _to_rows(floats: Tensor) -> Tensor:
    return on_cpu.to_cache(floats) if _has_kernel(floats) else cache_ops.TO_CACHE(floats)


def _from_rows(rows: Tensor, centre: Tensor | None, like: Tensor) -> Tensor:
    return (on_cpu.from_cache if _has_kernel(like) else cache_ops.FROM_CACHE)(rows, centre, like)


def follow(model: nn.Module, recipe: Recipe) -> None:
    """Makes the model's caches hold int8 if the recipe says so, and floats if not."""
    for block in cache_holders(model):
        for key in [key for key, hook in block._forward_pre_hooks.items() if hook is _use_int8]:
            del block._forward_pre_hooks[key], block._forward_pre_hooks_with_kwargs[key], vars(block)[CODES_ITS_CACHE]
        if recipe.kv_cache:
            block.register_forward_pre_hook(_use_int8, with_kwargs=True)
            vars(block)[CODES_ITS_CACHE] = True


def _use_int8(block: nn.Module, args: Any, kwargs: Any) -> None:
    """On the first block. Pickled models hold this hook, so its module and name must not change."""
    for cache in () if block.training and torch.is_grad_enabled() else _caches((*args, *kwargs.values())):
        if torch.compiler.is_exporting():
            raise ExportError(
                "An int8 key-value cache cannot be exported. Quantize with a recipe that has no kv_cache."
            )
        if cache.layer_class_to_replicate is cache_utils.DynamicLayer:
            cache.layer_class_to_replicate = _empty_layer
        for index, layer in enumerate(cache.layers):
            if type(layer) is not Int8Layer and type(layer).__name__ not in _WITHOUT_KEYS:
                cache.layers[index] = _converted(layer)
        if cache.layer_class_to_replicate not in (None, _empty_layer):
            raise _cannot_hold(cache.layer_class_to_replicate.__name__)


def _caches(values: Any) -> Iterator[Any]:
    """Cross-attention's keys and values stay in float."""
    for value in values:
        if isinstance(value, cache_utils.Cache):
            yield value.self_attention_cache if isinstance(value, cache_utils.EncoderDecoderCache) else value
        elif type(value).__name__ == "PagedAttentionCache":
            raise _cannot_hold("The paged cache of continuous batching")


def _empty_layer() -> Int8Layer:
    """Pickled caches name it."""
    return Int8Layer(cache_utils.DynamicLayer())


def _converted(layer: Any) -> Int8Layer:
    if type(layer).__name__ not in _PLAIN:
        raise _cannot_hold(type(layer).__name__)
    coded = Int8Layer(layer)
    if layer.is_initialized and layer.keys.dim() == 4:
        keys, values = layer.keys, layer.values
        filled = torch.arange(keys.shape[2], device=keys.device)[:, None] < layer.get_seq_length()
        coded.centre = _mean(keys) * keys.shape[2] / filled.sum().clamp_min(1)
        coded.like = _described(keys, values)
        layer.keys, layer.values = _to_rows(keys.detach() - coded.centre), _to_rows(values.detach())
    else:
        layer.is_initialized = False
    return coded


def _cannot_hold(name: str) -> RecipeError:
    return RecipeError(
        f"{name} cannot hold int8 keys and values. Use transformers' default cache or a static one, "
        "or a recipe that has no kv_cache."
    )
