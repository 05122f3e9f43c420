"""Text and pictures to feed a model."""

import dataclasses
import functools
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor

from quantpass.errors import ModelError
from quantpass.tools.texts import read_documents


@dataclasses.dataclass(frozen=True)
class Texts:
    """A user's files, and the fields to read from their records. With no files, it is the built-in sample."""

    paths: Sequence[Path] = ()
    fields: Sequence[str] = ()

    def read(self, tokenizer: Any) -> str:
        if not self.paths:
            if self.fields:
                raise ModelError("--text-field names a field of the records in --text. Give that too.")
            return built_in_text()
        chat = functools.partial(_as_prompted, tokenizer)
        return "\n\n".join(
            filter(None, (text for path in self.paths for text in read_documents(path, list(self.fields), chat)))
        )


def built_in_text() -> str:
    return (resources.files(__package__) / "sample.txt").read_text(encoding="utf-8")


def _as_prompted(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """A chat as the model would see it."""
    if not getattr(tokenizer, "chat_template", None):
        return "\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (jinja2.TemplateError, TypeError) as error:
        raise ModelError(
            f"The model's chat template refuses a chat in --text ({error}). Correct or drop it."
        ) from error


def spread(items: Sequence[Any], count: int | None) -> list[Any]:
    """At most `count` items, evenly spaced."""
    return (
        list(items) if count is None or count >= len(items) else [items[i * len(items) // count] for i in range(count)]
    )


def token_batches(tokenizer: Any, path: Path | None, batch: int, tokens: int) -> list[Tensor]:
    """The batches of `padded_batches` that need no padding."""
    batches = padded_batches(tokenizer, Texts([path] if path else ()), batch, tokens)
    return [ids for ids, mask in batches if mask.all()]


def padded_batches(tokenizer: Any, texts: Texts, batch: int, tokens: int) -> list[tuple[Tensor, Tensor]]:
    """The text cut into windows, each with the tokenizer's special tokens, as ids and their mask.

    The rows of a last batch share what is left of a user's text, and are padded.
    """
    ids = tokenizer(texts.read(tokenizer), add_special_tokens=False, verbose=False)["input_ids"]
    before, after = _special_tokens(tokenizer)
    width = tokens - len(before) - len(after)
    if width < 1:
        raise ModelError(f"--tokens {tokens} leaves no room beside this model's special tokens. Raise it.")
    needed = batch * width
    if len(ids) < needed and texts.paths:
        raise ModelError(
            f"{' with '.join(map(str, texts.paths))} holds {len(ids)} tokens, and one batch needs {needed}. "
            "Use a longer text, or lower --batch or --tokens."
        )
    ids = torch.tensor(ids * -(-needed // len(ids)))
    whole = len(ids) // needed * needed
    windows = list(ids[:whole].split(width))
    if whole < len(ids) and texts.paths:
        windows += ids[min(whole, len(ids) - batch) :].tensor_split(batch)  # No row may be empty.
    rows = [before + window.tolist() + after for window in windows]
    padded = torch.tensor([row + [tokenizer.pad_token_id or 0] * (tokens - len(row)) for row in rows])
    masks = (torch.arange(tokens) < torch.tensor(list(map(len, rows)))[:, None]).long()
    return list(zip(padded.split(batch), masks.split(batch), strict=True))


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    probe = tokenizer("a", return_special_tokens_mask=True)
    plain = [i for i, special in enumerate(probe["special_tokens_mask"]) if not special]
    return probe["input_ids"][: plain[0]], probe["input_ids"][plain[-1] + 1 :]


def read_pictures(paths: Sequence[Path], count: int) -> list[Any]:
    """`count` or more pictures: the user's, repeated as needed, or generated ones."""
    from PIL import Image, ImageOps

    if not paths:
        return [Image.fromarray(picture.numpy()) for picture in _clouds(count)]
    pictures = []
    for path in paths:
        try:
            picture = ImageOps.exif_transpose(Image.open(path))  # Phones store them sideways.
            if picture.mode.startswith("I;16"):  # Pillow would clip it to 8 bits.
                picture = picture.convert("I").point(lambda level: level / 257)
            pictures.append(picture.convert("RGB"))
        except OSError as error:
            raise ModelError(f"Cannot read {path} as a picture ({error}). Give --image a PNG or JPEG.") from error
    return [pictures[i % len(pictures)] for i in range(-(-len(pictures) // count) * count)]


def _clouds(count: int, size: int = 256) -> Tensor:
    """Noise whose amplitude falls as 1 / frequency, as that of photographs does."""
    noise = torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size)).clamp_min(1 / size)
    fields = torch.fft.irfft2(torch.fft.rfft2(noise + 2 * noise.mean(1, keepdim=True)) / frequency)
    return (fields / fields.std() * 56 + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
