"""Whole graphs after the passes. EXPECTTEST_ACCEPT=1 renews them."""

import re

import blocks
import torch
from expecttest import assert_expected_inline
from harness import Definition
from torch import nn

from quantpass import Recipe


def graph(model, x, after, recipe=None):
    """The graph with its values numbered in order, since their names differ between torch versions."""
    compiled = Definition(model, recipe)
    compiled(x)
    text = compiled.graphs[after]
    numbers = {name: f"v{i}" for i, name in enumerate(re.findall(r"^    (\w+) = ", text, re.MULTILINE))}
    return re.sub(r"(?<![.\w])\w+(?![.\w(])", lambda word: numbers.get(word[0], word[0]), text)


def test_a_layer_is_rewritten():
    assert_expected_inline(
        graph(nn.Linear(70, 8), torch.randn(5, 70), "rewrite"),
        """\
def forward(self, arg0_1, arg1_1, arg2_1):
    v0 = quantpass.quantize_weight(arg0_1, [8, 70, 70, 1, 0], 'int8', True, True, False)
    v1 = v0[1]
    v2 = v0[0]
    v3 = quantpass.quantize(arg2_1, 'int8', True)
    v4 = v3[0]
    v5 = v3[1]
    v6 = quantpass.scaled_mm(v4, v5, [v2], [v1], [arg1_1], torch.float32, 'int8')
    return (v6,)""",
    )


def test_a_head_with_one_activation_scale():
    text = graph(nn.Linear(8, 200, bias=False), torch.randn(5, 8), "split_weights", Recipe(activation_scale="tensor"))
    assert_expected_inline(
        text,
        """\
def forward(self, arg0_1, arg1_1, w0_codes, w0_scales, w0_pre_scale, w0_mean):
    v0 = quantpass.quantize(arg1_1, 'int8', True, pre_scale = w0_pre_scale, mean = w0_mean)
    v1 = v0[1]
    v2 = aten.constant_pad_nd(v1, [0, 1], 1.1754943508222875e-38)
    v3 = aten.amax(v2, [0], True)
    v4 = quantpass.quantize(arg1_1, 'int8', True, pre_scale = w0_pre_scale, mean = w0_mean, scale = v3)
    v5 = v4[0]
    v6 = v4[1]
    v7 = v4[2]
    v8 = quantpass.scaled_mm(v5, v6, [w0_codes], [w0_scales], [None], torch.float32, 'int8', row_offsets = v7)
    return (v8,)""",
    )


def test_a_llama_mlp():
    assert_expected_inline(
        graph(blocks.llama_mlp(), torch.randn(5, 128), "absorb_norms"),
        """\
def forward(self, arg0_1, arg1_1, arg2_1, arg3_1, arg4_1, w0_codes, w0_scales, w1_codes, w1_scales, w2_codes, w2_scales):
    v0 = aten.reshape(arg1_1, [-1, 128])
    v1 = quantpass.quantize(arg0_1, 'int8', True, norm = 'rms mul', eps = 1e-06, operands = [v0], norm_dtype = torch.float32)
    v2 = v1[0]
    v3 = v1[1]
    v4 = quantpass.scaled_mm(v2, v3, [w0_codes, w1_codes], [w0_scales, w1_scales], [None, None], torch.float32, 'int8', gated = True)
    v5 = quantpass.quantize(v4, 'int8', True)
    v6 = v5[0]
    v7 = v5[1]
    v8 = quantpass.scaled_mm(v6, v7, [w2_codes], [w2_scales], [None], torch.float32, 'int8')
    v9 = aten.add.Tensor(arg0_1, v8)
    return (v9,)""",
    )
