"""Denoises with a Qwen-Image transformer in FP8 under HSDP. No rank ever holds the float model.

    torchrun --standalone --nproc-per-node 4 examples/qwen_image_hsdp.py [FOLDER]

FOLDER is the transformer folder of a diffusers checkpoint, float or quantized. Without it, a small
one with random weights is made. Each rank takes a GPU if there are any, and else runs on the CPU.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImageTransformer2DModel
from torch.distributed.fsdp import fully_shard

import quantpass as qp


def small_checkpoint(scratch: str) -> str:
    folder = [scratch]
    if dist.get_rank() == 0:
        sizes = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256}
        QwenImageTransformer2DModel(**sizes).save_pretrained(scratch)
    dist.broadcast_object_list(folder)
    return folder[0]


def sharded_model(folder: str, mesh: dist.DeviceMesh) -> QwenImageTransformer2DModel:
    with init_empty_weights():  # It leaves the rotary tables real, since no checkpoint has them.
        model = QwenImageTransformer2DModel.from_config(QwenImageTransformer2DModel.load_config(folder))
    qp.quantize_(model, qp.Recipe(dtype="fp8"))  # On meta this only records the plan.
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh)
    return qp.load(model, folder).eval()  # Each rank reads its own rows, and quantizes them.


@torch.no_grad()
def denoise(model: QwenImageTransformer2DModel, steps: int, device: str, side: int = 8) -> torch.Tensor:
    """Random embeddings stand in for a text encoder's."""
    like = {"device": device, "dtype": model.dtype}
    latents = torch.randn(1, side * side, model.config.in_channels, **like)
    text = torch.randn(1, 16, model.config.joint_attention_dim, **like)
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(steps, device)
    for time in scheduler.timesteps:
        velocity = model(latents, text, timestep=time[None] / 1000, img_shapes=[[(1, side, side)]]).sample
        latents = scheduler.step(velocity, time, latents).prev_sample
    return latents


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--shards", type=int, default=2, help="ranks that share one copy of the weights")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    device, world = "cuda" if torch.cuda.is_available() else "cpu", int(os.environ["WORLD_SIZE"])
    if world % options.shards:
        parser.error(f"--shards {options.shards} does not divide {world} processes.")
    mesh = dist.init_device_mesh(device, (world // options.shards, options.shards), mesh_dim_names=("copy", "shard"))
    with tempfile.TemporaryDirectory() as scratch:
        model = sharded_model(options.folder or small_checkpoint(scratch), mesh)
        dist.barrier()
    for block in model.transformer_blocks if options.compile else ():
        block.compile(backend=qp.fp8_backend)  # compile_repeated_blocks goes by a class name, which FSDP changes.
    torch.manual_seed(dist.get_rank())  # Each rank makes its own picture.
    latents = denoise(model, options.steps, device)
    print(f"rank {dist.get_rank()}: latents {list(latents.shape)}, standard deviation {latents.std():.3f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
