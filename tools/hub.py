"""Loads a Hugging Face model by name or from a folder, with its tokenizer or image processor."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from quantpass.checkpoints import native, stated
from quantpass.core.libraries import lacking
from quantpass.errors import ModelError, QuantpassError
from quantpass.integrations.loading_on_import import check_version

PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
# The attribute that lists the tensors which transformers made up, because the checkpoint lacks them.
MISSING, _MISSING_HEAD = "_quantpass_missing", "_quantpass_missing_head"


def load_model(name: str, dtype: torch.dtype | str, head: bool = True, pretraining_head: bool = True) -> Any:
    """A transformers model, float or converted. With the dtype "auto", its weights stay mapped from its files."""
    transformers, config = _transformers(), load_config(name)
    architecture = (config.architectures or [""])[0].removeprefix("FSDP")  # as `fully_shard` renames a class
    if head and architecture and not hasattr(transformers, architecture):
        print(f"transformers has no {architecture}, so {name} is loaded without its head", file=sys.stderr)
    head = head and hasattr(transformers, architecture)
    head = head and (pretraining_head or not architecture.endswith(PRETRAINING_HEADS))
    torch.manual_seed(0)  # A base model may have a pooler that the checkpoint lacks.

    kind = getattr(transformers, architecture) if head else transformers.AutoModel

    def foreign() -> tuple[Any, Any]:
        """Another tool's codes need neither that tool nor its kernels."""
        from quantpass.integrations.transformers import QuantpassConfig

        return _load(kind, name, "model", dtype=dtype, output_loading_info=True, quantization_config=QuantpassConfig())

    settings = stated.in_config(config.to_dict()) or (Path(name).is_dir() and stated.in_own_file(Path(name)))
    is_foreign = settings and (not isinstance(settings, dict) or settings.get("quant_method") != native.KEY)
    model, report = foreign() if is_foreign else _load(kind, name, "model", dtype=dtype, output_loading_info=True)
    if stated.part_of_codes(report["unexpected_keys"]):  # transformers has taken codes for floats.
        del model
        model, report = foreign()
    of_body, of_head = lacking(model, report["missing_keys"].__contains__)
    for needed in of_body:  # transformers made up its values.
        raise ModelError(
            f"{name} lacks {needed}, which a {type(model).__name__} needs. Correct the architectures in its "
            "config.json, or give MODEL as package.module:factory."
        )
    setattr(model, MISSING, frozenset(report["missing_keys"]))
    setattr(model, _MISSING_HEAD, of_head)
    return model


def load_config(name: str) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ModelError(f"There is no folder {name}. Give the folder that holds the model's config.json.")
    return _load(_transformers().AutoConfig, name, "model")


def lacks_head(model: Any) -> list[str]:
    """The head's parameters that transformers made up. Embedding models often name a head that they do not have."""
    return getattr(model, _MISSING_HEAD, [])


def local_folder(name: str, patterns: Sequence[str] = ("*.json", "*.safetensors")) -> Path:
    """The folder with those files of a model, which are downloaded if `name` is not one."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=list(patterns)))


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(_transformers().AutoTokenizer, name, "tokenizer")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # Given no files, transformers makes an empty one.
        raise ModelError(f"{name} has no tokenizer. Save the model's own there, with tokenizer.save_pretrained.")
    return tokenizer


def load_image_processor(name: str) -> Any:
    return _load(_transformers().AutoImageProcessor, name, "image processor")


def token_limit(config: Any) -> int:
    """XLNet's is -1, for none."""
    limit = getattr(text_config(config), "max_position_embeddings", None) or -1
    return limit if limit > 0 else sys.maxsize


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModelError(
            "Loading a Hugging Face model needs transformers. Run pip install transformers pillow, "
            "or give MODEL as package.module:factory."
        ) from error
    check_version("transformers")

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
