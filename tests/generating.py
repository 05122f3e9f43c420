"""Tiny language models, and each kind of request that a service makes of one."""

import copy

import torch
import transformers
from torch._dynamo.utils import counters

import quantpass as qp
from quantpass.compiler.in_place import parts_in

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
GREEDY = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
EXACT = qp.Recipe(activations="float")
IDS = torch.randint(3, 300, (3, 20), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(20) >= torch.tensor([0, 7, 2])[:, None]).long()


def language_model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, pad_token_id=0, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def warmed_up(model, example, recipe=EXACT):
    stored = qp.quantize_(model, recipe)
    return qp.compile(copy.deepcopy(stored), recipe, example_inputs=example), stored


def graphs():
    return counters["stats"]["unique_graphs"]


def state_of(model):
    return next(iter(parts_in(model).values())).state


def without_graph(model):
    return {reason for _, reason in state_of(model).without_graph}


def logits(model, *args, **request):
    return torch.stack(model.generate(*args, **GREEDY | request).logits)


def chat(model):
    first = model.generate(IDS[:1, :5], **GREEDY)
    ids = torch.cat([first.sequences, IDS[1:2, :3]], 1)
    return logits(model, ids, past_key_values=first.past_key_values)


def in_inference_mode(model):
    with torch.inference_mode():
        return logits(model, IDS, attention_mask=MASK, cache_implementation="static")


def by_hand(model):
    cache = transformers.DynamicCache() if model.config.model_type == "llama" else None
    first = model(IDS[:, :4], past_key_values=cache)
    pieces = IDS[:, 4:].split([1, 2, 13], 1)
    return torch.cat([model(piece, past_key_values=first.past_key_values).logits for piece in pieces], 1)


def continuous_batching(model):
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16, return_logprobs=True)
    answers = model.generate_batch([IDS[0].tolist(), IDS[1, :3].tolist(), [5]], settings, paging, progress_bar=False)
    assert [answer.error for answer in answers.values()] == [None] * 3
    return torch.tensor([answer.logprobs for answer in answers.values()])


REQUESTS = {
    "one prompt": lambda model: logits(model, IDS[:1]),
    "a padded batch": lambda model: logits(model, IDS, attention_mask=MASK),
    "beams": lambda model: logits(model, IDS[:1, :4], num_beams=4),
    "a static cache": lambda model: logits(model, IDS[:1, :3], cache_implementation="static"),
    "a static cache, in inference mode": in_inference_mode,
    "a later turn": chat,
    "prompt lookup": lambda model: logits(model, IDS[:1, :6].repeat(1, 3), prompt_lookup_num_tokens=3),
    "calls by hand": by_hand,
    "continuous batching": continuous_batching,
}
