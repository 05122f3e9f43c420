"""torch's fused attention ops, which hide their linear layers."""

import pytest
import torch
from harness import Definition, error
from torch import nn

from quantpass import Recipe

PADDING = torch.arange(6) >= torch.tensor([[6], [4]])
CAUSAL = torch.ones(6, 6, dtype=torch.bool).triu(1)


def check(module, layers, *inputs, **settings):
    """With every layer skipped the decomposition must be exact, and with none, close."""
    module.eval()
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    expected = module(*inputs, **settings)
    for recipe, reason, bound in [(Recipe(skip="*"), "skipped by the recipe", 1e-5), (Recipe(), None, 0.03)]:
        compiled = Definition(module, recipe)
        pairs = zip(
            *(r if isinstance(r, tuple) else (r,) for r in (compiled(*inputs, **settings), expected)), strict=True
        )
        assert all(a is e is None or error(a, e) < bound for a, e in pairs)
        assert compiled.reasons == [reason] * layers


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING}),
    ],
)
def test_encoder_layer(options, masks):
    check(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options), 4, torch.randn(2, 6, 32), **masks)


@pytest.mark.parametrize(
    "settings",
    [{}, {"need_weights": False, "attn_mask": CAUSAL}, {"average_attn_weights": False, "key_padding_mask": PADDING}],
)
@pytest.mark.parametrize("batch_first", [True, False])
def test_self_attention(settings, batch_first):
    x = torch.randn((2, 6, 32) if batch_first else (6, 2, 32))
    check(nn.MultiheadAttention(32, 4, batch_first=batch_first), 2, x, x, x, **settings)


def test_cross_attention():
    memory = torch.randn(2, 9, 32)
    check(nn.MultiheadAttention(32, 4, batch_first=True), 3, torch.randn(2, 6, 32), memory, memory)
