"""Random small programs, compiled against eager. `make sweep` runs many more."""

import copy
import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import Definition, error
from torch import nn

from quantpass import Backend, Recipe, calibrate, quantize_
from quantpass.errors import CalibrationError

SWEEP = os.environ.get("HYPOTHESIS_PROFILE") == "sweep"
RECIPES = [Recipe(), Recipe(), Recipe(activations="float"), Recipe(rotate=False), Recipe(activation_scale="tensor")]


class Program(nn.Module):
    """Each step takes two earlier [batch, rows, width] values, and gives another."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        self.width = width = choose.choice([15, 32, 64, 65, 96])
        self.layers = nn.ModuleList(nn.Linear(width, width, choose.random() < 0.6) for _ in range(4))
        self.layers[3].weight = self.layers[choose.randrange(4)].weight
        self.wide, self.norm = nn.Linear(width, 2 * width), nn.LayerNorm(width)
        self.stack = nn.Parameter(torch.randn(2, width, width) * width**-0.5)
        self.conv = nn.Conv1d(width, width, 1)
        self.register_buffer("state", torch.zeros(width))
        self.filters, self.batch_norm = nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width)
        self.batch_norm.train(choose.random() < 0.5)
        self.number = choose.choice(list(NUMBERS.values()))
        self.steps = [
            (
                choose.choice(list(STEPS)),
                choose.randint(max(i - 2, 0), i),
                choose.randint(0, i),
                *choose.sample(range(4), 2),
            )
            for i in range(choose.randint(3, 9))
        ]
        self.outputs = [-1, choose.randint(1, len(self.steps))]

    def forward(self, x):
        values = [x]
        for name, a, b, first, second in self.steps:
            values.append(STEPS[name](self, values[a], values[b], self.layers[first], self.layers[second]))
        return [values[index] for index in self.outputs]


# Values near 1, of each kind that an op can take in a tensor's place. They come from the program and a tensor.
NUMBERS = {
    "int": lambda m, a: 2,
    "float": lambda m, a: 0.75,
    "bool": lambda m, a: True,
    "size": lambda m, a: a.shape[0],
    "arithmetic on sizes": lambda m, a: a.shape[1] % 2 + a.numel() // a.numel(),
    "ratio of sizes": lambda m, a: (a.shape[1] + 1) / a.shape[1],
    "root of a size": lambda m, a: a.shape[0] ** -0.5,
    "filled with a size": lambda m, a: a.new_full((), a.shape[0]),
    "scalar tensor": lambda m, a: m.norm.weight[0],
    "integer tensor": lambda m, a: torch.ones(a.shape[-1], dtype=torch.int32),
}


def own_norm(m, a, b, f, g):
    number = m.number(m, a)
    return f(a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + number) * number * (m.norm.weight + number))


def resized(m, a, b, f, g):
    images = m.filters(a.mT)[:, :, None]
    return F.interpolate(F.interpolate(images, size=(2, 7)), size=(1, a.shape[1]), mode="bilinear")[:, :, 0].mT


def reshaped_by_sizes(m, a, b, f, g):
    batch, rows, width = a.shape
    flat = m.norm(a).reshape(batch * rows, width)
    return (F.silu(f(flat)).view(batch, -1) * g(flat).view(batch, rows * width)).view(-1, rows, width) + b


# Each puts a number where a pattern expects a tensor or a constant.
WITH_NUMBERS = {
    "factor": lambda m, a, b, f, g: f(a) * m.number(m, a) + m.number(m, b) * g(b).relu(),
    "inside a gate": lambda m, a, b, f, g: (f(a) + m.number(m, a)).sigmoid() * (g(a) / m.number(m, a)) + b,
    "alpha": lambda m, a, b, f, g: torch.add(f(a), 0.25, alpha=2).tanh() * g(a) * m.number(m, a),
    "choice": lambda m, a, b, f, g: torch.where(a > m.number(m, a), f(a), 0.5).clamp_min(-a.shape[0]) * g(a) + b,
    "before a layer": lambda m, a, b, f, g: f(m.norm(a) * m.number(m, a) + m.number(m, a)),
    "scaled weight": lambda m, a, b, f, g: F.linear(a, f.weight * m.number(m, a)),
    "after a convolution": lambda m, a, b, f, g: m.filters(a.mT).mT * m.number(m, a) - m.number(m, a),
    "batch norm": lambda m, a, b, f, g: b + m.batch_norm(m.filters(torch.cat([a, b, -a, -b]).mT))[: len(a)].mT,
    "rows of a weight": lambda m, a, b, f, g: f(a) + F.linear(a, g.weight[: len(a)]).mean(-1, keepdim=True),
    **{step.__name__: step for step in (own_norm, resized, reshaped_by_sizes)},
}


def written_through_a_view(m, a, b, f, g):
    y = f(a)
    y[:, :1].mul_(2)
    return y + g(a)


def input_changed_between(m, a, b, f, g):
    own = a.clone()
    y = f(own)
    return y + g(own.add_(b))


def remembers(m, a, b, f, g):
    m.state.add_(f(a).mean((0, 1)))
    return b + m.state


def attends(m, a, b, f, g):
    heads = [part.unflatten(-1, (2 - m.width % 2, -1)).transpose(1, 2) for part in (f(a), g(a), b)]
    return a + F.scaled_dot_product_attention(*heads, is_causal=f.bias is None).transpose(1, 2).flatten(2)


STEPS = {
    "layer": lambda m, a, b, f, g: f(a),
    "residual": lambda m, a, b, f, g: b + F.gelu(f(a)),
    "tanh": lambda m, a, b, f, g: f(a).tanh(),
    "norm": lambda m, a, b, f, g: m.norm(a),
    "rms": lambda m, a, b, f, g: f(F.rms_norm(a, (m.width,), m.norm.weight)),
    "gate": lambda m, a, b, f, g: F.silu(f(a)) * g(a) + b,
    "siblings": lambda m, a, b, f, g: f(a).flip(-1) + g(a).roll(1, 1),
    "transposed weight": lambda m, a, b, f, g: a @ f.weight,
    "weight first": lambda m, a, b, f, g: (f.weight @ a.mT).mT,
    "chunked output": lambda m, a, b, f, g: torch.sub(*m.wide(a).chunk(2, -1)),
    "strided output": lambda m, a, b, f, g: m.wide(a)[..., ::2],
    "sliced weight": lambda m, a, b, f, g: F.linear(a, m.wide.weight[1::2]),
    "sliced depth": lambda m, a, b, f, g: F.linear(a[..., 3:], f.weight[:, 3:]),
    "transposed input": lambda m, a, b, f, g: f(a.transpose(0, 1)).transpose(0, 1),
    "expanded input": lambda m, a, b, f, g: f(a[:, :1].expand_as(a)) + b,
    "addmm": lambda m, a, b, f, g: torch.addmm(
        b.flatten(0, 1), a.flatten(0, 1), f.weight.t(), beta=0.5, alpha=2
    ).view_as(a),
    "cast": lambda m, a, b, f, g: F.linear(a.float(), f.weight.float()).to(a.dtype),
    "permuted epilogue": lambda m, a, b, f, g: f(a).transpose(0, 1).relu().contiguous().transpose(0, 1),
    "concatenated": lambda m, a, b, f, g: torch.cat([f(a).relu(), g(b)], 1)[:, ::2],
    "experts": lambda m, a, b, f, g: a @ m.stack,
    "convolution": lambda m, a, b, f, g: m.conv(a.mT).relu().mT,
    **{step.__name__: step for step in (written_through_a_view, input_changed_between, remembers, attends)},
    **WITH_NUMBERS,
}


def check(seed, compiled, smoothed=False):
    torch.manual_seed(seed)
    choose = random.Random(-seed)
    dtype, recipe = choose.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16]), choose.choice(RECIPES)
    eager = Program(seed).to(dtype)
    if smoothed:
        skipped = choose.sample(["layers.0", "layers.1", "layers.2", "wide"], choose.randint(0, 2))
        batches = list(torch.randn(16, 2, 3, eager.width, dtype=dtype))  # One step keeps only a row of each.
        recipe = calibrate(copy.deepcopy(eager), batches, dataclasses.replace(recipe, smooth=0.5, skip=skipped))
    model = quantize_(copy.deepcopy(eager), recipe) if choose.random() < 0.3 else copy.deepcopy(eager)
    run = compiled(model, recipe, dynamic=choose.choice([None, True]))
    for rows in choose.sample([1, 2, 3, 9, 40], 2):
        x = torch.randn(2, rows, eager.width, dtype=dtype)
        for actual, expected in zip([*run(x), model.state], [*eager(x), eager.state], strict=True):
            assert error(actual, expected) < 0.08, (eager.steps, dtype, recipe)


@pytest.mark.parametrize("seed", [slow(seed, unless=seed < 1006) for seed in range(1000, 1300 if SWEEP else 1012)])
def test_the_passes(seed):
    check(seed, Definition)


@pytest.mark.parametrize("number", [slow(name, unless=name in ("size", "ratio of sizes")) for name in NUMBERS])
def test_a_number_in_any_place_breaks_no_pattern(number):
    model, x = Program(0).train(), torch.randn(3, 5, Program(0).width)
    model.number = NUMBERS[number]
    model.steps = [(name, 0, 0, 0, 1) for name in WITH_NUMBERS]
    model.outputs = range(1, len(model.steps) + 1)
    results = zip(WITH_NUMBERS, Definition(model, dynamic=True)(x), model(x), strict=True)
    assert [name for name, actual, expected in results if not error(actual, expected) < 0.04] == []


@pytest.mark.filterwarnings("ignore:No batch reached")
@pytest.mark.parametrize("seed", range(2000, 2100 if SWEEP else 2003))
def test_the_passes_with_smoothing_and_skipped_layers(seed):
    try:
        check(seed, Definition, smoothed=True)
    except CalibrationError as refusal:
        if "reached no layer" not in str(refusal):
            raise
        pytest.skip("this program has no layer to calibrate")


@pytest.mark.parametrize("seed", range(150) if SWEEP else [0, slow(1), slow(2)])
def test_the_kernels(seed):
    check(seed, lambda model, recipe, dynamic: torch.compile(model, backend=Backend(recipe), dynamic=dynamic))
