"""A whole Flux pipeline with its transformer in int8, and its blocks compiled once for all.

    python examples/diffusers_pipeline.py [--model black-forest-labs/FLUX.1-schnell]

Without --model, a tiny pipeline with random weights paints noise, and is compared with its float self.
"""

import argparse

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

import quantpass as qp


def tiny_pipeline() -> FluxPipeline:
    sizes = {"num_attention_heads": 1, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    transformer = FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes)
    vae = AutoencoderKL(latent_channels=16, shift_factor=0.0)
    return FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, transformer)


def paint(pipeline: FluxPipeline, **request: object) -> object:
    return pipeline(**request, num_inference_steps=4, generator=torch.Generator().manual_seed(0)).images[0]


def quantize(pipeline: FluxPipeline) -> None:
    qp.quantize_(pipeline.transformer)  # This frees the floats.
    qp.compile(pipeline)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model")
parser.add_argument("--prompt", default="a lighthouse at dusk")
options = parser.parse_args()

if options.model:
    pipeline = FluxPipeline.from_pretrained(options.model, torch_dtype=torch.bfloat16)
    quantize(pipeline)
    paint(pipeline.to("cuda" if torch.cuda.is_available() else "cpu"), prompt=options.prompt).save("picture.png")
else:
    torch.manual_seed(0)
    pipeline = tiny_pipeline()
    embeddings = {"prompt_embeds": torch.randn(1, 8, 64), "pooled_prompt_embeds": torch.randn(1, 64)}
    request = embeddings | {"height": 16, "width": 16, "output_type": "pt"}
    expected = paint(pipeline, **request)
    quantize(pipeline)
    print(f"PSNR against float: {-10 * (paint(pipeline, **request) - expected).square().mean().log10():.1f} dB")
