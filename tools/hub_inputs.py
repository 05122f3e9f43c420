"""The text or pictures that the commands give a Hugging Face model."""

import inspect
from typing import Any

import torch
from torch import Tensor

from quantpass.core.batches import Batch
from quantpass.errors import ModelError
from quantpass.tools import hub, samples
from quantpass.tools.samples import Texts
from quantpass.tools.workload import Request, Workload

_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def from_hub(request: Request) -> Workload:
    model = hub.load_model(request.model, request.dtype or torch.float32, head=request.head, pretraining_head=False)
    if lacking := hub.lacks_head(model):
        raise ModelError(f"{request.model} lacks {lacking[0]}, so its head would give random answers. Add --no-head.")
    config = model.config
    takes = model.main_input_name
    if hasattr(config, "text_config") and hasattr(model, "logit_scale"):
        takes = "two inputs, to compare them"
    if takes == "input_ids":
        if type(model).__name__.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = -1  # A decoder looks for its last token that is no padding, and now finds the last.
        batches, padded = _text_batches(hub.load_tokenizer(request.model), model, request)
    elif takes == "pixel_values":
        batches, padded = _picture_batches(hub.load_image_processor(request.model), model, request), None
    else:
        raise ModelError(
            f"{request.model} takes {takes}, and the commands make only text or pictures. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )
    writes_text = takes == "input_ids" and model.can_generate() and not config.is_encoder_decoder
    return Workload(model, batches, writes_text or type(model).__name__.endswith(_CAUSAL_HEADS), padded)


def _text_batches(tokenizer: Any, model: Any, request: Request) -> tuple[list[Batch], Batch | None]:
    """The batches, and the first again with padding, if the model takes a mask."""
    config = model.config
    if request.images:
        raise ModelError(f"{request.model} reads text. Use --text in place of --image.")
    limit = min(hub.token_limit(config), tokenizer.model_max_length)
    tokens = request.tokens or min(128, limit)
    if tokens > limit:
        raise ModelError(f"{request.model} takes at most {limit} tokens. Lower --tokens.")
    given = _accepted(model, tokenizer("a"))
    if unknown := given.keys() - {"input_ids", "attention_mask", "token_type_ids"}:
        raise ModelError(
            f"{request.model} also takes {', '.join(sorted(unknown))}, which the commands cannot make. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )

    def as_batch(ids: Tensor, mask: Tensor, segments: Tensor) -> Batch:
        made = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        kwargs: dict[str, Any] = {name: tensor for name, tensor in made.items() if name in given}
        if config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = ids.clone()
        if getattr(hub.text_config(config), "use_cache", False):
            kwargs["use_cache"] = False
        return Batch((), kwargs)

    windows = samples.padded_batches(tokenizer, request.texts, request.batch or 4, tokens)
    batches = [as_batch(ids, mask, torch.zeros_like(ids)) for ids, mask in windows]
    if "attention_mask" not in given:
        return batches, None
    ids = torch.cat([windows[0][0][:1]] * 2)
    lengths = torch.tensor([[tokens], [-(-tokens // 2)]])
    mask, second = (torch.arange(tokens) < lengths).long(), (torch.arange(tokens) >= lengths // 2).long()
    last_segment = max(tokenizer("a", "a").get("token_type_ids", [0]))
    # A row's last real token stays what the tokenizer ends a text with.
    ids[1, lengths[1] - 1] = ids[0, -1]
    return batches, as_batch(ids.where(mask > 0, tokenizer.pad_token_id or 0), mask, second * mask * last_segment)


def _picture_batches(processor: Any, model: Any, request: Request) -> list[Batch]:
    if request.texts != Texts() or request.tokens:
        raise ModelError(f"{request.model} reads pictures. Use --image in place of --text and --tokens.")
    size = request.batch or 8
    given = _accepted(model, processor(samples.read_pictures(request.images, size), return_tensors="pt"))
    pieces = zip(*(tensor.split(size) for tensor in given.values()), strict=True)
    return [Batch((), dict(zip(given, tensors, strict=True))) for tensors in pieces]


def _accepted(model: Any, made: Any) -> dict[str, Any]:
    """What a tokenizer or a processor gives, less what the model has no argument for."""
    arguments = inspect.signature(model.forward).parameters
    return {name: given for name, given in made.items() if name in arguments}
