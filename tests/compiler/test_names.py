import gc
import weakref

import pytest
import torch
from blocks import Layers
from harness import Definition, error
from torch import nn

from quantpass import Backend, Recipe, explain, quantize_
from quantpass.compiler import names
from quantpass.core import call_stack

pytestmark = pytest.mark.by_definition


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.inner(x)


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Broken() for _ in range(depth))

    def forward(self, x):
        return [block(x) for block in self.blocks]


@pytest.mark.parametrize("skipped", [0, 2])
def test_patterns_use_the_models_names_after_a_graph_break(skipped):
    model, x, recipe = Stack(12), torch.randn(3, 8), Recipe(skip=[f"blocks.{skipped}"])
    compiled = Definition(model, recipe)
    exact = [torch.equal(*pair) for pair in zip(compiled(x), model(x), strict=True)]
    assert exact == [i == skipped for i in range(12)]
    assert len([unit for unit in compiled.units if unit.decisions]) == 2, "blocks with one scheme share a graph"
    report = explain(model, x, recipe=recipe)
    assert [(layer.name, layer.scheme is None) for layer in report.layers] == [
        (f"blocks.{i}.inner", i == skipped) for i in range(12)
    ]


def test_a_compiled_forward_method_has_the_models_names():
    model, x = Stack(3), torch.randn(3, 8)
    exact = map(torch.equal, Definition(model.forward, Recipe(skip=["blocks.1"]))(x), model(x))
    assert list(exact) == [False, True, False]


def tied():
    model = Layers(lambda m, ids: m.head(m.embed(ids)), embed=nn.Embedding(20, 8), head=nn.Linear(8, 20, bias=False))
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: lambda ids: model(ids)], ids=["module", "function"]
)
def test_a_tied_head_goes_by_its_own_name(wrap):
    model, ids = tied(), torch.tensor([1, 2])
    assert [layer.name for layer in explain(wrap(model), ids).layers] == ["head"]
    assert torch.equal(Definition(wrap(model), Recipe(skip=["head"]))(ids), model(ids))


def test_containers_and_bare_parameters():
    model = Layers(
        lambda m, x: m.named["it's a-b"](x) @ m.listed[0] @ m.w,
        named=nn.ModuleDict({"it's a-b": nn.Linear(8, 8)}),
        listed=nn.ParameterList([torch.randn(8, 8)]),
        w=torch.randn(8, 8),
    )
    report = explain(model, torch.randn(8), recipe=Recipe(skip=["w"]))
    assert [(layer.name, bool(layer.scheme)) for layer in report.layers] == [
        ("named.it's a-b", True),
        ("listed.0", True),
        ("w", False),
    ]


@pytest.mark.parametrize("skipped", [0, 2])
def test_blocks_that_share_a_graph_keep_what_quantize_skipped(skipped):
    model, x = Stack(3), torch.randn(1, 8, 5)
    for block in model.blocks:
        block.inner = Layers(lambda m, x: m.w @ x, w=torch.randn(8, 8))
    quantize_(model, Recipe(skip=f"blocks.{skipped}"))
    errors = [error(*pair) for pair in zip(Definition(model)(x), model(x), strict=True)]
    assert [each < 1e-5 for each in errors] == [i == skipped for i in range(3)]


def test_a_block_that_was_compiled_alone_is_compiled_again_in_its_model():
    """The pattern matches "blocks.1" in the model, and in a block alone only "1", which has no weight."""
    model, x, backend = Stack(2), torch.randn(3, 8), Backend(Recipe(skip="*1"))
    model.blocks[0].add_module("1", nn.Identity())
    torch.compile(model.blocks[0], backend=backend)(x)
    outputs = torch.compile(model, backend=backend)(x)
    assert [error(*pair) < 1e-5 for pair in zip(outputs, model(x), strict=True)] == [False, True]


def test_names_follow_a_tensor_to_its_new_place():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    weight = model[0].weight
    assert call_stack.call_as(model, names.full_names, weight) == ("0.weight",)
    model[0].weight, model[1].weight = model[1].weight, weight
    assert call_stack.call_as(model, names.full_names, weight) == ("1.weight",)


def test_naming_a_model_does_not_keep_it_alive():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].weight.owner = model  # as a hook's closure may refer to it
    assert call_stack.call_as(model, names.full_names, model[0].weight) == ("0.weight",)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
