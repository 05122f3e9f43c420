"""Runs a Flux transformer in int8, with the picture's tokens split over all the ranks.

    torchrun --standalone --nproc-per-node 2 examples/flux_context_parallel.py [FOLDER]

FOLDER is the transformer folder of a diffusers checkpoint. Without it, a small one with random weights
is made. diffusers needs a GPU for each rank.
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, FluxTransformer2DModel

import quantpass as qp
from quantpass.integrations.diffusers import QuantpassConfig

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("folder", nargs="?")
parser.add_argument("--side", type=int, default=16, help="tokens along each side of the picture")
options = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)  # Every rank needs the same weights and inputs.
if options.folder:
    model = FluxTransformer2DModel.from_pretrained(options.folder, quantization_config=QuantpassConfig())
else:
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 4, "joint_attention_dim": 256}
    model = qp.quantize_(FluxTransformer2DModel(**sizes).eval())
model.to(device).enable_parallelism(config=ContextParallelConfig(ulysses_degree=dist.get_world_size()))

config, places = model.config, torch.arange(float(options.side))
inputs = {  # Random embeddings stand in for the text encoders'.
    "hidden_states": torch.randn(1, options.side**2, config.in_channels),
    "encoder_hidden_states": torch.randn(1, 64, config.joint_attention_dim),
    "pooled_projections": torch.randn(1, config.pooled_projection_dim),
    "timestep": torch.ones(1),
    "img_ids": torch.cartesian_prod(torch.zeros(1), places, places),
    "txt_ids": torch.zeros(64, 3),
} | ({"guidance": torch.ones(1)} if config.guidance_embeds else {})
with torch.no_grad():
    (velocity,) = model(**{name: each.to(device, model.dtype) for name, each in inputs.items()}, return_dict=False)
print(f"rank {dist.get_rank()}: velocity {list(velocity.shape)}, standard deviation {velocity.std():.4f}\n", end="")
dist.destroy_process_group()
