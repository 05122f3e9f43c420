"""The KL of SmolLM2 at 4 bits, beside llama.cpp's types. Those need its llama-quantize program on the PATH."""

import argparse
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import quantpass as qp
from benchmarks.peers.cases import SMOL
from benchmarks.peers.llama_cpp import write_gguf
from quantpass.core.sizes import megabytes
from quantpass.model.members import sharing_copy
from quantpass.tools import hub, samples
from quantpass.tools.cli import main as command

_TOKENS, _SEEN, _JUDGED = 256, 8, 4  # the last two are batches of four
Result = tuple[str, Any, int]  # a label, a model and its bytes


def ours(model: Any, seen: list[Tensor], folder: Path) -> Iterator[Result]:
    bare = qp.quantize_(sharing_copy(model), qp.Recipe("int4"))
    yield "int4, nearest, no sample", bare, bare.get_memory_footprint()
    command(["convert", SMOL, str(folder / "int4"), "--dtype", "int4"])
    yield "int4, convert with no text", hub.load_model(str(folder / "int4"), torch.float32), _size(folder / "int4")
    for rounding in ("nearest", "gptq"):
        recipe = qp.calibrate(
            model, [{"input_ids": ids, "use_cache": False} for ids in seen], qp.Recipe("int4", rounding=rounding)
        )
        stored = qp.quantize_(sharing_copy(model), recipe)
        yield f"int4, {rounding}, calibrated", stored, stored.get_memory_footprint()


def theirs(model: Any, seen: list[Tensor], folder: Path) -> Iterator[Result]:
    """Their weights, dequantized into the float model. Rounding the activations would add a little."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    on_disk = functools.partial(names.get_name, try_suffixes=[".weight"])
    write_gguf(model, floats := folder / "floats.gguf", "F32")
    write_imatrix(model, seen, on_disk, imatrix := folder / "imatrix.gguf")
    for kind, options in (("Q4_0", []), ("Q4_0", ["--imatrix", str(imatrix)]), ("IQ4_NL", ["--imatrix", str(imatrix)])):
        subprocess.run(
            ["llama-quantize", *options, floats, path := folder / "theirs.gguf", kind], check=True, capture_output=True
        )
        tensors, copy = {each.name: each for each in gguf.GGUFReader(path).tensors}, sharing_copy(model)
        for name, _ in model.named_parameters(remove_duplicate=False):
            stored = tensors.get(str(on_disk(name))) or tensors["token_embd.weight"]
            weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = weight.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            copy.get_submodule(name.rpartition(".")[0]).weight = nn.Parameter(weight)
        yield f"llama.cpp {kind}{', imatrix' * bool(options)}", copy, path.stat().st_size


def write_imatrix(model: Any, seen: list[Tensor], on_disk: Any, path: Path) -> None:
    """What llama-imatrix writes: the sum of the squares of each column of each layer's input."""
    import gguf

    sums: dict[str, Any] = {}

    def add(name: str, layer: nn.Module, inputs: Any) -> None:
        sums[name] = sums.get(name, 0) + inputs[0].square().sum((0, 1))

    layers = [
        (name, layer) for name, layer in model.model.named_modules(prefix="model") if isinstance(layer, nn.Linear)
    ]
    hooks = [
        layer.register_forward_pre_hook(functools.partial(add, on_disk(f"{name}.weight"))) for name, layer in layers
    ]
    for ids in seen:
        model.model(ids)
    for hook in hooks:
        hook.remove()
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", sum(map(len, seen)))
    writer.add_uint32("imatrix.chunk_size", _TOKENS)
    for name, total in sums.items():
        writer.add_tensor(f"{name}.in_sum2", total[None].numpy())
        writer.add_tensor(f"{name}.counts", torch.tensor([[float(sum(map(Tensor.numel, seen)))]]).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.four_bits", description=__doc__)
    parser.add_argument("text", type=Path)
    model, rows = hub.load_model(SMOL, torch.float32), []
    batches = samples.token_batches(hub.load_tokenizer(SMOL), parser.parse_args().text, 4, _TOKENS)
    seen, judged = (
        samples.spread(batches[: len(batches) // 2], _SEEN),
        samples.spread(batches[len(batches) // 2 :], _JUDGED),
    )
    expected = [model(ids).logits.log_softmax(-1) for ids in judged]
    with tempfile.TemporaryDirectory() as folder:
        for source in (ours, *[theirs] * bool(shutil.which("llama-quantize"))):
            for label, stored, size in source(model, seen, Path(folder)):
                pairs = zip(expected, (stored(ids).logits.log_softmax(-1) for ids in judged), strict=True)
                kl = sum((p.exp() * (p - q)).sum(-1).mean() for p, q in pairs) / len(judged)
                rows.append([label, megabytes(size), f"{kl:.4f}"])
    print(tabulate(rows, ["", "size", "mean KL"], "github"))


if __name__ == "__main__":
    main()
