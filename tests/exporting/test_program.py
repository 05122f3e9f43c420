"""`quantize_program`, whose result also runs without being built."""

import copy

import blocks
import pytest
import torch
import torch.nn.functional as F
from harness import Definition, error
from offloads import offloaded_copy
from torch import nn
from torch.export import Dim

from benchmarks.packages import Decoder
from quantpass import Recipe, calibrate, errors, quantize_, quantize_program
from quantpass.runtime import ops
from quantpass.runtime.fused_ops import CHAIN, Chain


def calls(program, op):
    return program.graph.find_nodes(op="call_function", target=op)


@pytest.mark.parametrize("kind", ["float", "stored", "calibrated"])
def test_a_language_model_keeps_one_int8_copy_of_each_weight(kind):
    model, ids = blocks.logits(blocks.llama(num_hidden_layers=1)), torch.randint(1100, (8, 30))
    recipe = calibrate(model, [ids], Recipe(activations="static", smooth=0.5)) if kind == "calibrated" else None
    stored = quantize_(copy.deepcopy(model), recipe)
    shapes = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    exported = torch.export.export(stored if kind == "stored" else model, (ids,), dynamic_shapes=shapes)
    program = quantize_program(exported, recipe)
    matrices = [tensor for tensor in program.state_dict.values() if tensor.dim() > 1]
    assert [tensor.dtype for tensor in matrices] == [torch.int8] * 8
    steps = [name for node in calls(program, CHAIN) for name, _ in Chain.decode(node.args[1]).steps]
    assert len(calls(program, ops.SCALED_MM)) + sum(name != "quantize" for name in steps) == 5
    assert error(program.module()(ids[:3, :11]), Definition(stored)(ids[:3, :11])) < 2e-3
    assert not calls(exported, ops.SCALED_MM)
    assert kind == "stored" or torch.equal(exported.module()(ids), model(ids))


def test_bare_parameters_chunks_skipped_layers_and_a_mutated_buffer():
    def forward(m, x):
        m.calls.add_(1)
        first, second = m.fused.chunk(2)
        return m.kept(F.linear(x, first) * F.linear(x, second) @ m.bare) * m.calls

    model = blocks.Layers(forward, fused=torch.randn(128, 64), bare=torch.randn(64, 72), kept=nn.Linear(72, 8))
    model.register_buffer("calls", torch.zeros(1))
    x, twin = torch.randn(5, 64), copy.deepcopy(model)
    program = quantize_program(torch.export.export(model, (x,)), Recipe(skip=["kept"]))
    assert [name for name, t in program.state_dict.items() if t.dim() > 1 and t.is_floating_point()] == ["kept.weight"]
    run = program.module()
    assert all(1e-3 < error(run(x), twin(x)) < 0.04 for _ in range(2))


def test_a_decode_step_keeps_its_static_cache():
    model, steps = blocks.llama(num_hidden_layers=1), [(torch.tensor([[7 * i]]), torch.tensor([i])) for i in range(4)]
    floats = Decoder(copy.deepcopy(model))
    run = quantize_program(torch.export.export(Decoder(model), steps[0])).module()
    for step in steps:
        assert 1e-3 < error(run(*step), floats(*step)) < 0.03


def test_bad_input():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(5, 64)
    exported = torch.export.export(model, (x,))
    for kind, match, arguments in [
        (errors.ExportError, "Pass what torch.export.export returns", [model]),
        (errors.ExportError, "0.weight is offloaded", [torch.export.export(offloaded_copy(model), (x,))]),
        (errors.RecipeError, "matches nothing", [exported, Recipe(skip=["head"])]),
        (errors.RecipeError, "needs calibration", [exported, Recipe(smooth=0.5)]),
    ]:
        with pytest.raises(kind, match=match):
            quantize_program(*arguments)
