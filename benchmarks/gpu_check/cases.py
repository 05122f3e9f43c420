"""What the GPU benchmark times: layers and blocks of real models' shapes, with random weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS = (1, 16, 256, 4096, 16384)
_LONGEST_SEQUENCE = 4096
_HEAD = 128


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of the input


def _attend(q: Tensor, k: Tensor, v: Tensor, head: int, causal: bool = False) -> Tensor:
    q, k, v = (part.unflatten(-1, (-1, head)).transpose(1, 2) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return mixed.transpose(1, 2).flatten(2)


class LlamaBlock(nn.Module):
    """Without rotary positions or a cache, which quantization does not touch."""

    def __init__(self, width: int, hidden: int, head: int) -> None:
        super().__init__()
        self.head = head
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out, self.gate, self.up = (
            nn.Linear(width, outputs, bias=False) for outputs in (width, width // 4, width // 4, width, hidden, hidden)
        )
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        x = x + self.out(_attend(self.q(h), self.k(h), self.v(h), self.head, causal=True))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class EncoderBlock(nn.Module):
    """ViT's block. With `modulated` it is the image stream of Flux's, under adaLN."""

    def __init__(self, width: int, head: int, modulated: bool) -> None:
        super().__init__()
        self.head = head
        self.modulation = nn.Linear(width, 6 * width) if modulated else None
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, elementwise_affine=not modulated) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        activation = nn.GELU("tanh" if modulated else "none")
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))

    def attention(self, h: Tensor) -> Tensor:
        return self.out(_attend(self.q(h), self.k(h), self.v(h), self.head))

    def forward(self, x: Tensor) -> Tensor:
        if self.modulation is None:
            x = x + self.attention(self.attention_norm(x))
            return x + self.mlp(self.mlp_norm(x))
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(x[:, :1])).chunk(6, -1)
        x = x + gate * self.attention(self.attention_norm(x) * (1 + scale) + shift)
        return x + mlp_gate * self.mlp(self.mlp_norm(x) * (1 + mlp_scale) + mlp_shift)


def _layer(k: int, n: int) -> nn.Module:
    return nn.Sequential(nn.Linear(k, n, bias=False))


def _vit(width: int, head: int) -> nn.Module:
    return nn.Sequential(*(EncoderBlock(width, head, modulated=False) for _ in range(12)))


def cases(shrink: int = 1) -> list[Case]:
    """The most telling first, since the time may run out. `shrink` divides the widths, and its square the rows."""
    llama, llama_hidden, flux, head = (size // shrink for size in (4096, 14336, 3072, _HEAD))

    def tokens(count: int) -> int:
        return max(min(count, _LONGEST_SEQUENCE) // shrink**2, min(count, 2))

    models: list[tuple[str, Callable[[], nn.Module], int]] = [
        ("Llama-8B block", functools.partial(LlamaBlock, llama, llama_hidden, head), llama),
        ("Flux block", functools.partial(EncoderBlock, flux, head, True), flux),
    ]
    llama_layers = [(llama, llama), (llama, llama_hidden), (llama_hidden, llama)]
    for family, layers in [("Llama-8B", llama_layers), ("Flux", [(flux, flux), (flux, 4 * flux), (4 * flux, flux)])]:
        models += [(f"{family} layer {k} to {n}", functools.partial(_layer, k, n), k) for k, n in layers]
    found = [
        Case(f"{name}, M = {m}", build, (max(m // _LONGEST_SEQUENCE, 1), tokens(m), width))
        for m in sorted(ROWS, key=lambda m: m not in (1, 4096))
        for name, build, width in models
    ]
    vit = Case(
        "ViT-B encoder, batch 32",
        functools.partial(_vit, 768 // shrink, 64 // shrink),
        (32, tokens(197), 768 // shrink),
    )
    return [*found[: 2 * len(models)], vit, *found[2 * len(models) :]]


def instantiate(case: Case, device: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    with torch.device(device):
        return case.build().bfloat16().eval(), torch.randn(case.shape, dtype=torch.bfloat16)
