"""The later blocks of a decode step run at once. Whatever the model's loop then does, the results are the same."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
import transformers
from generating import IDS, language_model
from harness import blocks_that_reach

import quantpass as qp

pytestmark = pytest.mark.by_definition
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


@pytest.fixture
def asked(monkeypatch):
    """The blocks that have looked for a program themselves."""
    return blocks_that_reach("_by_shortcut", monkeypatch)


def between_blocks(patch, change):
    """Runs `change` on the input of the last block, as if the loop did it."""
    kind = type(language_model().model.layers[0])
    call = kind.__call__

    def __call__(block, x, **kwargs):
        return call(block, change(x, kwargs) if block.self_attn.layer_idx == 2 else x, **kwargs)

    patch.setattr(kind, "__call__", __call__, raising=False)


def interrupted(model, patch, step):
    between_blocks(patch, lambda x, kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step()
    patch.undo()
    for layer in step.cache.layers[:2]:
        layer.crop(-1)


CHANGES = {
    "nothing": lambda model, patch, step: None,
    "a weight": lambda model, patch, step: model.model.layers[2].mlp.up_proj.weight.neg_(),
    "a hook": lambda model, patch, step: model.model.layers[1].register_forward_hook(
        lambda *call: [model.model.layers[2].input_layernorm.weight.mul_(1.1), None][1]
    ),
    "some keys": lambda model, patch, step: step.cache.layers[1].keys.neg_(),
    "an input in place": lambda model, patch, step: between_blocks(patch, lambda x, kwargs: x.mul_(2)),
    "another input": lambda model, patch, step: between_blocks(patch, lambda x, kwargs: x * 2),
    "an early exit": lambda model, patch, step: patch.setattr(model.config, "num_hidden_layers", 2),
    "an error": interrupted,
}


def test_results_are_those_of_one_block_at_a_time(asked, monkeypatch):
    compiled = qp.compile(qp.quantize_(language_model()))

    def decode(change, counts):
        model, tokens = copy.deepcopy(compiled), iter(IDS[:1, 3:].split(1, 1))

        def step():
            asked.clear()
            logits = model(next(tokens).clone(), past_key_values=step.cache).logits
            counts.append(len(asked))
            return logits

        step.cache = model(IDS[:1, :3]).past_key_values
        with pytest.MonkeyPatch.context() as patch:
            before = [step() for _ in range(5)]
            change(model, patch, step)
            return torch.cat([*before, *(step() for _ in range(3))])

    for name, change in CHANGES.items():
        with torch.inference_mode(name == "an input in place"), torch.no_grad():
            actual = decode(change, counts := [])
            assert counts[4] == 1, name
            with monkeypatch.context() as patch:
                patch.setattr("quantpass.compiler.in_place.run_ahead._MOST_ROWS", 0)
                assert torch.equal(actual, decode(change, [])), name


def test_a_loop_of_the_users_own_gets_one_block_at_a_time_and_no_cache_is_kept_alive(asked):
    model = qp.compile(language_model())
    cache, x = model(IDS[:1, :3]).past_key_values, torch.randn(1, 1, 64)
    for _ in range(4):
        model(IDS[:1, :1], past_key_values=cache)
    positions = {"position_ids": (ids := torch.tensor([[7]])), "position_embeddings": model.model.rotary_emb(x, ids)}
    for _ in range(4):
        asked.clear()
        for block in model.model.layers:
            x = block(x, attention_mask=None, **positions, **{CACHE: cache})
    assert len(asked) == 3
    reference = weakref.ref(cache)
    del cache
    gc.collect()
    assert reference() is None
