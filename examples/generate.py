"""transformers' `generate` in int8.

python examples/generate.py "What is the capital of France?"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantpass as qp

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("prompt")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
qp.compile(model)  # One graph reads a prompt and one decodes, for every block and length.

messages = [{"role": "user", "content": options.prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
ids = model.generate(**inputs, max_new_tokens=40, do_sample=False)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
