"""Text and pictures to feed a model."""

import io
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantpass.errors import ModelError


def read_text(path: Path | None) -> str:
    """A user's text or JSON Lines file, or the built-in sample."""
    if path is None:
        return (resources.files(__package__) / "sample.txt").read_text(encoding="utf-8")
    try:
        data = path.read_bytes()
        # json's detector tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give --text the path of a text file.") from error
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from error
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() in (".jsonl", ".ndjson") or (
        lines and lines[0][1].lstrip()[0] == "{" and _document(lines[0][1])
    ):
        documents = [(number, _document(line)) for number, line in lines]
        for number in (number for number, document in documents if document is None):
            raise ModelError(
                f'Line {number} of {path} holds no JSON with a text. Write each line as {{"text": "..."}}.'
            )
        return "\n\n".join(document for _, document in documents if document)
    return text


def _document(line: str) -> str | None:
    """The text of one line of JSON Lines: a string, or an object with one of the usual fields."""
    try:
        item = json.loads(line)
    except (ValueError, RecursionError):
        return None
    found = [item.get(field) for field in ("text", "content", "prompt")] if isinstance(item, dict) else [item]
    return next((text for text in found if isinstance(text, str)), None)


def spread(items: Sequence[Any], count: int | None) -> list[Any]:
    """At most `count` items, evenly spaced."""
    return (
        list(items) if count is None or count >= len(items) else [items[i * len(items) // count] for i in range(count)]
    )


def token_batches(tokenizer: Any, path: Path | None, batch: int, tokens: int) -> list[Tensor]:
    """The text cut into windows, each with the tokenizer's special tokens, in whole batches."""
    ids = tokenizer(read_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    before, after = _special_tokens(tokenizer)
    width = tokens - len(before) - len(after)
    if width < 1:
        raise ModelError(f"--tokens {tokens} leaves no room beside this model's special tokens. Raise it.")
    needed = batch * width
    if len(ids) < needed and path is not None:
        raise ModelError(
            f"{path} holds {len(ids)} tokens, and one batch needs {needed}. "
            "Use a longer text, or lower --batch or --tokens."
        )
    ids = ids * -(-needed // len(ids))
    rows = [before + ids[start : start + width] + after for start in range(0, len(ids) // needed * needed, width)]
    return list(torch.tensor(rows).split(batch))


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
