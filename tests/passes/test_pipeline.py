"""Whole graphs after the passes. EXPECTTEST_ACCEPT=1 renews them."""

import re

import torch
from expecttest import assert_expected_inline
from torch import nn

import blocks
from harness import Definition
from quantpass import Recipe


def graph(model, x, after, recipe=None):
    """The graph with its values numbered in order, since their names differ between torch versions."""
    compiled = Definition(model, recipe)
    compiled(x)
    text = compiled.graphs[after]
    numbers = {name: f"v{i}" for i, name in enumerate(re.findall(r"^    (\w+) = ", text, re.MULTILINE))}
    return re.sub(r"(?<![.\w])\w+(?![.\w(])", lambda word: numbers.get(word[0], word[0]), text)


def test_a_layer_is_rewritten():
    assert_expected_inline(graph(nn.Linear(70, 8), torch.randn(5, 70), "rewrite"), """""")


def test_a_head_with_one_activation_scale():
    text = graph(nn.Linear(8, 200, bias=False), torch.randn(5, 8), "split_weights", Recipe(activation_scale="tensor"))
    assert_expected_inline(text, """""")


def test_a_llama_mlp():
    assert_expected_inline(graph(blocks.llama_mlp(), torch.randn(5, 128), "split_weights"), """""")
