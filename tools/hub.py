"""Loads a Hugging Face model by name or from a folder, with text or pictures for it."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from quantpass import load
from quantpass.batches import Batch
from quantpass.checkpoints import native
from quantpass.checkpoints.contents import model_tensors
from quantpass.errors import ModelError, QuantpassError
from quantpass.stored import assign
from quantpass.tools import samples
from quantpass.tools.workload import Request, Workload

PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def from_hub(request: Request) -> Workload:
    transformers = _transformers()
    model = load_model(request.model, request.dtype or torch.float32, head=request.head, pretraining_head=False)
    config = model.config
    takes = model.main_input_name
    if hasattr(config, "text_config") and hasattr(model, "logit_scale"):
        takes = "two inputs, to compare them"
    if takes == "input_ids":
        if type(model).__name__.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = -1  # A decoder looks for its last token that is no padding. Ours have none.
        batches = _text_batches(load_tokenizer(request.model), config, request)
    elif takes == "pixel_values":
        batches = _picture_batches(_load(transformers.AutoImageProcessor, request.model, "image processor"), request)
    else:
        raise ModelError(
            f"{request.model} takes {takes}, and the commands make only text or pictures. "
            "Give MODEL as package.module:factory, a function that returns (model, inputs)."
        )
    writes_text = takes == "input_ids" and model.can_generate() and not config.is_encoder_decoder
    return Workload(model, batches, predicts_tokens=writes_text or type(model).__name__.endswith(_CAUSAL_HEADS))


def load_model(name: str, dtype: torch.dtype | str, head: bool = True, pretraining_head: bool = True) -> Any:
    """A transformers model, float or converted. With the dtype "auto", its weights stay mapped from its files."""
    transformers = _transformers()
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ModelError(f"There is no folder {name}. Give the folder that holds the model's config.json.")
    config = _load(transformers.AutoConfig, name, "model")
    architecture = (config.architectures or [""])[0].removeprefix("FSDP")  # as `fully_shard` renames a class
    if head and architecture and not hasattr(transformers, architecture):
        print(f"transformers has no {architecture}, so {name} is loaded without its head", file=sys.stderr)
    head = head and hasattr(transformers, architecture)
    head = head and (pretraining_head or not architecture.endswith(PRETRAINING_HEADS))
    torch.manual_seed(0)  # A base model may have a pooler that the checkpoint lacks.
    if (getattr(config, "quantization_config", None) or {}).get("quant_method", native.KEY) != native.KEY:
        model = _load_foreign(getattr(transformers, architecture, transformers.AutoModel), name, config, dtype)
        return model if head else model.base_model
    kind = getattr(transformers, architecture) if head else transformers.AutoModel
    model, report = _load(kind, name, "model", dtype=dtype, output_loading_info=True)
    _check_missing(name, model, report["missing_keys"])
    return model


def _load_foreign(kind: Any, name: str, config: Any, dtype: torch.dtype | str) -> Any:
    """Another tool's codes are read by `load`, which needs neither that tool nor its kernels."""
    del config.quantization_config
    build = getattr(kind, "from_config", None) or kind._from_config
    with torch.device("meta"):
        model = build(config, **({} if dtype == "auto" else {"dtype": dtype}))
    load(model, folder := local_folder(name))
    if dtype != "auto":
        own = model_tensors(model)
        model.to(dtype)
        for buffer in own.transient:  # Rotary frequencies are fp32 in a model of any dtype.
            assign(model, [buffer], own.tensors[buffer])
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = _load(_transformers().GenerationConfig, str(folder), "generation config")
    return model.eval()


def _check_missing(name: str, model: Any, missing: Collection[str]) -> None:
    """transformers fills in what a checkpoint lacks. No command reads a pooler, and a vector may be unused too."""
    missing = sorted(key for key in missing if "pooler" not in key)
    matrices = {key for key, weight in model.named_parameters() if weight.dim() == 2}
    for key in (key for key in missing if key in matrices):
        raise ModelError(
            f"{name} lacks {key}, which a {type(model).__name__} needs. Correct the architectures in its config.json, "
            "or give MODEL as package.module:factory."
        )
    if missing:
        print(f"{name} lacks {', '.join(missing)}, so transformers' initial values are used", file=sys.stderr)


def local_folder(name: str) -> Path:
    """The folder with a model's safetensors files, which are downloaded if `name` is not one."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(_transformers().AutoTokenizer, name, "tokenizer")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # Given no files, transformers makes an empty one.
        raise ModelError(f"{name} has no tokenizer. Save the model's own there, with tokenizer.save_pretrained.")
    return tokenizer


def token_limit(config: Any) -> int:
    """XLNet's is -1, for none."""
    limit = getattr(_text_config(config), "max_position_embeddings", None) or -1
    return limit if limit > 0 else sys.maxsize


def _text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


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
    limit = min(token_limit(config), tokenizer.model_max_length)
    tokens = request.tokens or min(128, limit)
    if tokens > limit:
        raise ModelError(f"{request.model} takes at most {limit} tokens. Lower --tokens.")
    batches = []
    for ids in samples.token_batches(tokenizer, request.text, request.batch or 4, tokens):
        kwargs: dict[str, Any] = {"input_ids": ids}
        if config.is_encoder_decoder:
            kwargs["decoder_input_ids"] = ids.clone()
        if getattr(_text_config(config), "use_cache", False):
            kwargs["use_cache"] = False
        batches.append(Batch((), kwargs))
    return batches


def _picture_batches(processor: Any, request: Request) -> list[Batch]:
    if request.text or request.tokens:
        raise ModelError(f"{request.model} reads pictures. Use --image in place of --text and --tokens.")
    size = request.batch or 8
    pixels = processor(samples.read_pictures(request.images, size), return_tensors="pt")["pixel_values"]
    return [Batch((), {"pixel_values": batch}) for batch in pixels.split(size)]
