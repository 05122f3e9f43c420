import copy

import blocks
import pytest
import torch
from harness import Definition, error
from offloads import budgets, minimum, offloaded_copy, same_bits, slow_copies, stager_of

from quantpass import explain, int8_backend, load, quantize_, save


def stored(**settings):
    return quantize_(blocks.mixture(num_local_experts=16, **settings))


def logits(model, ids):
    return model(ids, use_cache=False).logits


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_the_bits_stay_at_any_budget(monkeypatch, tmp_path, implementation):
    slow_copies(monkeypatch)
    model, ids = stored(experts_implementation=implementation), torch.randint(100, (2, 9))
    for budget in budgets(model):
        offloaded = offloaded_copy(model, budget, "cpu", tmp_path)
        stager = stager_of(offloaded)
        assert all(same_bits(logits(offloaded, ids), logits(model, ids)) for _ in range(3))
        assert stager.kept + stager.capacity + stager.experts.capacity <= budget
    assert error(logits(Definition(offloaded), ids), logits(Definition(model), ids)) < 1e-3


def test_only_the_chosen_experts_are_read_and_hot_ones_stay(tmp_path):
    save(model := stored(), tmp_path)
    experts = model.model.layers[0].mlp.experts
    one = (experts.gate_up_proj.codes.nbytes + experts.down_proj.codes.nbytes) // 16
    loaded = load(copy.deepcopy(model), tmp_path, device="cpu", budget=minimum(model) + 30_000 + 4 * one)
    cache, x, weights = stager_of(loaded).experts, torch.randn(1, 64), torch.ones(1, 2)
    fast = torch.compile(loaded.model.layers[0].mlp.experts, backend=int8_backend)
    for rare in range(1, 16):
        ids, before = torch.tensor([[rare, 0]]), cache.moved_bytes
        assert error(fast(x, ids, weights), experts(x, ids, weights)) < 1e-5
        assert cache.moved_bytes - before == (2 if rare == 1 else 1) * one
    assert cache.capacity < 8 * one
    assert 0 < explain(loaded, torch.tensor([[1]])).offload.moved_bytes < 2 * one
