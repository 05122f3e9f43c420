"""Decodes with a stored Llama of 1.2 billion random weights, beside a plain read of memory."""

import argparse
import statistics

import torch
import transformers
from tabulate import tabulate

import quantpass as qp
from benchmarks import hardware
from quantpass.tools import timing

_STEPS = 16


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=7)
    options, rows = parser.parse_args(), []
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes)  # type: ignore[arg-type]
    model = transformers.LlamaForCausalLM(config).eval()
    weight_bytes = sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)
    qp.compile(qp.quantize_(model))
    cache = model(torch.randint(config.vocab_size, (1, 64))).past_key_values

    def decode() -> None:
        for token in range(_STEPS):
            model(torch.tensor([[token]]), past_key_values=cache)
        cache.crop(-_STEPS)

    for threads in options.threads:
        torch.set_num_threads(threads)
        read, size = hardware.fastest_read(threads)
        times = timing.interleaved({"decode": decode, "read": read}, options.rounds)
        share = timing.speedup(times["read"], times["decode"]) * _STEPS * weight_bytes / size
        step, bandwidth = statistics.median(times["decode"]) / _STEPS, size / statistics.median(times["read"])
        rows.append([threads, f"{1e3 * step:.1f} ms", f"{bandwidth / 1e9:.1f} GB/s", f"{share:.0%}"])
    print(tabulate(rows, ["threads", "a token", "plain read", "share of that"], "github"))


if __name__ == "__main__":
    main()
