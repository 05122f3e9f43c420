"""After one warm-up, every kind of request has a graph, and gives what the uncompiled model gives."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generating import (
    EXACT,
    IDS,
    MASK,
    REQUESTS,
    continuous_batching,
    graphs,
    language_model,
    logits,
    state_of,
    warmed_up,
    without_graph,
)
from grids import WAYS, slow
from harness import error

import quantpass as qp
from quantpass.compiler import pipeline

# In older versions, torch's attention asks whether the batch is one.
FOR_ONE_ROW = int(torch.__version__ < "2.14")


@pytest.fixture
def unfused(monkeypatch):
    """The matmuls that attention has been traced as."""
    found = []
    monkeypatch.setattr(
        pipeline, "PASSES", (*pipeline.PASSES, lambda unit: found.extend(unit.calls(torch.ops.aten.bmm.default)))
    )
    return found


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 6}),
        slow("gemma3_text", {"head_dim": 16, "sliding_window": 6, "sliding_window_pattern": 2}),
    ],
)
@pytest.mark.parametrize("way", WAYS)
def test_the_warm_up_serves_every_request(kind, settings, way, unfused, monkeypatch):
    monkeypatch.setattr("quantpass.compiler.in_place.growing.SPARE_TOKENS", 3)
    model, stored = warmed_up(language_model(kind, **settings), {"input_ids": IDS[:1], "attention_mask": MASK[:1]})
    assert (built := graphs()) <= 3 + FOR_ONE_ROW
    assert not unfused
    for name, request in REQUESTS.items():
        assert error(request(model), request(stored)) < 1e-4, name
        assert graphs() == built
        # Continuous batching first measures a call on a cache that holds nothing.
        assert sum(state_of(model).without_graph.values()) <= 3 * 2 * (request is continuous_batching), name
    assert error(logits(model, IDS[:1, :1]), logits(stored, IDS[:1, :1])) < 1e-4


T5 = {"d_model": 64, "d_ff": 128, "num_layers": 3, "d_kv": 16, "num_heads": 4, "decoder_start_token_id": 0}
LAYERS = {"d_model": 64} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


@pytest.mark.by_definition
@pytest.mark.parametrize(("kind", "settings"), [slow("t5", T5), ("bart", LAYERS), slow("whisper", LAYERS | TOKENS)])
def test_the_decoder_of_an_encoder_and_decoder_has_graphs(kind, settings, unfused):
    hears = kind == "whisper"
    more = {"max_source_positions": 10, "begin_suppress_tokens": None} if hears else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, **settings, **more)
    loader = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    x, masks = (torch.randn(3, 80, 20), {}) if hears else (IDS, {"attention_mask": MASK})
    example = {"input_features": x[:1]} if hears else {"input_ids": x[:1, :7], "attention_mask": MASK[:1, :7]}
    model, stored = warmed_up(loader.from_config(config).eval(), example)
    assert (built := graphs()) <= {"t5": 8, "bart": 4, "whisper": 3}[kind] + FOR_ONE_ROW
    assert not unfused
    for given, request in [(x[:1], {}), (x, masks), (x[:1], {"num_beams": 3})]:
        assert error(logits(model, given, **request), logits(stored, given, **request)) < 1e-4
    assert (graphs(), without_graph(model)) == (built, {"this step fills the cache of cross-attention"})


@pytest.mark.by_definition
@pytest.mark.real_sizes
@pytest.mark.parametrize(
    ("kind", "settings", "count"),
    [("mamba", {}, 2), slow("lfm2", {"num_key_value_heads": 2, "full_attn_idxs": [1, 3], "num_hidden_layers": 4}, 3)],
)
def test_recurrent_blocks_share_a_graph_for_decoding(kind, settings, count):
    model, stored = warmed_up(language_model(kind, **settings), IDS[:1, :3])
    for name in ("one prompt", "a padded batch", "beams"):
        with torch.inference_mode(name == "beams"):
            assert error(REQUESTS[name](model), REQUESTS[name](stored)) < 1e-4, name
    assert (graphs(), without_graph(model)) == (count, {"a recurrent layer's code depends on the length of a prompt"})


@pytest.mark.by_definition
@pytest.mark.parametrize("index", [lambda own: (own + 1) % 3, slow(lambda own: 2 - own)])
def test_a_block_that_computes_its_index_runs_with_no_graph_and_explain_says_so(index):
    class Shifted(torch.nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx, self.linear = layer_idx, torch.nn.Linear(64, 64)

        def forward(self, x, cache):
            keys, _ = cache.update(*[self.linear(x)[:, None]] * 2, index(self.layer_idx))
            return x + keys.mean(2)

    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(map(Shifted, range(3)))

        def forward(self, x, cache):
            for block in self.blocks:
                x = block(x, cache)
            return x

    stored, x, caches = qp.quantize_(Stack()), torch.randn(1, 2, 64), [transformers.DynamicCache() for _ in range(3)]
    model = qp.compile(copy.deepcopy(stored))
    for _ in range(2):
        assert torch.equal(model(x, caches[0]), stored(x, caches[1]))
    assert all(torch.equal(ours.keys, theirs.keys) for ours, theirs in zip(caches[0].layers, caches[1].layers))  # noqa: B905
    assert "Calls of Shifted with no graph: 6, since its code cannot" in str(qp.explain(model, x, caches[2]))


@pytest.mark.by_definition
def test_a_long_prompt_leaves_a_sliding_layer_and_threads_may_copy_it():
    model = qp.compile(language_model("mistral", num_key_value_heads=1, sliding_window=6, num_hidden_layers=2))
    cache = model.generate(IDS[:1].repeat(1, 50), max_new_tokens=3, return_dict_in_generate=True).past_key_values
    assert vars(cache.layers[0])["_quantpass_buffers"].capacity < 200
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(copy.deepcopy, [cache] * 8))
    assert all(torch.equal(each.layers[1].keys, cache.layers[1].keys) for each in copies)
    model.config.sliding_window = None
    with pytest.raises(IndexError):
        model(IDS[:1], past_key_values=transformers.StaticCache(model.config, 8))


@pytest.mark.by_definition
@pytest.mark.parametrize("how", ["in a dict", slow("as a result")])
def test_keys_that_a_block_hands_on_are_those_of_its_window(how):
    model = language_model("mistral", num_key_value_heads=1, sliding_window=4, num_hidden_layers=2)

    class Handing(torch.nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx, self.config, self.is_causal = layer_idx, model.config, True
            self.linear = torch.nn.Linear(64, 64)

        def forward(self, x, cache, attention_mask, kept):
            keys, _ = cache.update(*[self.linear(x)[:, None]] * 2, self.layer_idx)
            if kept is not None:
                kept["keys"] = keys
            return x if kept is not None else (x, keys)

    def handed(blocks):
        cache, kept = transformers.DynamicCache(config=model.config), {} if how == "in a dict" else None
        results = [blocks[0](token, cache, None, kept) for token in tokens]
        return kept["keys"] if kept else results[-1][1]

    stored, tokens = qp.quantize_(torch.nn.ModuleList(map(Handing, range(2))), EXACT), torch.randn(7, 1, 1, 64)
    assert error(handed(qp.compile(copy.deepcopy(stored), EXACT)), handed(stored)) < 1e-5
