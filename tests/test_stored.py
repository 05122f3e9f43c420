"""`quantize_`, and stored weights under the backend and without it."""

import copy
import gc
import weakref
from pathlib import Path

import blocks
import pytest
import torch
import torch.nn.functional as F
import transformers
from grids import slow
from harness import Definition, assert_same_state, dynamic, error
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from quantpass import QuantizedTensor, Recipe, errors, explain, int8_backend, quantize_
from quantpass.core import numerics
from quantpass.core.formats import FLOATS
from quantpass.runtime import layers
from quantpass.testing import emit

IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])


def quantized_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, QuantizedTensor)]


@pytest.fixture
def no_float_weights(monkeypatch):
    """Fails a test in which more than a few rows are dequantized."""
    dequantize = numerics.dequantize_weight

    def few_rows(weight, *args):
        assert len(weight.codes) <= IDS.numel(), "a matmul ran in float"
        return dequantize(weight, *args)

    monkeypatch.setattr(numerics, "dequantize_weight", few_rows)


@pytest.mark.usefixtures("no_float_weights")
@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2])
@pytest.mark.by_definition
def test_a_language_model_keeps_its_shape_and_frees_its_floats(make):
    model = make()
    expected, layout = model(IDS).logits, [(name, p.shape, p.dtype) for name, p in model.named_parameters()]
    floats = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.dim() == 2]
    assert quantize_(model) is model
    gc.collect()
    assert [(name, p.shape, p.dtype) for name, p in model.named_parameters()] == layout
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert len(quantized_names(model)) == len(floats)
    assert not any(storage() for storage in floats)

    logits = model(IDS).logits
    assert 1e-3 < error(logits, expected) < 0.03
    with torch.inference_mode():
        assert torch.equal(model(IDS).logits, logits)
    compiled = Definition(model)
    assert error(compiled(IDS, use_cache=False).logits, logits) < 0.02
    assert set(compiled.reasons) == {None}
    assert not compiled.units[0].weight_steps, "there is no second copy"


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_stored_weights_reach_the_same_kernels(target):
    model, x = blocks.llama_mlp(), dynamic(torch.randn(9, 128))
    before = emit(model, x, target=target)
    expected = before.run(x)
    after = emit(quantize_(model), x, target=target)
    assert [kernel.source for kernel in after.kernels] == [kernel.source for kernel in before.kernels]
    assert torch.equal(after.run(x), expected)


@pytest.mark.usefixtures("no_float_weights")
@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(activations="float"), Recipe(activation_scale="tensor", weight_scale="tensor")]
)
def test_an_uncompiled_layer_gives_the_compiled_bits(recipe):
    layer = nn.Linear(64, 64)
    compiled, stored = Definition(layer, recipe), quantize_(copy.deepcopy(layer), recipe)
    for shape in [(0, 64), (64,), (2, 64), (3, 7, 64)]:
        x = torch.randn(shape)
        assert error(stored(x), compiled(x)) <= (1e-6 if recipe.activations == "float" else 0)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (Recipe(), torch.float32),
        (Recipe(rotate=False), torch.bfloat16),
        slow(Recipe("fp8"), torch.float16),
        (Recipe(activations="float"), torch.float32),
    ],
)
def test_one_library_serves_every_shape_of_uncompiled_layer(monkeypatch, recipe, dtype):
    quantize_(nn.Linear(64, 64, dtype=dtype), recipe)(torch.randn(1, 64, dtype=dtype))
    monkeypatch.setattr("quantpass.core.cpp._build", lambda *given: pytest.fail("it built another"))
    for k, n, bias in [(1, 3, True), (70, 101, False), (2100, 97, True), (8200, 5, True), (64, 1100, False)]:
        layer = quantize_(nn.Linear(k, n, bias, dtype=dtype), recipe)
        rows = FLOATS[torch.float32] if recipe.activations == "float" else layer.weight.scheme.format
        for m in (1, 3, 5, 70):
            x = torch.randn(m, k, dtype=dtype)
            expected = layers.linear(x, layer.weight.parts, layer.bias, scheme=layer.weight.scheme, rows=rows)
            assert error(layer(x), expected) < (2e-6 if dtype == torch.float32 else 2e-3), (m, k, n)


@pytest.mark.usefixtures("no_float_weights")
def test_plain_torch_compile_uses_the_kernels():
    model, x = quantize_(blocks.gelu_block(128)), dynamic(torch.randn(3, 7, 128))
    actual, (code,) = run_and_get_code(torch.compile(model), x)
    assert error(actual, model(x)) < 1e-3
    assert code.count("qp::gemm<") == 1
    assert "torch.ops.quantpass" not in code.partition("def call(")[2].replace("Original ATen", "")
    assert "extern_kernels" not in code.partition("def call(")[2]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="standalone_compile takes no tensor subclass there")
