import concurrent.futures
import copy
import subprocess
import sys
import uuid

import blocks
import pytest
import torch
import transformers
from grids import WAYS
from harness import error
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

from quantpass import Backend, Recipe, errors, int8_backend, invalidate, quantize_
from quantpass.core import processor
from quantpass.lowering import cache_tag
from quantpass.testing import emit


def quantized(y, expected):
    return 1e-4 < error(y, expected) < 0.02


def test_the_model_and_global_settings_are_unchanged():
    def settings():
        configs = (torch._inductor.config, torch._dynamo.config, torch._functorch.config)
        return [config.get_config_copy() for config in configs], torch.backends.mha.get_fastpath_enabled()

    model, x = blocks.gelu_block(64), torch.randn(8, 64)
    plain = torch.compile(model)(x)
    state, parameters, before = copy.deepcopy(model.state_dict()), list(model.parameters()), settings()
    assert quantized(torch.compile(model, backend=int8_backend)(x), plain)
    assert settings() == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch._dynamo.reset()
    assert torch.equal(torch.compile(model)(x), plain)


def test_two_recipes_in_one_process():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    by_recipe = torch.compile(layer, backend=Backend(Recipe(rotate=False)))
    by_option = torch.compile(layer, backend=int8_backend, options={"rotate": False})
    default = torch.compile(layer, backend=int8_backend)
    results = [compiled(x) for compiled in (by_recipe, default, by_option, by_recipe)]
    assert all(quantized(result, layer(x)) for result in results)
    assert [torch.equal(result, results[0]) for result in results] == [True, False, True, True]


def test_new_kernel_sources_miss_the_cache(monkeypatch):
    def misses():
        torch._dynamo.reset()
        counters.clear()
        torch.compile(layer, backend=int8_backend)(torch.randn(8, 64))
        return counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]

    layer = nn.Linear(64, 64)
    misses()
    assert misses() == (0, 1)
    other_version = uuid.uuid4().bytes
    monkeypatch.setattr(cache_tag, "source_digest", lambda: other_version)
    assert misses() == (1, 0)


def test_a_second_process_finds_the_backend_by_name_and_hits_the_cache():
    program = """
import torch
from torch._dynamo.utils import counters
layer, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
y = torch.compile(layer, backend="quantpass")(x)
print(1e-4 < ((y - layer(x)).norm() / y.norm()).item() < 0.02, counters["aot_autograd"]["autograd_cache_hit"])
"""
    outputs = [subprocess.run([sys.executable, "-c", program], capture_output=True, text=True) for _ in range(2)]
    assert outputs[1].stdout.split() == ["True", "1"], outputs[1].stderr


def test_twenty_lengths_compile_twice():
    compiled = torch.compile(model := blocks.llama_mlp(), backend=int8_backend)
    for length in [7, *range(2, 20), 300]:
        x = torch.randn(1, length, 128)
        assert quantized(compiled(x), model(x))
    assert counters["stats"]["unique_graphs"] == 2


def test_graph_breaks_and_a_shared_block():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x)

    model, x = nn.Sequential(*(Block() for _ in range(10))), torch.randn(8, 64)
    expected = model(x)
    for block in model:
        block.compile(backend=int8_backend)
    assert quantized(model(x), expected)
    assert counters["stats"]["unique_graphs"] == 2


def test_threads_share_one_compiled_model():
    compiled = torch.compile(blocks.gelu_block(64), backend=int8_backend)
    inputs = list(torch.randn(40, 8, 64))
    expected = [compiled(x) for x in inputs]
    invalidate(compiled)  # so that the threads race to quantize, too
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(torch.no_grad(compiled), inputs), expected))


def test_graphs_with_nothing_to_quantize():
    table, ids = nn.Embedding(10, 4), torch.tensor([1, 2])
    assert torch.equal(torch.compile(table, backend=int8_backend)(ids), table(ids))
    assert torch.equal(torch.compile(lambda x: x * 2, backend=int8_backend)(ids), ids * 2)


