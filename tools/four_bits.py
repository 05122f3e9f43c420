"""Calibrates a language model for `quantpass convert --dtype int4`, on the user's text or on a sample of its own."""

import sys
from typing import Any

import torch

from quantpass import Recipe, calibrate
from quantpass.errors import OptionError
from quantpass.recipe import has_gptq
from quantpass.tools import hub, samples

_BATCH, _TOKENS = 4, 256
_RANDOM_BATCHES, _TEXT_BATCHES = 4, 16


def calibrated(model: Any, name: str, recipe: Recipe, texts: samples.Texts) -> Recipe:
    """The sizes of a layer's inputs follow from the model far more than from the text, so random tokens serve."""
    is_given = bool(texts.paths or texts.fields)
    if recipe.dtype != "int4" or recipe.calibration is not None:
        if is_given:
            raise OptionError(
                "convert uses --text only with --dtype int4. For any other, run quantpass calibrate first."
            )
        return recipe
    if has_gptq(recipe) and not is_given:
        raise OptionError("--rounding gptq would fit the codes to random tokens. Give it --text.")
    if (
        not getattr(model, "can_generate", bool)()
        or model.main_input_name != "input_ids"
        or model.config.is_encoder_decoder
    ):
        if is_given:
            raise OptionError(
                f"{name} is not a causal language model. Run quantpass calibrate, and give convert its recipe."
            )
        print(
            "With no sample, int4 is far less accurate. Give --recipe the file that quantpass calibrate writes.",
            file=sys.stderr,
        )
        return recipe
    tokens = min(_TOKENS, hub.token_limit(model.config))
    if is_given:
        batches = samples.spread(samples.padded_batches(hub.load_tokenizer(name), texts, _BATCH, tokens), _TEXT_BATCHES)
    else:
        size, generator = (_RANDOM_BATCHES, _BATCH, tokens), torch.Generator().manual_seed(0)
        batches = [
            (ids, torch.ones_like(ids))
            for ids in torch.randint(hub.text_config(model.config).vocab_size, size, generator=generator)
        ]
    print(
        f"Running {len(batches) * _BATCH * tokens} {'tokens of text' if is_given else 'random tokens'}", file=sys.stderr
    )
    return calibrate(
        model, [{"input_ids": ids, "attention_mask": mask, "use_cache": False} for ids, mask in batches], recipe
    )
