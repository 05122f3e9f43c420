"""Convolutional networks with random weights, each with an input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Denoiser(nn.Module):
    """One step of Stable Diffusion 1.5."""

    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.unet = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        self.prompt, self.step = nn.Buffer(torch.randn(1, 77, 768)), nn.Buffer(torch.tensor([500]))

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x, self.step, self.prompt).sample


def _decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))


def _classifier(name: str) -> nn.Module:
    """Its batch norms get the statistics of noise, or the values would vanish."""
    import timm

    model = timm.create_model(name)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224)], model)
    return model


_NETWORKS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "unet": (_Denoiser, (4, 64, 64)),
    "decoder": (_decoder, (4, 64, 64)),
    "conv1d": (lambda: nn.Conv1d(128, 128, 3, padding=1), (128, 200_000)),
}


def network(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    """Any other name is one of timm's."""
    make, shape = _NETWORKS.get(name, (lambda: _classifier(name), (3, 224, 224)))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().eval(), torch.randn(batch, *shape)
