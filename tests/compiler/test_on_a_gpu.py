"""Each way to run a model, with the model on a card."""

import copy

import blocks
import pytest
import torch
import torch.nn.functional as F
import transformers
from grids import slow
from harness import Definition, by_gemms, error
from torch import nn
from torch._dynamo.utils import counters

import quantpass as qp
from quantpass.runtime.write_detection import alias_of

pytestmark = pytest.mark.gpu
GREEDY = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


def stack():
    return nn.Sequential(*(blocks.gelu_block(64) for _ in range(3))).cuda()


@pytest.mark.parametrize("dtype", ["int8", slow("fp8"), slow("int4")])
def test_uncompiled_stored_weights(dtype):
    model = qp.quantize_(blocks.mixed_layers().append(blocks.gelu_block(64)), qp.Recipe(dtype))
    on_gpu = copy.deepcopy(model).cuda()
    for x in (torch.randn(rows, 64) for rows in (1, 3)):
        assert error(on_gpu(x.cuda()).cpu(), by_gemms(model)(x)) < 2e-3


def test_stored_weights_under_plain_torch_compile():
    model, x = qp.quantize_(stack()), torch.randn(3, 64, device="cuda")
    assert error(torch.compile(model, fullgraph=True)(x), Definition(model)(x)) < 1e-3


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("breaks", [False, slow(True)], ids=["whole", "in pieces"])
def test_compiling_in_place(mode, breaks):
    def with_a_break(m, x):
        torch._dynamo.graph_break()
        return x + F.gelu(m.linear(m.norm(x)))

    reference = stack()
    for block in reference if breaks else ():
        block.function = with_a_break
    model, inputs = qp.compile(copy.deepcopy(reference), mode=mode), torch.randn(4, 2, 3, 64, device="cuda")
    answers = [model(x) for x in inputs]
    assert all(1e-3 < error(answer, reference(x)) < 0.02 for answer, x in zip(answers, inputs, strict=True))


@pytest.mark.parametrize("cache", [slow(None), "static"])
@pytest.mark.parametrize("is_stored", [False, slow(True)], ids=["float", "stored"])
def test_every_step_of_generate_is_quantized(cache, is_stored):
    recipe, ids = qp.Recipe(skip="*embed*"), torch.randint(3, 1100, (1, 3), device="cuda")
    reference = blocks.llama(tied=False).cuda()
    stored = qp.quantize_(copy.deepcopy(reference), recipe)
    model = qp.compile(copy.deepcopy(stored if is_stored else reference), recipe)
    answer = model.generate(ids, cache_implementation=cache, **GREEDY)
    quantized, floats = (each(answer.sequences[:, :-1]).logits[0, -3:] for each in (stored, reference))
    for step, logits in enumerate(answer.logits):
        assert error(logits[0], quantized[step]) < error(logits[0], floats[step]) / 2
    assert counters["stats"]["unique_graphs"] == 2, "one for the prompt's blocks, and one for decoding"
    assert not counters["inductor"]["cudagraph_skips"]


def test_generate_with_offloaded_weights_and_a_static_cache():
    model, ids = qp.quantize_(blocks.llama(num_hidden_layers=1)).cuda(), torch.randint(3, 1100, (1, 3), device="cuda")
    expected, request = model(ids).logits[:, -1], GREEDY | {"min_new_tokens": 4, "max_new_tokens": 4}
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    answer = qp.offload(model, "100KB").generate(ids, past_key_values=cache, **request)
    assert error(answer.logits[0], expected) < 1e-5
    assert error(answer.logits[-1], model(answer.sequences[:, :-1]).logits[:, -1]) < 0.03


def step(optimizer, **settings):
    def change(weight):
        weight.grad = torch.randn_like(weight)
        optimizer([weight], lr=0.1, **settings).step()
        weight.grad = None

    return change


CHANGES = {
    "foreach step": step(torch.optim.SGD, foreach=True),
    "fused step": step(torch.optim.AdamW, fused=True),
    "moving average": lambda weight: torch._foreach_lerp_([weight.data], [torch.randn_like(weight)], 0.1),
    "foreach copy": lambda weight: torch._foreach_copy_([weight.data], [weight.roll(1, 0)]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_uses_weights_that_a_multi_tensor_op_changed(change):
    layer, x = nn.Linear(64, 64, device="cuda"), torch.randn(2, 64, device="cuda")
    compiled = Definition(layer)
    before = [compiled(x) for _ in range(3)][-1]
    CHANGES[change](layer.weight)
    assert error(compiled(x), layer(x)) < 0.02 < error(before, layer(x))


def test_the_next_call_uses_weights_that_a_replayed_step_changed():
    layer, x = nn.Linear(64, 64, device="cuda"), torch.randn(2, 64, device="cuda")
    compiled, layer.weight.grad = Definition(layer), torch.randn_like(layer.weight)
    unseen = alias_of(layer.weight)  # A replay, too, writes through a pointer that was taken long before.
    for _ in range(3):
        unseen.sub_(layer.weight.grad, alpha=0.1)
        assert all(error(compiled(x), layer(x)) < 0.02 for _ in range(3))
