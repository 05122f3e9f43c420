"""The error of each kind of calibration on language models, beside torchao's SmoothQuant on the same data."""

import argparse
import copy
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from quantpass import Recipe, quantize_
from quantpass.calibration.calibrating import fitted_recipe
from quantpass.calibration.observing import observe
from quantpass.core.batches import each_batch
from quantpass.core.libraries import is_conv1d
from quantpass.tools import hub, samples
from quantpass.tools.evaluate import TokenError

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
_SMOOTHING = (None, 0.25, 0.5, 0.75, "auto")


def with_linears(model: nn.Module) -> nn.Module:
    """torchao knows only nn.Linear, so GPT-2's Conv1D layers are rebuilt as those."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if is_conv1d(module):
            linear = nn.Linear(*module.weight.shape)
            linear.weight, linear.bias = nn.Parameter(module.weight.t().contiguous()), module.bias
            model.set_submodule(name, linear)
    return model


def observed_by_torchao(model: nn.Module, windows: Sequence[Tensor]) -> nn.Module:
    from torchao.prototype.smoothquant import SmoothQuantConfig
    from torchao.quantization import quantize_ as ao_quantize_

    model = with_linears(model)
    ao_quantize_(model, SmoothQuantConfig(_torchao_config("dynamic"), "prepare"))
    for ids in windows:
        model(ids, use_cache=False)
    return model


def converted_by_torchao(observed: nn.Module, activations: str, alpha: Any) -> nn.Module:
    from torchao.prototype.smoothquant import SmoothQuantConfig
    from torchao.quantization import quantize_ as ao_quantize_

    observers: list[Any] = [module.obs for module in observed.modules() if hasattr(module, "obs")]
    for observer in observers:
        observer.alpha = alpha
    model = copy.deepcopy(observed, {id(observer): observer for observer in observers})
    ao_quantize_(model, SmoothQuantConfig(_torchao_config(activations), "convert", alpha))
    return model


def _torchao_config(activations: str) -> Any:
    from torchao import quantization as ao

    if activations == "dynamic":
        return ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    granularity = [ao.PerTensor(), ao.PerRow()]
    return ao.Int8StaticActivationInt8WeightConfig(granularity=granularity, set_inductor_config=False)


def token_error(model: nn.Module, windows: Sequence[Tensor], expected: Sequence[Tensor]) -> dict[str, float]:
    error = TokenError()
    for ids, logits in zip(windows, expected, strict=True):
        error.add(ids, logits, model(ids, use_cache=False).logits)
    return error.means()


def columns(name: str, options: argparse.Namespace) -> tuple[float, dict[Any, list[str]]]:
    """The float perplexity, and for each row of the table: rotated, unrotated and torchao."""
    model = hub.load_model(name, torch.float32)
    windows = samples.token_batches(hub.load_tokenizer(name), options.text, 1, options.tokens)
    half = len(windows) // 2
    fitting, judging = samples.spread(windows[:half], options.fit), samples.spread(windows[half:], options.judge)
    expected = [model(ids, use_cache=False).logits for ids in judging]
    observations = observe(model, each_batch({"input_ids": ids, "use_cache": False} for ids in fitting))
    rival = observed_by_torchao(model, fitting)
    figures: dict[str, float] = {}

    def cell(quantized: nn.Module) -> str:
        figures.update(token_error(quantized, judging, expected))
        return f"{figures['kl']:.4f}, {figures['perplexity'] / figures['float_perplexity'] - 1:+.2%}"

    cells = {}
    for activations, smooth in itertools.product(("dynamic", "static"), _SMOOTHING):
        recipes = [Recipe(activations=activations, smooth=smooth, rotate=rotate) for rotate in (True, False)]
        row = [cell(quantize_(copy.deepcopy(model), fitted_recipe(model, observations, recipe))) for recipe in recipes]
        row.append("" if smooth == "auto" else cell(converted_by_torchao(rival, activations, smooth)))
        cells[activations, smooth] = row
        print(name, activations, smooth, row, file=sys.stderr)
    return figures["float_perplexity"], cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.smoothquant", description=__doc__)
    parser.add_argument("text", type=Path, help="its first half calibrates, and its second half judges")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--fit", type=int, default=8, help="windows to calibrate on")
    parser.add_argument("--judge", type=int, default=8, help="windows to judge on")
    options = parser.parse_args(argv)
    with torch.no_grad():
        results = {name.split("/")[-1]: columns(name, options) for name in options.models}
    keys = next(iter(results.values()))[1]
    rows = [[key[0], key[1] or "none", *(c for _, cells in results.values() for c in cells[key])] for key in keys]
    headers = [title for name in results for title in (f"{name}, rotated", "unrotated", "torchao")]
    print(tabulate(rows, ["activations", "alpha", *headers], tablefmt="github"))
    print("Each cell: KL, and the change of perplexity. Float perplexity:", {k: v[0] for k, v in results.items()})


if __name__ == "__main__":
    main()
