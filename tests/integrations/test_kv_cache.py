"""`Recipe(kv_cache="int8")`: its rows, its kernels, and its layer among transformers' own."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from generating import IDS, MASK, REQUESTS, graphs, language_model, logits, warmed_up, without_graph
from grids import WAYS, slow
from harness import dynamic, error, on_target

import quantpass as qp
from quantpass.compiler.eager import on_cpu
from quantpass.integrations.kv_cache import Int8Layer
from quantpass.runtime import cache_ops
from quantpass.testing import emit

ONLY_THE_CACHE = qp.Recipe(skip="*", kv_cache="int8")


def with_int8_cache(**settings):
    floats = language_model(**{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64} | settings)
    return qp.quantize_(copy.deepcopy(floats), ONLY_THE_CACHE), floats


@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float32), (80, torch.float32), slow(8, torch.bfloat16)])
def test_the_uncompiled_kernels_are_the_definition(size, dtype):
    x, centre = torch.randn(2, 70, 3, size).to(dtype).transpose(1, 2), torch.randn(2, 3, 1, size)
    x[0, 0, 0], x[0, 0, 1, 3] = 0, 1e4
    assert torch.equal(rows := on_cpu.to_cache(x), cache_ops.to_cache(x))
    assert error(on_cpu.from_cache(rows, centre, x), cache_ops.from_cache(rows, centre, x)) < torch.finfo(dtype).eps * 2
    assert error(cache_ops.from_cache(rows, None, x)[1], x[1]) < 0.01


def on_rows(query, key_rows, value_rows, mask):
    keys, values = (cache_ops.FROM_CACHE(rows, None, query) for rows in (key_rows, value_rows))
    keys, values = (each[:, :, None].expand(-1, -1, 5, -1, -1).flatten(1, 2) for each in (keys, values))
    return F.scaled_dot_product_attention(query, keys, values, mask) * 2


def operands(queries, keys, size=80):
    rows = [dynamic(cache_ops.to_cache(torch.randn(2, 2, keys, size)), 2) for _ in range(2)]
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, :, :, : keys // 2] = False
    axes = [2] * (queries > 1)
    return dynamic(torch.randn(2, 10, queries, size), axes), *rows, dynamic(mask, [*axes, 3])


@pytest.mark.parametrize("target", ["cpu", slow("avx2")])
def test_attention_reads_the_codes_on_the_cpu(target):
    run = on_target(target, on_rows, *operands(3, 9))
    for sizes in [(2, 3), (12, 700), (13, 70), (40, 300)]:
        assert error(run(*(given := operands(*sizes))), on_rows(*given)) < 3e-6


@pytest.mark.parametrize("target", ["sm_90", slow("sm_80")])
def test_a_decode_step_reads_the_codes_in_triton(target):
    def step(query, new, key_rows, value_rows, mask):
        return on_rows(query, torch.cat([key_rows[:, :, 1:], cache_ops.TO_CACHE(new)], 2), value_rows, mask)

    query, *rest = operands(1, 40, 64)
    program = emit(step, given := (query, torch.randn(2, 2, 1, 64), *rest), target=target)
    assert not any(
        name in program.calls for name in ("scaled_dot_product", "quantpass.from_cache", "quantpass.to_cache")
    )
    assert error(program.run(*given), step(*given)) < 1e-5


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), slow("mistral", {"sliding_window": 6})])
def test_the_warm_up_serves_every_request(kind, settings, way):
    floats = language_model(kind, num_key_value_heads=2, **settings)
    model, stored = warmed_up(floats, IDS[:1], qp.Recipe(activations="float", kv_cache="int8"))
    assert (built := graphs()) <= 3
    for name, request in REQUESTS.items():
        if name != "continuous batching":
            assert error(request(model), request(stored)) < 2e-3, name
            assert (graphs(), without_graph(model)) == (built, set()), name


def test_it_takes_under_a_third_of_the_memory_and_large_key_biases_cost_nothing():
    model, floats = with_int8_cache(attention_bias=True, rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for layer in (*model.model.layers, *floats.model.layers):
        layer.self_attn.k_proj.bias[31] = layer.self_attn.k_proj.bias[63] = 300
    actual, expected = model(IDS), floats(IDS)
    assert 1e-5 < error(actual.logits, expected.logits) < 0.01
    coded, plain = actual.past_key_values.layers[0], expected.past_key_values.layers[0]
    assert coded.rows.keys.nbytes < 0.3 * plain.keys.nbytes
    assert error(coded.keys[..., :31], plain.keys[..., :31]) < 0.01


@pytest.mark.parametrize("is_static", [False, True])
def test_it_behaves_as_a_float_cache_does(is_static):
    def session(model, floats):
        cache = transformers.StaticCache(model.config, 40) if is_static else None
        cache, seen, tokens = (
            floats(IDS[:, :4], past_key_values=cache).past_key_values,
            [],
            iter(IDS[:, 4:].split(1, 1)),
        )

        def step(cache):
            seen.append(model(next(tokens), past_key_values=cache).logits)
            return cache

        step(cache).reorder_cache(torch.tensor([2, 0, 0]))
        step(cache).crop(-2)
        step(cache).layers[1].values = cache.layers[1].values * 2
        step(copy.deepcopy(step(cache)))
        step(pickle.loads(pickle.dumps(step(cache))))
        torch.save(cache, file := io.BytesIO())
        step(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        if not is_static:
            cache.batch_repeat_interleave(2)
            cache.batch_select_indices(torch.tensor([5, 0, 2]))
        step(cache).reset()
        return [*seen, step(step(cache)).layers[2].keys[:, :, :2]], cache

    model, floats = with_int8_cache()
    (actual, cache), (expected, _) = session(model, floats), session(floats, floats)
    assert {type(layer) for layer in cache.layers} == {Int8Layer}
    assert max(map(error, actual, expected)) < 0.02


@pytest.mark.by_definition
def test_the_backend_keeps_it_and_refuses_to_add_it():
    model, floats = with_int8_cache(num_hidden_layers=1)
    output = torch.compile(model, backend=qp.int8_backend, fullgraph=True)(IDS)
    assert type(output.past_key_values.layers[0]) is Int8Layer
    assert error(output.logits, model(IDS).logits) < 1e-3
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="cannot give it an int8 cache"):
        torch.compile(floats, backend=qp.Backend(qp.Recipe(kv_cache="int8")))(IDS)


def test_a_checkpoint_a_recipe_file_and_a_pickle_keep_it(tmp_path):
    recipe = qp.Recipe(kv_cache="int8")
    recipe.save(tmp_path / "recipe.json")
    assert qp.Recipe.load(tmp_path / "recipe.json") == recipe != qp.Recipe()
    (model := qp.quantize_(language_model(), recipe)).save_pretrained(tmp_path / "model")
    expected = logits(model, IDS, attention_mask=MASK)
    for twin in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert type(twin(IDS).past_key_values.layers[0]) is Int8Layer
        assert torch.equal(logits(twin, IDS, attention_mask=MASK), expected)
    assert type(qp.quantize_(model)(IDS).past_key_values.layers[0]) is transformers.DynamicLayer


def test_what_it_cannot_do_is_refused():
    model, _ = with_int8_cache(num_hidden_layers=1)
    with pytest.raises(qp.errors.RecipeError, match="kv_cache='int4' is unknown"):
        qp.Recipe(kv_cache="int4")
    for apply in (qp.quantize_, qp.compile):
        with pytest.raises(qp.errors.RecipeError, match="Linear has none"):
            apply(torch.nn.Linear(64, 64), qp.Recipe(kv_cache="int8"))
    with pytest.raises(qp.errors.RecipeError, match="Other cannot hold int8"):
        model(IDS, past_key_values=transformers.Cache(layers=[type("Other", (transformers.DynamicLayer,), {})()]))
    with pytest.raises(qp.errors.ExportError, match="cannot be exported"):
        qp.quantize_program(
            torch.export.export(torch.nn.Linear(64, 64), (torch.randn(2, 64),)), qp.Recipe(kv_cache="int8")
        )
    with torch.enable_grad():
        with pytest.raises(qp.errors.GradientError, match="use_cache=False"):
            model(IDS, labels=IDS).loss.backward()
        model.train()(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()
