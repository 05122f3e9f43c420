"""Writes small folders in other tools' formats."""

import json

import blocks
import torch
from safetensors.torch import save_file
from torch import nn

IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])
N, K = 48, 192


def llama():
    return blocks.llama(hidden_size=128, intermediate_size=256, num_hidden_layers=1)


def one_layer():
    return nn.Sequential(nn.Linear(K, N, bias=False))


def words(codes, bits, places=None):
    """Packs the last axis, with integer arithmetic."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return ((runs if places is None else runs[..., places]) << torch.arange(0, 32, bits)).sum(-1).int()


def write(folder, tensors, **config):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def write_packed(folder, quant_method="gptq", bits=4, group_size=64, **config):
    """Returns the weight."""
    size = K if group_size < 0 else group_size
    codes, zeros = torch.randint(2**bits, (K, N)), torch.randint(1, 2**bits, (K // size, N))
    scales, groups = (
        torch.rand(zeros.shape).half() / 2**bits,
        (torch.randperm if config.get("desc_act") else torch.arange)(K) // size,
    )
    if quant_method == "awq":
        parts = {
            name: words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for name, each in (("qweight", codes), ("qzeros", zeros))
        }
    else:
        less = config.get("checkpoint_format") != "gptq_v2"
        parts = {"qweight": words(codes.t(), bits).t(), "qzeros": words(zeros - int(less), bits), "g_idx": groups.int()}
    tensors = {f"0.{name}": each for name, each in (parts | {"scales": scales, "bias": torch.zeros(N)}).items()}
    write(folder, tensors, quant_method=quant_method, bits=bits, group_size=group_size, **config)
    return ((codes - zeros[groups]) * scales[groups].float()).t()
