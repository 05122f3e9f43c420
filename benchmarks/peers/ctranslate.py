"""CTranslate2 in int8, for a T5 or a Whisper."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantpass.tools import hub


def prepare(name: str, x: Tensor, tokens: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """It writes exactly `tokens` tokens, greedily."""
    import ctranslate2

    path = ctranslate2.converters.TransformersConverter(name).convert(
        str(folder / Path(name).name), quantization="int8"
    )
    settings = {"compute_type": "int8", "intra_threads": torch.get_num_threads()}
    tokenizer = hub.load_tokenizer(name)
    if not x.is_floating_point():
        translator, source = ctranslate2.Translator(path, **settings), [tokenizer.convert_ids_to_tokens(x[0])]
        lengths = {"min_decoding_length": tokens, "max_decoding_length": tokens}
        return {"CTranslate2": lambda: translator.translate_batch(source, beam_size=1, **lengths)}
    whisper, sound = ctranslate2.models.Whisper(path, **settings), ctranslate2.StorageView.from_array(x.numpy())
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    # Its limit counts the prompt's half of the context too.
    request = {"beam_size": 1, "max_length": 2 * tokens, "suppress_tokens": [-1, tokenizer.eos_token_id]}
    assert len(whisper.generate(sound, [prompt], **request)[0].sequences_ids[0]) == tokens
    return {"CTranslate2": lambda: whisper.generate(sound, [prompt], **request)}
