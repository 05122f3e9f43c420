"""The zoo's architectures that have random weights: two blocks of each, a few hundred wide."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.zoo.trial import Trial

_TEXT = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 9000,
}


def _transformers(kind: str, inputs: Callable[[int], dict[str, Any]], **sizes: Any) -> Callable[[], Trial]:
    def make() -> Trial:
        import transformers

        architecture = getattr(transformers, kind)
        return Trial(architecture(architecture.config_class(**sizes)).eval(), inputs)

    return make


def _language(kind: str, **sizes: Any) -> Callable[[], Trial]:
    def inputs(size: int) -> dict[str, Any]:
        return {"input_ids": torch.randint(9000, (2, 128 - 19 * size)), "use_cache": False}

    return _transformers(kind, inputs, **_TEXT, pad_token_id=0, **sizes)


def _diffusers(kind: str, inputs: Callable[[int], dict[str, Any]], **sizes: Any) -> Callable[[], Trial]:
    def make() -> Trial:
        import diffusers

        return Trial(getattr(diffusers, kind)(**sizes).eval(), inputs)

    return make


def _conditions(size: int) -> dict[str, Any]:
    return {"encoder_hidden_states": torch.randn(1, 40 + 8 * size, 256), "timestep": torch.ones(1)}


def _flux(size: int) -> dict[str, Any]:
    ids = {"img_ids": torch.rand(256, 3), "txt_ids": torch.zeros(40 + 8 * size, 3)}
    return (
        _conditions(size) | ids | {"hidden_states": torch.randn(1, 256, 64), "pooled_projections": torch.randn(1, 256)}
    )


def _qwen_image(size: int) -> dict[str, Any]:
    return _conditions(size) | {"hidden_states": torch.randn(1, 256, 64), "img_shapes": [[(1, 16, 16)]]}


def _wan(size: int) -> dict[str, Any]:
    return _conditions(size) | {"hidden_states": torch.randn(1, 16, 4, 16, 16)}


def _unet(size: int) -> dict[str, Any]:
    added = {"text_embeds": torch.randn(1, 128), "time_ids": torch.rand(1, 6)}
    return _conditions(size) | {"sample": torch.randn(1, 4, 32, 32), "added_cond_kwargs": added}


def _vae_decoder() -> Trial:
    """Stable Diffusion's, whole."""
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    return Trial(decoder.eval(), lambda size: {"sample": torch.randn(1, 4, 16, 16)})


_JOINT = {"num_attention_heads": 4, "joint_attention_dim": 256}
MODELS: dict[str, Callable[[], Trial]] = {
    "SDXL-style UNet": _diffusers(
        "UNet2DConditionModel",
        _unet,
        block_out_channels=(64, 256),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        cross_attention_dim=256,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=32,
        projection_class_embeddings_input_dim=320,
    ),
    "SD VAE decoder": _vae_decoder,
    "Flux": _diffusers(
        "FluxTransformer2DModel", _flux, num_layers=1, num_single_layers=1, pooled_projection_dim=256, **_JOINT
    ),
    "Qwen-Image": _diffusers("QwenImageTransformer2DModel", _qwen_image, num_layers=2, **_JOINT),
    "Wan": _diffusers("WanTransformer3DModel", _wan, num_layers=2, num_attention_heads=4, text_dim=256, ffn_dim=1024),
    "Qwen3": _language("Qwen3ForCausalLM", num_key_value_heads=2, head_dim=64),
    "Gemma 2": _language("Gemma2ForCausalLM", num_key_value_heads=4, head_dim=64, sliding_window=64),
    "Mixtral": _language("MixtralForCausalLM", num_key_value_heads=2),
    "ModernBERT": _language("ModernBertModel"),
    "Swin": _transformers(
        "SwinModel",
        lambda size: {"pixel_values": torch.randn(2 + size, 3, 112, 112)},
        depths=[2, 2],
        num_heads=[3, 6],
        image_size=112,
    ),
}
