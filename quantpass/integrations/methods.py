"""Wraps those methods of a library's models for which the library has no hook.

Each wrapper changes nothing for a model that quantpass has not touched.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from quantpass import stored
from quantpass.checkpoints.replacing import replaceable_files
from quantpass.integrations.shared import recipe_of, saving
from quantpass.model.members import contents_of
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor


def has_stored_weights(model: nn.Module) -> bool:
    return any(map(contents_of, model.parameters()))


def wrap(kind: Any, name: str, wrapper: Callable[..., Any], applies: Callable[[Any], Any] = has_stored_weights) -> None:
    """For a model that it `applies` to, `wrapper(original, model, ...)` takes the place of the class's method."""
    original = getattr(kind, name)
    if hasattr(original, "quantpass_wrapper"):
        return

    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, model, *args, **kwargs) if applies(model) else original(model, *args, **kwargs)

    method.quantpass_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(kind, name, method)


def wrap_model_class(kind: Any, attach: Callable[[nn.Module, Recipe], None]) -> None:
    """`attach` gives a model its quantizer."""
    wrap(kind, "save_pretrained", functools.partial(_save_pretrained, attach))
    wrap(kind, "get_memory_footprint", _memory_footprint)

    def attach_within(root: nn.Module, recipe: Recipe) -> None:
        if isinstance(root, kind):
            attach(root, recipe_of(root))
        for child in () if isinstance(root, kind) else root.children():
            if has_stored_weights(child):
                attach_within(child, recipe)

    stored.LISTENERS.append(attach_within)


def _save_pretrained(attach: Any, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The library's hooks see neither the folder nor a given state dict."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given, known = dict(call.arguments), call.signature.parameters
    if getattr(model, "_hf_peft_config_loaded", False) and "save_peft_format" in known:
        return _save_adapter(original, model, *args, **kwargs)
    folder, is_writer = Path(given["save_directory"]), given.get("is_main_process", True)
    earlier = {path: path.stat() for path in replaceable_files(folder, is_quantized=True)} if is_writer else {}
    if getattr(model, "hf_quantizer", None) is None:  # It is a part of a model that has the quantizer.
        attach(model, recipe_of(model))
    if "save_original_format" in known:  # `flat_state` has converted the names already.
        call.arguments["save_original_format"] = False
    with saving(given):
        result = original(*call.args, **call.kwargs)
    for path, before in earlier.items() if given.get("variant") is None else ():
        if path.exists() and path.stat().st_mtime_ns == before.st_mtime_ns:  # The library did not replace it.
            path.unlink()
    return result


def _save_adapter(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the adapter is written. The quantizer would give it the codes of an embedding, which peft cannot load."""
    quantizer = vars(model).pop("hf_quantizer", None)
    try:
        return original(model, *args, **kwargs)
    finally:
        model.hf_quantizer = quantizer


def _memory_footprint(original: Any, model: Any, *args: Any, **kwargs: Any) -> int:
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantizedTensor)]
    return original(model, *args, **kwargs) + sum(weight._contents.nbytes - weight.nbytes for weight in weights)