def test_rows_that_depend_on_the_data():
    model = blocks.Layers(lambda m, x: m.layer(x[x[:, 0] > 0]).relu(), layer=nn.Linear(64, 64))
    compiled = torch.compile(model, backend=int8_backend, fullgraph=True)
    x = torch.randn(30, 64)
    assert quantized(compiled(x), model(x))
    assert compiled(-x.abs()).shape == (0, 64)


@pytest.mark.parametrize("way", WAYS)
def test_generate_with_a_static_cache(way):
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4, vocab_size=1100
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 1100, (1, 6))
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static", "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    model.compile(backend=int8_backend)
    actual = model.generate(prompt, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert quantized(actual.logits, expected.logits)


def test_inductor_options_and_the_users_own_pass_apply():
    seen = []
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(torch._inductor.config.cpp.min_chunk_size)}
    options["cpp.min_chunk_size"] = 77
    assert quantized(torch.compile(layer, backend=int8_backend, options=options)(x), layer(x))
    assert seen == [77]


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes(mode):
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    assert quantized(torch.compile(layer, backend=int8_backend, mode=mode)(x), layer(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"skipp": ["a"]}}, "'skipp' is unknown. Did you mean 'skip'"),
        ({"options": {"max_autotune": "yes"}}, "Give it a bool"),
        ({"options": {"freezing": True}}, "hides them from quantpass. Drop it"),
        ({"options": {"activations": "int8"}}, "Use 'dynamic' or 'static' or 'float'"),
        ({"mode": "fastest"}, "mode='fastest' is unknown. Use one of default"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message) as caught:
        torch.compile(nn.Linear(4, 4), backend=int8_backend, **settings)(torch.ones(4))
    assert isinstance(caught.value.inner_exception, errors.QuantpassError)


def test_global_freezing_is_refused_and_not_ignored():
    with torch._inductor.config.patch(freezing=True), pytest.raises(BackendCompilerFailed, match="Turn off"):
        torch.compile(nn.Linear(4, 4), backend=int8_backend)(torch.ones(4))


def test_a_backend_needs_a_recipe():
    with pytest.raises(errors.RecipeError, match="Pass a Recipe"):
        Backend({"rotate": False})


@pytest.mark.parametrize("options", [{"skip": ["haed"]}, {"overrides": {"haed": {"rotate": False}}}])
def test_a_pattern_that_matches_nothing_is_refused(options):
    (model := nn.Sequential()).add_module("head", nn.Linear(64, 64))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"'haed' matches nothing.*'head'"):
        torch.compile(model, backend=int8_backend, options=options)(torch.randn(8, 64))


def test_a_stored_block_may_be_compiled_with_the_whole_models_recipe():
    model, recipe = nn.Sequential(nn.Sequential(nn.Linear(64, 64)), nn.Linear(64, 64)), Recipe(skip="1")
    block, x = quantize_(model, recipe)[0], torch.randn(8, 64)
    assert error(torch.compile(block, backend=Backend(recipe))(x), block(x)) < 1e-6


def test_every_kernel_of_a_graph_is_cached_for_this_processor_alone(monkeypatch):
    def keys():
        cache_tag.source_digest.cache_clear()
        model = blocks.Layers(lambda m, x: m.layer(x.cumsum(0).sin()), layer=nn.Linear(64, 64))
        kernels = emit(model, torch.randn(8, 64), target="cpu").kernels
        return [cache_tag.source_digest(), *(kernel.source for kernel in kernels if kernel.source)]

    here = keys()
    with monkeypatch.context() as patch:
        patch.setattr(processor, "stamp", lambda: "/* another processor */")
        there = keys()
    cache_tag.source_digest.cache_clear()
    assert len(here) == len(there) == 4
    assert not set(here) & set(there)
