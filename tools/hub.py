"""Loads a Hugging Face model by name or from a folder, with text or pictures for it."""

import sys
from pathlib import Path
from typing import Any

import torch

from quantpass.errors import ModelError
from quantpass.tools import samples
from quantpass.tools.workload import Batch, Request, Workload

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def from_hub(request: Request) -> Workload:
    try:
        import transformers
    except ImportError as error:
        raise ModelError(
            "Loading a Hugging Face model needs transformers. Run pip install transformers pillow, "
            "or give MODEL as package.module:factory."
        ) from error
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if request.model.startswith((".", "/", "~")) and not Path(request.model).is_dir():
        raise ModelError(f"There is no folder {request.model}. Give the folder that holds the model's config.json.")

    config = _load(transformers.AutoConfig, request.model, "model")
    architecture = (config.architectures or [""])[0]
    has_head = request.head and hasattr(transformers, architecture) and not architecture.endswith(_PRETRAINING_HEADS)
    kind = getattr(transformers, architecture) if has_head else transformers.AutoModel
    torch.manual_seed(0)  # A base model may have a pooler that the checkpoint lacks.
    model = _load(kind, request.model, "model", dtype=request.dtype or torch.float32)

    if model.main_input_name == "input_ids":
        batches = _text_batches(_load(transformers.AutoTokenizer, request.model, "tokenizer"), config, request)
    elif model.main_input_name == "pixel_values":
        batches = _picture_batches(_load(transformers.AutoImageProcessor, request.model, "image processor"), request)
    else:
        raise ModelError(
            f"{request.model} takes {model.main_input_name}, and the commands make only text and pictures. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )
    return Workload(model, batches, predicts_tokens=has_head and architecture.endswith(_CAUSAL_HEADS))


def _load(kind: Any, name: str, what: str, **settings: Any) -> Any:
    try:
        return kind.from_pretrained(name, **settings)
    except Exception as error:  # The hub, safetensors and each tokenizer raise their own types.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load the {what} {name!r}: {cause}\n"
            "MODEL is a Hugging Face name, a folder written by save_pretrained, or package.module:factory."
        ) from error


def _text_batches(tokenizer: Any, config: Any, request: Request) -> list[Batch]:
    if request.images:
        raise ModelError(f"{request.model} reads text. Use --text in place of --image.")
    limit = min(getattr(config, "max_position_embeddings", sys.maxsize), tokenizer.model_max_length)
    tokens = request.tokens or min(128, limit)
    if tokens > limit:
        raise ModelError(f"{request.model} takes at most {limit} tokens. Lower --tokens.")
    batches = []
    for ids in samples.token_batches(tokenizer, request.text, request.batch or 4, tokens):
        kwargs: dict[str, Any] = {"input_ids": ids}
        if config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = ids.clone()
        if getattr(config, "use_cache", False):
            kwargs["use_cache"] = False
        batches.append(Batch((), kwargs))
    return batches


def _picture_batches(processor: Any, request: Request) -> list[Batch]:
    if request.text or request.tokens:
        raise ModelError(f"{request.model} reads pictures. Use --image in place of --text and --tokens.")
    size = request.batch or 8
    pixels = processor(samples.read_pictures(request.images, size), return_tensors="pt")["pixel_values"]
    return [Batch((), {"pixel_values": batch}) for batch in pixels.split(size)]
