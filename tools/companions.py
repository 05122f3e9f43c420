"""The files beside a model's weights that change its answers: its tokenizer or processor, its chat template, and
the pooling and the other steps of a sentence-transformers model. `convert` carries them over unchanged."""

from fnmatch import fnmatch
from pathlib import Path

from quantpass.checkpoints.reader import STEMS
from quantpass.errors import CheckpointError
from quantpass.tools import hub

_PATTERNS = (
    *(
        "*token*.json",
        "*processor*.json",
        "*vocab*",
        "merges.txt",
        "*.model",
        "*.spm",
        "*.tiktoken",
        "*.codes",
        "dict.txt",
    ),
    *("normalizer.json", "tekken.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/*"),
)
_NOT_COMPANIONS = (*(f"{stem}[.-]*" for stem in STEMS), "*.onnx")


def read_companions(name: str) -> dict[str, bytes]:
    """By their paths within the model's folder."""
    return {path: file.read_bytes() for path, file in _companions(hub.local_folder(name, _PATTERNS)).items()}


def checked_companions(files: dict[str, bytes], out: Path, is_replacing: bool) -> dict[str, bytes]:
    """`files`, unless `out` has one that would outlast them, or a user's own that would be lost."""
    for path, file in _companions(out).items():
        if path not in files:
            raise CheckpointError(
                f"{file} is not from this model, and would change its answers. Delete it, or choose another folder."
            )
        if not is_replacing and file.read_bytes() != files[path]:
            raise CheckpointError(f"Converting would overwrite {file}. Delete it, or choose another folder.")
    return files


def _companions(folder: Path) -> dict[str, Path]:
    found = {
        file.relative_to(folder).as_posix(): file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))
    }
    return {
        path: file
        for path, file in found.items()
        if file.is_file() and not any(fnmatch(path, no) for no in _NOT_COMPANIONS)
    }
