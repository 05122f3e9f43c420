"""What a save may replace in a folder: an earlier checkpoint of ours, unless that would trade floats for codes."""

import contextlib
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from quantpass.checkpoints import native
from quantpass.checkpoints.reader import STEMS, read_index, shard_pattern
from quantpass.errors import CheckpointError

# Weights that a save would not delete, but whose config.json it would replace.
_OTHER_WEIGHTS = ("pytorch_model*.bin", "diffusion_pytorch_model*.bin", *(f"{stem}.*.safetensors" for stem in STEMS))


def replaceable_files(folder: Path, is_quantized: bool) -> set[Path]:
    """The shards and the index of our earlier checkpoint. Raises if the folder holds weights that must stay."""
    indexes = {path for stem in STEMS if (path := folder / f"{stem}.safetensors.index.json").exists()}
    current = {path for stem in STEMS for path in folder.glob(f"{stem}.safetensors")}
    for index in indexes:
        with contextlib.suppress(CheckpointError):
            current |= {path for name in read_index(index).values() if (path := folder / name).exists()}
    shards = current | {path for stem in STEMS for path in folder.glob(f"{stem}-*.safetensors")}
    for path in sorted(shards | {path for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)}):
        if not any(fnmatch(path.name, shard_pattern(stem)) for stem in STEMS) and native.KEY not in _header(path)[0]:
            raise CheckpointError(
                f"{folder} holds {path.name}, which quantpass did not write, and saving there would destroy that "
                "model. Choose another folder, or delete it first."
            )
    names = [_header(path)[1] for path in current]
    has_codes = any(name.endswith((".scales", ".weight_scale")) for some in names for name in some)
    if is_quantized and names and all(names) and not has_codes:
        raise CheckpointError(
            f"{folder} holds a float model, which cannot be made again from a quantized one. "
            "Choose another folder, or delete it first."
        )
    return shards | indexes


def _header(path: Path) -> tuple[dict[str, str], list[str]]:
    """The metadata and the tensors' names. A file that cannot be read has neither."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}, file.keys()
    except (SafetensorError, OSError):
        return {}, []
