"""`quantpass generate`: greedy text from a language model with stored weights."""

import sys
import time
from typing import Any

import torch

from quantpass import Recipe, compile, quantize_
from quantpass.errors import ModelError
from quantpass.tools import hub
from quantpass.tools.models import is_factory
from quantpass.tools.workload import check_recipe_applies, is_stored, use_recipes_cache


def load_language_model(name: str, device: str) -> Any:
    if is_factory(name):
        raise ModelError("This command needs a tokenizer. Give MODEL as a Hugging Face name or folder.")
    model = hub.load_model(name, torch.float32 if device == "cpu" else "auto").to(device)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ModelError(f"{name} is a {type(model).__name__}, which does not write text. Use a language model.")
    if lacking := hub.lacks_head(model):
        raise ModelError(f"{name} lacks {lacking[0]}, so it would write random text. Use a whole language model.")
    return model


def store_weights(model: Any, recipe: Recipe) -> None:
    check_recipe_applies(model, recipe)
    if not is_stored(model):
        print("Quantizing", file=sys.stderr)
        quantize_(model, recipe)


def generate(
    name: str, prompt: str, recipe: Recipe, max_tokens: int, chat: bool, device: str, compiles: bool
) -> dict[str, Any]:
    model, tokenizer = load_language_model(name, device), hub.load_tokenizer(name)
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(prompt, verbose=False)["input_ids"]
    limit = hub.token_limit(model.config)
    if not ids or len(ids) + max_tokens > limit:
        raise ModelError(
            f"The prompt has {len(ids)} tokens. It needs at least one, and with --max-tokens at most {limit}."
        )
    store_weights(model, recipe)
    use_recipes_cache(model, recipe)
    if compiles:
        compile(model)

    print("Generating", file=sys.stderr)
    inputs = torch.tensor([ids], device=device)
    start = time.perf_counter()
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens, **greedy)
    seconds = time.perf_counter() - start
    new = output[0, 1 if model.config.is_encoder_decoder else len(ids) :]
    return {"text": tokenizer.decode(new, skip_special_tokens=True), "tokens": len(new), "seconds": seconds}
