"""The error of FP8 on language models, rotated or not, beside torchao's row-wise FP8 arithmetic."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks.smoothquant import MODELS, token_error, with_linears
from quantpass import Recipe, quantize_
from quantpass.tools import hub, samples


def rounded_by_torchao(rows: Tensor) -> Tensor:
    from torchao.quantization import quant_primitives as ao

    scales = ao._choose_scale_float8(rows, [1] * (rows.dim() - 1) + [rows.shape[-1]])
    return ao._dequantize_affine_float8(ao._quantize_affine_float8(rows, scales), scales)


def by_torchao(model: nn.Module, head: bool) -> nn.Module:
    """Its FP8 matmul needs a GPU, so its own rounding goes around a float one."""
    model = with_linears(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and (head or name != "lm_head"):
            module.weight = nn.Parameter(rounded_by_torchao(module.weight))
            module.register_forward_pre_hook(lambda _, args: rounded_by_torchao(args[0]))
    return model


def rows(name: str, options: argparse.Namespace) -> list[list[str]]:
    model = hub.load_model(name, torch.float32)
    windows = samples.token_batches(hub.load_tokenizer(name), options.text, 1, options.tokens)
    windows = samples.spread(windows, options.windows)
    expected = [model(ids, use_cache=False).logits for ids in windows]

    def kl(quantized: nn.Module) -> str:
        return f"{token_error(quantized, windows, expected)['kl']:.4f}"

    def ours(rotate: bool | None, head: bool) -> str:
        tables = [name for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
        untied = copy.deepcopy(model)
        untied.lm_head.weight = nn.Parameter(untied.lm_head.weight.clone())  # torchao leaves the embeddings in float.
        return kl(quantize_(untied, Recipe("fp8", rotate=rotate, skip=tables + ["lm_head"] * (not head))))

    return [
        [
            name,
            "FP8" if head else "float",
            *(ours(rotate, head) for rotate in (None, False, True)),
            kl(by_torchao(model, head)),
        ]
        for head in (True, False)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args(argv)
    with torch.no_grad():
        table = [row for name in options.models for row in rows(name, options)]
    print(
        tabulate(
            table, ["model", "head", "default", "unrotated", "rotated", "torchao"], "github", disable_numparse=True
        )
    )


if __name__ == "__main__":
    main()
