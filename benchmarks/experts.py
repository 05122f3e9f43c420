"""Mixtures of experts with random weights: their stored size, the memory that loading takes, and decoding from disk."""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from tabulate import tabulate

import quantpass as qp
from benchmarks.disk_offload import drop_from_page_cache
from benchmarks.memory import PeakMemory
from quantpass.core.sizes import megabytes
from quantpass.integrations.transformers import QuantpassConfig
from quantpass.offloading.tensor import offload_record

_SHARD, _STEPS = 250_000_000, 24
_SHARED = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 4096}
# Each has its own model's number of chosen experts, and about its proportions.
MODELS: dict[str, dict[str, Any]] = {
    "Mixtral": {"intermediate_size": 2048, "num_local_experts": 8, "num_experts_per_tok": 2},
    "Qwen3Moe": {"moe_intermediate_size": 256, "num_experts": 64, "num_experts_per_tok": 8},
    "DeepseekV3": {
        "moe_intermediate_size": 256,
        "n_routed_experts": 64,
        "first_k_dense_replace": 1,
        "intermediate_size": 2048,
        "num_key_value_heads": 8,
        "q_lora_rank": 256,
    },
    "GptOss": {"intermediate_size": 768, "num_local_experts": 24, "num_experts_per_tok": 4},
}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def bytes_from_disk() -> int:
    return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])


def write_floats(name: str, folder: Path) -> None:
    kind = getattr(transformers, f"{name}ForCausalLM")
    kind(kind.config_class(**_SHARED | MODELS[name])).save_pretrained(folder / "float", max_shard_size=_SHARD)


@torch.no_grad()
def measure(name: str, folder: Path) -> list[str]:
    kind, ids = getattr(transformers, f"{name}ForCausalLM"), torch.arange(_STEPS)[None]
    with PeakMemory() as loading:
        model = kind.from_pretrained(folder / "float", quantization_config=QuantpassConfig())
    qp.save(model, folder / "ours")
    floats, stored = size_of(folder / "float"), size_of(folder / "ours")
    is_exact = torch.equal(kind.from_pretrained(folder / "ours")(ids).logits, model(ids).logits)

    with torch.device("meta"):
        blank = kind(model.config).eval()
    streamed = qp.load(blank, folder / "ours", device="cpu", budget=stored // 4)
    stacks = [record for weight in streamed.parameters() if (record := offload_record(weight)) and record.experts]
    chosen = model.config.num_experts_per_tok * sum(record.nbytes // record.experts for record in stacks)
    cache, read = streamed(ids[:, :1]).past_key_values, 0
    for token in ids.t():
        drop_from_page_cache(folder / "ours")
        read -= bytes_from_disk()
        streamed(token[None], past_key_values=cache)
        read += bytes_from_disk()
    peak = f"{megabytes(loading.bytes)} of {megabytes(stored + _SHARD)}"
    return [name, megabytes(floats), f"{stored / floats:.3f}", peak, str(is_exact), f"{read / _STEPS / chosen:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to test; it needs 2 GB")
    options, rows, context = parser.parse_args(), [], multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.experts"])
    options.folder.mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in MODELS:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                pool.submit(write_floats, name, Path(folder)).result()
                rows.append(pool.submit(measure, name, Path(folder)).result())
    headers = ["", "fp32", "stored over that", "peak while loading, of stored plus a shard", "reloads exactly"]
    print(tabulate(rows, [*headers, "read a token, over the chosen experts"], "github"))


if __name__ == "__main__":
    main()
