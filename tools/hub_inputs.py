"""The text or pictures that the commands give a Hugging Face model."""

from typing import Any

import torch

from quantpass.batches import Batch
from quantpass.errors import ModelError
from quantpass.tools import hub, samples
from quantpass.tools.workload import Request, Workload

_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def from_hub(request: Request) -> Workload:
    model = hub.load_model(request.model, request.dtype or torch.float32, head=request.head, pretraining_head=False)
    config = model.config
    takes = model.main_input_name
    if hasattr(config, "text_config") and hasattr(model, "logit_scale"):
        takes = "two inputs, to compare them"
    if takes == "input_ids":
        if type(model).__name__.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = -1  # A decoder looks for its last token that is no padding. Ours have none.
        batches = _text_batches(hub.load_tokenizer(request.model), config, request)
    elif takes == "pixel_values":
        batches = _picture_batches(hub.load_image_processor(request.model), request)
    else:
        raise ModelError(
            f"{request.model} takes {takes}, and the commands make only text or pictures. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )
    writes_text = takes == "input_ids" and model.can_generate() and not config.is_encoder_decoder
    return Workload(model, batches, predicts_tokens=writes_text or type(model).__name__.endswith(_CAUSAL_HEADS))


def _text_batches(tokenizer: Any, config: Any, request: Request) -> list[Batch]:
    if request.images:
        raise ModelError(f"{request.model} reads text. Use --text in place of --image.")
    limit = min(hub.token_limit(config), tokenizer.model_max_length)
    tokens = request.tokens or min(128, limit)
    if tokens > limit:
        raise ModelError(f"{request.model} takes at most {limit} tokens. Lower --tokens.")
    batches = []
    for ids in samples.token_batches(tokenizer, request.text, request.batch or 4, tokens):
        kwargs: dict[str, Any] = {"input_ids": ids}
        if config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = ids.clone()
        if getattr(hub.text_config(config), "use_cache", False):
            kwargs["use_cache"] = False
        batches.append(Batch((), kwargs))
    return batches


def _picture_batches(processor: Any, request: Request) -> list[Batch]:
    if request.text or request.tokens:
        raise ModelError(f"{request.model} reads pictures. Use --image in place of --text and --tokens.")
    size = request.batch or 8
    pixels = processor(samples.read_pictures(request.images, size), return_tensors="pt")["pixel_values"]
    return [Batch((), {"pixel_values": batch}) for batch in pixels.split(size)]
