"""Runs one vLLM engine, and saves the likeliest tokens that it gives after each of a prompt's."""

import json
import sys

import torch
import vllm

LIKELIEST = 64

if __name__ == "__main__":
    folder, path, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    ids = torch.load(path)
    defaults = {"dtype": "float32", "enforce_eager": True, "max_model_len": len(ids) + 8, "max_logprobs": LIKELIEST}
    engine = vllm.LLM(folder, kv_cache_memory_bytes=200 << 20, skip_tokenizer_init=True, **defaults | settings)
    sampling = vllm.SamplingParams(max_tokens=4, ignore_eos=True, prompt_logprobs=LIKELIEST, detokenize=False)
    (answer,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    assert len(answer.outputs[0].token_ids) == 4
    rows = [
        sorted((-each.logprob, token) for token, each in row.items())[:LIKELIEST] for row in answer.prompt_logprobs[1:]
    ]
    found = torch.tensor(rows, dtype=torch.float64)
    torch.save((found[..., 1].long(), -found[..., 0], "quantpass" in sys.modules), path)
