"""`quantpass.compile` on plain modules."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers
from harness import Definition, error
from torch import nn
from torch._dynamo.utils import counters

import quantpass as qp
from quantpass import errors

pytestmark = pytest.mark.by_definition


def stack(step=lambda m, x: x + m.down(F.gelu(m.up(x)))):
    blocks = [Layers(step, up=nn.Linear(64, 96), down=nn.Linear(96, 64)) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(64, 40)).eval()


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("example", [None, (1, 5, 64), (5, 5, 64)])
def test_one_graph_serves_every_block_size_and_autograd_mode(example, stored):
    reference = stack()
    model = qp.quantize_(copy.deepcopy(reference)) if stored else copy.deepcopy(reference)
    expected = {shape: Definition(reference)(torch.ones(shape)) for shape in [(1, 7, 64), (4, 1, 64), (3, 9, 64)]}
    counters.clear()
    assert qp.compile(model, example_inputs=example and torch.randn(example)) is model
    for (shape, wanted), mode in zip(
        expected.items(), [torch.no_grad, torch.inference_mode, torch.enable_grad], strict=True
    ):
        with mode():
            assert error(model(torch.ones(shape)), wanted) < 1e-5
    assert graphs() == 1


def test_after_a_warm_up_a_new_kind_of_call_runs_quantized_with_no_graph():
    reference, x = stack(), torch.randn(6, 64)
    expected = Definition(reference)(x)
    model = qp.compile(copy.deepcopy(reference), example_inputs=torch.randn(2, 5, 64))
    counters.clear()
    assert error(model(x), expected) < 1e-5 < error(expected, reference(x))
    assert model(torch.empty(0, 5, 64)).shape == (0, 5, 40)
    assert graphs() == 0


def test_a_block_whose_matrix_only_a_graph_can_quantize_compiles_again():
    blocks = [Layers(lambda m, x: x @ m.matrix, matrix=torch.randn(64, 64)) for _ in range(2)]
    reference, x = nn.Sequential(*blocks), torch.randn(6, 64)
    model = qp.compile(copy.deepcopy(reference), example_inputs=torch.randn(2, 5, 64))
    assert 1e-3 < error(model(x), reference(x)) < 0.03
    assert graphs() == 2


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_squeeze_still_drops_a_batch_of_one(sizes):
    reference = stack(lambda m, x: m.down(m.up(x)).squeeze())
    model = qp.compile(copy.deepcopy(reference))
    for x in (torch.randn(size, 3, 64) for size in sizes):
        assert error(model(x), reference(x)) < 0.03


def test_an_argument_of_size_one_still_broadcasts():
    def forward(m, x, shift):
        return m.layer(x) + shift

    reference = Layers(forward, layer=nn.Linear(64, 64), other=torch.randn(64, 64))
    model = qp.compile(copy.deepcopy(reference))
    for shapes in [((1, 3, 64), (1, 1)), ((4, 3, 64), (1, 1, 64)), ((4, 3, 64), (4, 3, 64)), ((1, 3, 64), (4, 3, 64))]:
        args = list(map(torch.randn, shapes))
        assert error(model(*args), reference(*args)) < 0.02


def test_a_block_with_a_graph_break_is_quantized():
    def step(m, x):
        x = m.up(x)
        torch._dynamo.graph_break()
        return m.down(x)

    reference, x = stack(step), torch.randn(2, 5, 64)
    expected = qp.quantize_(copy.deepcopy(reference))(x)
    assert error(qp.compile(reference, example_inputs=x)(x), expected) < 1e-5


def test_patterns_name_layers_from_the_model_and_options_are_checked():
    reference, x = stack(), torch.randn(2, 5, 64)
    expected = qp.quantize_(copy.deepcopy(reference), qp.Recipe("fp8", skip=["1.up", "3"]))(x)
    model = qp.compile(qp.compile(copy.deepcopy(reference)), qp.Recipe("fp8"), skip=["1.up", "3"])
    assert error(model(x), expected) < 1e-5
    assert [layer.name for layer in qp.explain(model, x).layers if layer.reason] == ["1.up", "3"]
    with pytest.raises(errors.RecipeError, match="upp"):
        qp.compile(reference, skip="1.upp")
    with pytest.raises(errors.OptionError, match="rotate"):
        qp.compile(reference, rotat=False)
    for wrong in (lambda x: x, torch.compile(reference)):
        with pytest.raises(errors.ModelError, match=r"torch\.compile"):
            qp.compile(wrong)
    assert "forward" not in vars(reference[0])


def test_a_calibrated_recipe_reaches_the_blocks_and_the_layers_outside_them():
    model, x = stack(), torch.randn(4, 5, 64) * torch.logspace(-1, 1, 64)
    recipe = qp.calibrate(qp.compile(model), [x], qp.Recipe(activations="static", smooth=0.5))
    expected = qp.quantize_(copy.deepcopy(model), recipe)(x)
    assert error(qp.compile(model, recipe)(x), expected) < 1e-3


def test_a_weight_outside_the_parts_is_reported_as_float():
    model = Layers(lambda m, x: m.blocks(x @ m.matrix), blocks=stack(), matrix=torch.randn(64, 64))
    report = qp.explain(qp.compile(model), torch.randn(2, 64))
    assert {layer.name: layer.reason for layer in report.layers if layer.reason} == {
        "matrix": "it is outside the repeated blocks"
    }


def test_changed_weights_and_later_hooks_are_seen():
    model, x, seen = qp.compile(stack()), torch.randn(2, 5, 64), []
    before = model(x)
    model[3].weight.data.neg_()
    model[3].bias.neg_()
    assert error(model(x), -before) < 1e-5
    for module in (model[0], model[1].up):
        module.register_forward_hook(lambda module, args, output: seen.append(output.shape[-1]))
    model(x)
    assert seen == [64, 96]


def test_backward_raises():
    model = qp.compile(stack())
    with torch.enable_grad(), pytest.raises(errors.GradientError):
        model(torch.randn(2, 64)).sum().backward()


def test_a_copy_is_compiled_and_a_pickle_is_plain():
    reference, x = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2))), torch.randn(3, 64)
    model = qp.compile(copy.deepcopy(reference))
    expected, twin = model(x), copy.deepcopy(model)
    assert torch.equal(twin(x), expected)
    twin[1][0].weight.zero_()
    assert not torch.equal(twin(x), expected)
    assert torch.equal(model(x), expected)
    torch.save(model, file := io.BytesIO())
    assert b"quantpass" not in file.getvalue()
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), reference(x))
    assert list(model.state_dict()) == list(reference.state_dict())


def test_requests_from_several_threads():
    model, inputs = qp.compile(stack()), [torch.randn(size, 4, 64) for size in range(1, 9)]
    model(inputs[1])
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(model, inputs))
    assert all(torch.equal(answer, model(x)) for answer, x in zip(answers, inputs, strict=True))


@pytest.mark.parametrize("way", ["one graph", "no graph", "pieces"])
def test_a_block_writes_to_a_buffer_that_was_made_in_inference_mode(way):
    def add_one(calls):
        calls.add_(1)

    count = torch.compiler.disable(add_one) if way == "pieces" else add_one

    def step(m, x):
        count(m.calls)
        return m.down(m.up(x))

    model = stack(step)
    with torch.inference_mode():
        for block in model[:3]:
            block.register_buffer("calls", torch.zeros(()))
        qp.compile(model, example_inputs=torch.randn(2, 5, 64))
        model(torch.randn(5, 64) if way == "no graph" else torch.randn(3, 5, 64))
    assert [block.calls.item() for block in model[:3]] == [2, 2, 2]


def test_another_backend_does_not_bring_the_floats_back():
    reference, x = stack(), torch.randn(2, 5, 64)
    stored, model = qp.quantize_(copy.deepcopy(reference)), qp.compile(copy.deepcopy(reference))
    assert error(torch.compile(model, backend="aot_eager")(x), stored(x)) < 1e-5 < error(reference(x), stored(x))
    torch._dynamo.reset()
    with pytest.raises(Exception, match="another backend would run it in float"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    for whole, backend in ((model, qp.int8_backend), (qp.compile(copy.deepcopy(stored)), "aot_eager")):
        assert error(torch.compile(whole, backend=backend, fullgraph=True)(x), stored(x)) < 1e-5


@pytest.mark.parametrize("last", [nn.Upsample(size=(16, 16)), nn.BatchNorm2d(64)], ids=["resize", "batch norm"])
def test_a_model_that_multiplies_by_a_size(last):
    reference, x = nn.Sequential(nn.Conv2d(64, 64, 3), last), torch.randn(2, 64, 9, 11)
    assert 1e-3 < error(qp.compile(copy.deepcopy(reference))(x), reference(x)) < 0.03
