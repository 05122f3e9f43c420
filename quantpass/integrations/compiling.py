"""`quantpass.compile`: finds the models in what it is given, compiles them in place, and warms them up."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.compiler import in_place
from quantpass.core import progress
from quantpass.core.batches import Batch, as_batch
from quantpass.core.libraries import is_from
from quantpass.errors import ModelError
from quantpass.recipe import Recipe, as_recipe

Compiled = TypeVar("Compiled")
# The models of a diffusers pipeline that run at every step. The others run once for each picture.
_DENOISERS = ("transformer", "unet", "prior", "controlnet")
_TEXT_MODELS = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")


def compile(model: Compiled, recipe: Recipe | None = None, *, example_inputs: Any = None, **options: Any) -> Compiled:
    """Compiles in place the parts of a model that do the work, and returns the model.

    Repeated blocks are compiled once, for every batch size and length. The float weights are kept.

    Args:
        model: An nn.Module, a SentenceTransformer, or a pipeline of transformers or diffusers.
        recipe: By default, `Recipe()`.
        example_inputs: What one request gets: a tensor, a tuple of arguments, a dict of keywords, or texts for a
            SentenceTransformer or a pipeline. With them, the graphs are built now, and on the CPU no later request
            waits for one.
        options: Recipe fields, Inductor options, `autotune`, and torch.compile's `mode`.

    Example:
        quantpass.compile(SentenceTransformer(name), example_inputs=["A sentence."]).encode(texts)
    """
    state = in_place.compile_parts(*_models(model), as_recipe(recipe), options)
    if state.recipe.kv_cache:
        from quantpass.integrations import kv_cache  # It needs transformers.

        kv_cache.follow(state.root, state.recipe)
    if example_inputs is not None:
        with torch.no_grad(), progress.shown("warming up"):
            _warm_up(model, example_inputs)
        state.is_warm = True
    return model


def _models(given: Any) -> tuple[nn.Module, list[nn.Module]]:
    """The module from which layers are named, and the modules to compile."""
    if is_from(given, "diffusers", "DiffusionPipeline"):
        found = {name: part for name, part in given.components.items() if isinstance(part, nn.Module)}
        if not (found := {name: part for name, part in found.items() if name.startswith(_DENOISERS)}):
            raise ModelError(f"This pipeline has no {' or '.join(_DENOISERS)}. Pass one of its models.")
        return nn.ModuleDict(found), list(found.values())
    model = given.model if is_from(given, "transformers", "Pipeline") else given
    if hasattr(model, "_orig_mod"):
        raise ModelError("This model has been through torch.compile. Pass the original, which is its _orig_mod.")
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"compile() got a {type(given).__name__}. Pass an nn.Module, a SentenceTransformer or a pipeline. "
            "For a function, use torch.compile(function, backend=int8_backend)."
        )
    return model, [model]


def _warm_up(model: Any, example: Any) -> None:
    if any(is_from(model, "sentence_transformers", kind) for kind in _TEXT_MODELS):
        _warm_up_texts(model, example)
    elif not isinstance(model, nn.Module):
        call = as_batch(example) if isinstance(example, Mapping | tuple) else Batch((example,), {})
        model(*call.args, **call.kwargs)
    elif isinstance(example, str) or (isinstance(example, list) and any(isinstance(each, str) for each in example)):
        raise ModelError(
            "This model takes tensors, not text. Give example_inputs=tokenizer(text, return_tensors='pt')."
        )
    else:
        writes_text = is_from(model, "transformers", "GenerationMixin")
        sizes = _twice_and_once(as_batch(example)) if writes_text else [as_batch(example)]
        for call in (call for size in sizes for call in _with_and_without_padding(size)):
            if writes_text and "labels" not in call.kwargs:
                cast(Any, model).generate(*call.args, **call.kwargs, min_new_tokens=2, max_new_tokens=2)
            else:
                model(*call.args, **call.kwargs)


def _warm_up_texts(model: Any, example: Any) -> None:
    """A batch with padding needs one graph, and a batch without it another."""
    run = model.encode if hasattr(model, "encode") else model.predict
    first = example if isinstance(example, str | tuple) else next(iter(example), "")
    shorter = "" if isinstance(first, str) else [""] * len(first) if isinstance(first, list | tuple) else first
    for texts in ([first, shorter], [first, first], [first]):
        run(texts, show_progress_bar=False)


def _twice_and_once(call: Batch) -> list[Batch]:
    """Its first row. A graph for two rows often serves one, but the reverse fails where all rows share a tensor."""
    sizes = {each.shape[:1] for each in pytree.tree_leaves(tuple(call)) if isinstance(each, Tensor)}
    if len(sizes) != 1 or () in sizes:
        return [call]
    return [Batch(*pytree.tree_map_only(Tensor, operator.itemgetter([0] * rows), tuple(call))) for rows in (2, 1)]


def _with_and_without_padding(call: Batch) -> Iterator[Batch]:
    """transformers drops a mask that hides nothing, so its blocks need a graph for each case."""
    mask = call.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] < 2:
        yield call
        return
    for first in (0, 1):
        changed = torch.ones_like(mask)
        changed[0, 0] = first
        yield Batch(call.args, call.kwargs | {"attention_mask": changed})
