"""Loads real-sized models on a 2 x 2 mesh of CPU processes: peak memory, bytes gathered, and equal bits."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import quantpass as qp
from benchmarks.memory import PeakMemory
from quantpass.core.sizes import megabytes
from quantpass.sharding.ranks import from_every_rank
from quantpass.tools import hub

_WORLD = 4
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Traffic(TorchDispatchMode):
    """Counts the bytes that collectives deliver."""

    moved = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace.endswith(("c10d", "c10d_functional")):
            self.moved += sum(leaf.nbytes for leaf in torch.utils._pytree.tree_leaves(args[:1]))
        return op(*args, **kwargs or {})


def smol() -> tuple[Any, dict[str, Any]]:
    import transformers

    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(_SMOL))
    return model, {"input_ids": torch.arange(16, device="cpu")[None], "use_cache": False}


def qwen_image() -> tuple[Any, dict[str, Any]]:
    from diffusers import QwenImageTransformer2DModel

    model = QwenImageTransformer2DModel(
        1, out_channels=15, num_layers=8, num_attention_heads=6, joint_attention_dim=1000
    )
    states = [torch.linspace(-1, 1, 16 * width, device="cpu").view(1, 16, -1).sin() for width in (64, 1000)]
    inputs = {"hidden_states": states[0], "encoder_hidden_states": states[1], "timestep": torch.ones(1, device="cpu")}
    return model, inputs | {"img_shapes": [[(1, 4, 4)]]}


_MODELS = {"SmolLM2": smol, "Qwen-Image architecture": qwen_image}


def blank(name: str, dtype: str) -> tuple[Any, dict[str, Any]]:
    from accelerate import init_empty_weights

    with init_empty_weights():
        model, inputs = _MODELS[name]()
    getattr(model, "tie_weights", lambda: None)()
    return qp.quantize_(model.eval(), qp.Recipe(dtype)), inputs


def output(model: Any, inputs: dict[str, Any]) -> Tensor:
    return model(**inputs)[0]


def rank_main(rank: int, folder: Path, expected: dict[tuple[str, str], Tensor], sizes: dict[str, int]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=_WORLD, rank=rank)
    mesh, rows = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")), []
    for (name, dtype), wanted in expected.items():
        model, inputs = blank(name, dtype)
        blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        with PeakMemory() as loading:
            qp.load(model, folder / name)
        is_equal = torch.equal(output(model, inputs), wanted)  # This also builds the kernels.
        model.reshard()
        with PeakMemory() as running, Traffic() as traffic:
            output(model, inputs)
        peaks = from_every_rank(mesh, (loading.bytes, loading.kept + running.bytes, is_equal))
        columns = [", ".join(f"{peak[i] / 1e6:.0f}" for peak in peaks) for i in (0, 1)]
        share = f"{traffic.moved / sizes[name]:.3f}"
        rows.append([name, dtype, megabytes(sizes[name]), *columns, share, all(peak[2] for peak in peaks)])
    if rank == 0:
        headers = ["model", "codes", "fp32", "peak MB, loading", "running", "gathered over fp32", "same bits"]
        print(tabulate(rows, headers, "github"))
    dist.destroy_process_group()


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser("python -m benchmarks.sharding", description=__doc__).parse_args(argv)
    torch.set_num_threads(1)  # As on the ranks: torch's own attention may round differently on more.
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected, sizes = Path(scratch), {}, {}
        for name, make in _MODELS.items():
            qp.save(floats := hub.load_model(_SMOL, torch.float32) if make is smol else make()[0], folder / name)
            sizes[name] = sum(weight.nbytes for weight in floats.parameters())
            for dtype in ("int8", "fp8"):
                model, inputs = blank(name, dtype)
                expected[name, dtype] = output(qp.load(model, folder / name), inputs)
        torch.multiprocessing.spawn(rank_main, (folder, expected, sizes), _WORLD)


if __name__ == "__main__":
    main()
