"""`quantpass.compile` on the models and pipelines of other libraries."""

import copy

import pytest
import torch
import transformers
from grids import WAYS, slow
from harness import blocks_that_reach, error
from sentence_transformers import SentenceTransformer
from torch._dynamo.utils import counters

import quantpass as qp

MINI = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


def language_model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, pad_token_id=0, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture
def without_a_graph(monkeypatch):
    """The blocks that have run uncompiled."""
    return blocks_that_reach("_uncompiled", monkeypatch)


@pytest.mark.real_sizes
def test_after_the_warm_up_every_request_to_an_embedding_model_has_a_graph(without_a_graph):
    model = SentenceTransformer(MINI, device="cpu")
    requests = [["Hi"], ["A cat.", "A much longer sentence about a dog."], ["Same.", "Same."], ["word " * 400] * 3]
    expected = [model.encode(texts, convert_to_tensor=True) for texts in requests]
    qp.compile(model, example_inputs=["An example."])
    assert graphs() == 2
    for texts, wanted in zip(requests, expected, strict=True):
        assert 1e-3 < error(model.encode(texts, convert_to_tensor=True), wanted) < 0.07
    assert (graphs(), without_a_graph) == (2, [])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("keeps_cache", [slow(False), True])
def test_a_chat_compiles_nothing_after_its_first_answer(way, keeps_cache, without_a_graph):
    model = language_model(num_key_value_heads=2, max_position_embeddings=2048)
    stored, ids, cache = qp.quantize_(copy.deepcopy(model), qp.Recipe(skip="*embed*")), torch.ones(1, 0).long(), None
    qp.compile(model)
    for length in (5, 3, 200, 1300):
        ids = torch.cat([ids, torch.randint(3, 300, (1, length))], 1)
        answer = model.generate(ids, past_key_values=cache, **GREEDY)
        ids, cache = answer.sequences, answer.past_key_values if keeps_cache else None
        assert error(torch.stack(answer.logits, 1), stored(ids[:, :-1]).logits[:, -4:]) < 0.02
        assert graphs() == 2
    assert not without_a_graph


@pytest.mark.by_definition
@pytest.mark.parametrize(
    ("kind", "settings", "request_"),
    [
        ("gpt2", {}, {"num_beams": 2}),
        slow("mistral", {"sliding_window": 6, "num_key_value_heads": 1, "attn_implementation": "eager"}, {}),
        slow("llama", {}, {"cache_implementation": "static"}),
        slow("gpt_neox", {}, {}),
        slow("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, {"use_cache": False}),
    ],
)
def test_padded_batches_and_other_caches(kind, settings, request_):
    model = qp.quantize_(language_model(kind, **settings), qp.Recipe(activations="float"))
    ids = torch.randint(3, 300, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    expected = model.generate(ids, attention_mask=mask, **GREEDY | request_)
    actual = qp.compile(model).generate(ids, attention_mask=mask, **GREEDY | request_)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(actual.logits, expected.logits) < 1e-4
    assert 0 < graphs() <= (4 if kind == "mistral" else 2)


@pytest.mark.by_definition
def test_decoding_does_not_write_over_keys_that_someone_holds():
    model = qp.compile(language_model())
    cache = model(torch.tensor([[5, 6, 7]])).past_key_values
    for token in (8, 9):
        model(torch.tensor([[token]]), past_key_values=cache)
    held = cache.layers[1].keys
    before, addresses = held.clone(), set()
    for token in (10, 11):
        model(torch.tensor([[token]]), past_key_values=cache)
        addresses.add(vars(cache.layers[1])["_quantpass_buffers"].key_buffer.untyped_storage())
    assert len(addresses) == 1, "a step copies no keys"
    cache.crop(-2)
    model(torch.tensor([[11]]), past_key_values=cache)
    assert torch.equal(held, before)


@pytest.mark.by_definition
@pytest.mark.parametrize("tokens", [1, 4])
def test_going_on_from_a_static_cache_that_was_made_in_inference_mode(tokens):
    reference, ids = language_model(), torch.randint(3, 300, (1, 8 + tokens))
    model = qp.compile(copy.deepcopy(reference))
    with torch.inference_mode():
        reference(ids[:, :8], past_key_values=(prefix := transformers.StaticCache(model.config, max_cache_len=16)))
        actual, expected = (each(ids[:, 8:], past_key_values=copy.deepcopy(prefix)) for each in (model, reference))
    assert 1e-4 < error(actual.logits, expected.logits) < 0.03
    assert actual.past_key_values.get_seq_length() == 8 + tokens


@pytest.mark.by_definition
def test_an_encoder_and_decoder():
    config = transformers.T5Config(vocab_size=300, d_model=64, d_ff=128, num_layers=3, d_kv=16, num_heads=4)
    config.decoder_start_token_id = 0
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(3, 300, (1, 5))
    expected = model.generate(ids, **GREEDY)
    assert 1e-4 < error(qp.compile(model).generate(ids, **GREEDY).logits[0], expected.logits[0]) < 0.05


@pytest.mark.by_definition
@pytest.mark.real_sizes
def test_a_pipeline_and_hidden_states():
    pipeline = transformers.pipeline("feature-extraction", MINI, device="cpu")
    expected = torch.tensor(pipeline("A cat."))
    assert qp.compile(pipeline, example_inputs="An example.") is pipeline
    assert 1e-3 < error(torch.tensor(pipeline("A cat.")), expected) < 0.05
    assert len(pipeline.model(torch.tensor([[101, 102]]), output_hidden_states=True).hidden_states) == 7
    assert graphs() == 1
    with pytest.raises(qp.errors.ModelError, match="tokenizer"):
        qp.compile(pipeline.model, example_inputs=["A cat."])