def test_a_graph_that_is_compiled_later_uses_the_kernels():
    """As vLLM compiles it: outside Dynamo's frame."""
    model, x, graphs = quantize_(blocks.gelu_block(128)), torch.randn(3, 128), []
    torch.compile(model, backend=lambda graph, inputs: graphs.append((graph, inputs)) or graph)(x)
    (graph, inputs), compile_later = graphs[0], torch._inductor.standalone_compile
    _, (code,) = run_and_get_code(lambda: compile_later(graph, inputs, dynamic_shapes="from_example_inputs"))
    assert "qp::gemm<" in code


def test_plain_torch_compile_gives_the_uncompiled_gradients():
    layer, x = quantize_(nn.Linear(64, 64)), torch.randn(5, 64, requires_grad=True)
    with torch.enable_grad():
        runs = (torch.compile(layer, backend="aot_eager"), layer)
        actual, expected = (torch.autograd.grad(run(x).square().sum(), x) for run in runs)
    assert error(actual, expected) < 1e-5


@pytest.mark.usefixtures("no_float_weights")
@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
        lambda x, w, b: torch.addmm(x[0], x[1], w.t(), alpha=2, beta=0.5),
        lambda x, w, b: torch.addmm(x[0], x[1], w.t()),
        lambda x, w, b: w @ x[0].t(),
        lambda x, w, b: torch.einsum("bsk,nk->bsn", x, w),
        lambda x, w, b: F.linear(x, w.chunk(2)[1], b[32:]),
    ],
)
def test_spellings_with_and_without_compiling(spelling):
    model = blocks.Layers(lambda m, x: spelling(x, m.layer.weight, m.layer.bias), layer=nn.Linear(64, 64))
    x = torch.randn(3, 5, 64)
    expected = model(x)
    quantize_(model)
    assert error(model(x), expected) < 0.02
    assert error(Definition(model)(x), model(x)) < 1e-6


def test_the_other_axis_runs_in_float_and_says_so():
    model, x = quantize_(blocks.Layers(lambda m, x: x @ m.layer.weight, layer=nn.Linear(64, 32))), torch.randn(3, 32)
    assert error(model(x), x @ model.layer.weight.dequantize()) < 1e-6
    assert error(torch.compile(model, backend=int8_backend)(x), model(x)) < 1e-6
    assert "does not run along the rows" in explain(model, x).layers[0].reason


def test_a_slice_that_splits_a_padded_row_reads_the_right_values():
    model = blocks.Layers(lambda m, x: x @ m.layer.weight[:, 3:].t(), layer=nn.Linear(70, 32))
    x = torch.randn(5, 67)
    expected = model(x)
    assert error(torch.compile(quantize_(model), backend=int8_backend)(x), expected) < 0.02


@pytest.mark.usefixtures("no_float_weights")
@pytest.mark.by_definition
def test_torchs_fused_encoder_layer():
    layer, x = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 64)
    expected = layer(x)
    quantize_(layer)
    assert max(error(layer(x), expected), error(Definition(layer)(x), expected)) < 0.01


def test_a_repeated_call_follows_new_weights_biases_and_layouts():
    layer, x = quantize_(nn.Linear(64, 64)), torch.randn(2, 3, 64)
    layer(x)
    layer.weight.neg_()
    layer.bias.data = torch.randn(64)
    for rows in (x, x.mT.contiguous().mT):
        assert error(layer(rows), F.linear(rows, layer.weight.dequantize(), layer.bias)) < 0.015
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[..., :63])


def test_gradients_reach_the_input_of_an_uncompiled_layer():
    layer, x = quantize_(nn.Linear(64, 64)), torch.randn(2, 64, requires_grad=True)
    with torch.enable_grad():
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(2, 64))


@pytest.mark.by_definition
def test_each_block_of_a_shared_graph_uses_its_own_weights_and_scheme():
    model, x = nn.Sequential(*(blocks.gelu_block(64) for _ in range(4))), torch.randn(8, 64)
    quantize_(model, Recipe(skip=["3"], overrides={"2": {"activations": "float"}}))
    expected = model(x)
    for block in model:
        block.compile(backend=int8_backend)
    assert error(model(x), expected) < 1e-3
    assert counters["stats"]["unique_graphs"] == 3
    assert error(model[3](x), model[3].forward(x)) < 1e-6, "what quantize_ skipped stays in float"


def test_explain_names_stored_layers():
    model = copy.deepcopy(quantize_(blocks.llama(tied=False), Recipe(skip=["*.o_proj"])))
    report = explain(model, IDS, use_cache=False)
    assert [layer.name for layer in report.layers if layer.reason] == [
        f"model.layers.{i}.self_attn.o_proj" for i in (0, 1)
    ]
    assert report.layers[-1].name == "lm_head"
    assert all(0 < layer.error < 0.01 for layer in report.layers if layer.scheme)


