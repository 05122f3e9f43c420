"""Times a prefill on two tensor-parallel ranks of one thread each, beside one rank, in float and in int8."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

import quantpass as qp
from quantpass.model.members import contents_of
from quantpass.sharding.fsdp import local

_WORLD = 2
# SmolLM2-1.7B's blocks. The heads of the smaller ones cannot be split in two.
_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 49152}


def rank_main(rank: int, folder: Path, options: argparse.Namespace) -> None:
    from transformers import LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(_WORLD)}
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=_WORLD, rank=rank)
    inputs: Any = {"input_ids": torch.arange(options.tokens)[None], "use_cache": False, "logits_to_keep": 1}
    rows: list[Any] = []
    exact: Any = None
    for name in ("fp32", "int8"):
        opened = functools.partial(LlamaForCausalLM.from_pretrained, folder / name)
        models = [opened() if rank == 0 else None, opened(distributed_config=DistributedConfig(tp_size=_WORLD))]
        backend = qp.int8_backend if name == "int8" else "inductor"
        runs = [None if model is None else torch.compile(model, backend=backend) for model in models]
        times: list[list[float]] = [[], []]
        for _ in range(options.rounds + 1):
            logits: list[Any] = []
            for run, taken in zip(runs, times, strict=True):
                dist.barrier()
                start = time.perf_counter()
                logits.append(None if run is None else run(**inputs).logits)
                taken.append(time.perf_counter() - start)
        if rank == 0:
            exact = logits[0] if exact is None else exact
            one, two = (taken[1:] for taken in times)
            speed = statistics.median(first / second for first, second in zip(one, two, strict=True))
            errors = [f"{20 * (exact.norm() / (each - exact).norm()).log10():.1f}" for each in logits]
            share = _weight_bytes(models[1]) / _weight_bytes(models[0])
            rows.append([name, statistics.median(one), statistics.median(two), speed, *errors, share])
    if rank == 0:
        headers = ["weights", "one rank, s", "two ranks, s", "speed", "SQNR, one", "SQNR, two", "a rank's bytes"]
        print(tabulate(rows, headers, "github", ".3f"))
    dist.destroy_process_group()


def _weight_bytes(model: Any) -> int:
    return sum((contents_of(weight) or local(weight)).nbytes for weight in model.parameters())


def main(argv: Sequence[str] | None = None) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    parser = argparse.ArgumentParser("python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        model: Any = LlamaForCausalLM(LlamaConfig(**_SIZES, num_hidden_layers=options.blocks, tie_word_embeddings=True))
        model.save_pretrained(Path(scratch, "fp32"))
        qp.save(qp.quantize_(model), Path(scratch, "int8"))
        del model
        torch.multiprocessing.spawn(rank_main, (Path(scratch), options), _WORLD)


if __name__ == "__main__":
    main()
