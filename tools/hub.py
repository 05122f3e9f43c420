"""Loads a Hugging Face model by name or from a folder, with text or pictures for it."""

import sys
from pathlib import Path
from typing import Any

import torch

from quantpass import load
from quantpass.batches import Batch
from quantpass.checkpoints import native
from quantpass.errors import ModelError, QuantpassError
from quantpass.tools import samples
from quantpass.tools.workload import Request, Workload

_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def from_hub(request: Request) -> Workload:
    transformers = _transformers()
    model = load_model(request.model, request.dtype or torch.float32, head=request.head, pretraining_head=False)
    config = model.config
    if model.main_input_name == "input_ids":
        batches = _text_batches(load_tokenizer(request.model), config, request)
    elif model.main_input_name == "pixel_values":
        batches = _picture_batches(_load(transformers.AutoImageProcessor, request.model, "image processor"), request)
    else:
        raise ModelError(
            f"{request.model} takes {model.main_input_name}, and the commands make only text and pictures. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )
    return Workload(model, batches, predicts_tokens=type(model).__name__.endswith(_CAUSAL_HEADS))


def load_model(name: str, dtype: torch.dtype | str, head: bool = True, pretraining_head: bool = True) -> Any:
    """A transformers model, float or converted. With the dtype "auto", its weights stay mapped from its files."""
    transformers = _transformers()
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ModelError(f"There is no folder {name}. Give the folder that holds the model's config.json.")
    config = _load(transformers.AutoConfig, name, "model")
    architecture = (config.architectures or [""])[0]
    head = head and hasattr(transformers, architecture)
    head = head and (pretraining_head or not architecture.endswith(_PRETRAINING_HEADS))
    kind = getattr(transformers, architecture) if head else transformers.AutoModel
    torch.manual_seed(0)  # A base model may have a pooler that the checkpoint lacks.
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", native.KEY)
    if method == native.KEY:
        return _load(kind, name, "model", dtype=dtype)
    # Another tool's codes are read by `load`, which needs neither that tool nor its kernels.
    del config.quantization_config
    with torch.device("meta"):
        model = (getattr(transformers, architecture, None) or transformers.AutoModel)._from_config(config)
    load(model, local_folder(name))
    return (model if dtype == "auto" else model.to(dtype)).eval() if head else model.base_model.eval()


def local_folder(name: str) -> Path:
    """The folder with a model's safetensors files, which are downloaded if `name` is not one."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def load_tokenizer(name: str) -> Any:
    return _load(_transformers().AutoTokenizer, name, "tokenizer")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModelError(
            "Loading a Hugging Face model needs transformers. Run pip install transformers pillow, "
            "or give MODEL as package.module:factory."
        ) from error
    import quantpass.integrations.transformers  # noqa: F401

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def _load(kind: Any, name: str, what: str, **settings: Any) -> Any:
    try:
        return kind.from_pretrained(name, **settings)
    except QuantpassError:
        raise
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