def test_new_weights_and_dtypes_after_compiling():
    model, x = quantize_(blocks.gelu_block(64)), torch.randn(8, 64)
    compiled = torch.compile(model, backend=int8_backend)
    compiled(x)
    for other in (blocks.gelu_block(64), quantize_(blocks.gelu_block(64))):
        model.load_state_dict(other.state_dict())
        assert error(compiled(x), other(x)) < 0.01
    assert_same_state(model, other)
    assert counters["stats"]["unique_graphs"] == 1
    model.bfloat16()
    assert torch.equal(model.linear.weight.scales, other.linear.weight.scales)
    assert error(compiled(x.bfloat16()).float(), other(x)) < 0.02


def test_a_cast_straight_after_a_dynamic_compilation():
    model = quantize_(blocks.gelu_block(64))
    torch.compile(model, backend=int8_backend, dynamic=True)(torch.randn(8, 64))
    assert model.bfloat16().linear.weight.dtype == torch.bfloat16


@pytest.mark.by_definition
def test_a_layer_kept_in_fp32_keeps_its_dtype(tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    model = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    expected = model(IDS).last_hidden_state
    mlp = quantize_(model).encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)
    assert mlp(torch.ones(2, 64).half()).dtype == torch.float32
    assert error(model(IDS).last_hidden_state, expected) < 0.03


def test_example_inputs_find_bare_matrices():
    def make():
        members = {name: torch.randn(64, 64) for name in ("left", "right", "added")}
        return blocks.Layers(lambda m, x: F.linear(x @ m.right, m.left) + m.added[0], **members)

    assert quantized_names(quantize_(make())) == []
    model = quantize_(make(), example_inputs=(x := torch.randn(3, 64)))
    assert quantized_names(model) == ["left", "right"]
    assert explain(model, x).coverage == 1


def test_skipping_a_head_keeps_its_tied_table_in_float():
    model = quantize_(blocks.llama(), Recipe(skip=["lm_head"]))
    assert type(model.lm_head.weight) is nn.Parameter
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert explain(model, IDS, use_cache=False).layers[-1].reason == "skipped by the recipe"


@pytest.mark.usefixtures("no_float_weights")
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
@pytest.mark.by_definition
def test_compiled_with_dynamic_shapes_under_any_mode(mode):
    model = quantize_(blocks.gpt2())
    compiled = torch.compile(model, backend=int8_backend, dynamic=True, fullgraph=True)
    batches = (IDS, torch.tensor([[2, 7, 18, 28]]))
    with mode():
        for ids in batches:
            assert error(compiled(ids, use_cache=False).logits, model(ids).logits) < 0.02
    assert counters["stats"]["unique_graphs"] == 1


def test_bad_models_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8))
    with pytest.raises(errors.RecipeError, match="matches nothing"):
        quantize_(model, Recipe(skip=["head"]))
    model[1].weight[0, 0] = torch.inf
    with pytest.raises(errors.WeightError, match=r"1\.weight holds NaN or infinity"):
        quantize_(model)
    assert quantized_names(model) == []
    with pytest.raises(errors.WeightError, match="already stored"):
        quantize_(quantize_(model[0]), Recipe(rotate=False))


def test_uncompiled_code_inside_a_compiled_call_is_left_alone():
    model, x = quantize_(nn.Sequential(nn.Linear(64, 70), nn.Linear(70, 64))), torch.randn(3, 64)
    expected = model(x)
    model.compile(backend="quantpass")  # Dynamo skips torch's own modules here, and then meets our subclass.
    assert error(model(x), expected) < 1e-5


@pytest.mark.parametrize("skip", [[], ["0"]])
def test_the_file_that_a_model_was_mapped_from_is_let_go_unless_much_of_it_stays(skip, tmp_path):
    model, path = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), tmp_path / "floats.pt"
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    bias, values = model[1].bias, model[1].bias.clone()
    quantize_(model, Recipe(skip=skip))
    assert (str(path) in Path("/proc/self/maps").read_text()) == bool(skip)
    assert model[1].bias is bias
    assert torch.equal(bias, values)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float32, "int8"), (torch.bfloat16, "int8"), (torch.float32, "fp8")]
)
@pytest.mark.parametrize("rows", [50, 20_000], ids=["plain", "head"])
def test_the_embedding_kernel_gives_the_dequantized_rows_exactly(dtype, format, rows):
    model = nn.Sequential(nn.Embedding(rows, 100, padding_idx=3, dtype=dtype), nn.Linear(100, rows, dtype=dtype))
    model[1].weight = model[0].weight
    table, ids = quantize_(model, Recipe(format))[0], torch.randint(rows, (9, 40), dtype=torch.int32).t()
    ids[0, 0] = 3
    assert (table.weight.mean_row is not None) == (rows > 50)
    assert torch.equal(table(ids), table.weight.dequantize()[ids])
    for outside in (-1, rows):
        with pytest.raises(IndexError):
            table(torch.tensor([outside]))
