"""Generates text with a language model in int8, each of whose layers is split over all the ranks.

    torchrun --standalone --nproc-per-node 2 examples/llama_tensor_parallel.py MODEL "The capital of France is"

MODEL is a float checkpoint that transformers has a tensor-parallel plan for, and whose key/value heads
the ranks divide. Each rank takes a GPU if there are any, and else runs on the CPU.
"""

import argparse
import os

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

from quantpass.integrations.transformers import QuantpassConfig

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=20)
options = parser.parse_args()

ranks = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = AutoModelForCausalLM.from_pretrained(
    options.model, distributed_config=ranks, quantization_config=QuantpassConfig()
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
inputs = tokenizer(options.prompt, return_tensors="pt").to(model.device)
ids = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)  # Every rank must pick the same token.
if dist.get_rank() == 0:
    print(tokenizer.decode(ids[0]))
dist.destroy_process_group()
