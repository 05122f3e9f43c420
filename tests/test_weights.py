import gc
import weakref

import peft
import pytest
import torch
from harness import Definition, error
from torch import nn
from torch._dynamo.utils import counters

from quantpass import errors, int8_backend, invalidate, numerics


@pytest.fixture
def made(monkeypatch):
    """Weak references to the codes of every weight that gets quantized."""
    codes, quantize = [], numerics.quantize_weight

    def recording(*args):
        result = quantize(*args)
        codes.append(weakref.ref(result.codes.untyped_storage()))
        return result

    monkeypatch.setattr(numerics, "quantize_weight", recording)
    return codes


def pair():
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))


def replace_data(model):
    model[0].weight.data = torch.randn(64, 64)


def edit_data_and_invalidate(model):
    model[0].weight.data[5, 7] += 9
    invalidate(model)


def fused_step(model):
    model[0].weight.grad = torch.randn(64, 64)
    torch.optim.AdamW([model[0].weight], lr=1, fused=True).step()


@pytest.mark.parametrize(
    ("change", "requantized"),
    [
        (lambda model: None, 0),
        (lambda model: model[0].weight.mul_(-2), 1),
        (lambda model: model[0].weight[:32].zero_(), 1),
        (replace_data, 1),
        (lambda model: model.load_state_dict(pair().state_dict()), 2),
        (lambda model: model.load_state_dict(pair().state_dict(), assign=True), 2),
        (edit_data_and_invalidate, 2),
        (lambda model: model[0].weight.data.add_(1), 1),
        (fused_step, 1),
    ],
    ids=["nothing", "in place", "through a view", "new data", "load", "assign", "invalidate", "dense", "optimizer"],
)
def test_the_next_call_uses_the_new_weights(made, change, requantized):
    model, x = pair(), torch.randn(8, 64)
    compiled = torch.compile(model, backend=int8_backend)
    compiled(x)
    change(model)
    assert error(compiled(x), model(x)) < 0.02
    assert (len(made), counters["stats"]["unique_graphs"]) == (2 + requantized, 1)


def test_graphs_share_their_codes(made):
    compiled = Definition(pair())
    for shape in [(8, 64), (9, 64), (2, 3, 64)]:
        compiled(torch.randn(shape))
    assert (len(made), len(compiled.units)) == (2, 3)


def test_a_recompile_finds_an_unrecorded_edit():
    compiled = Definition(model := pair())
    compiled(torch.randn(8, 64))
    model[0].weight.data[5, 7] += 9
    for x in (torch.randn(2, 3, 64), torch.randn(8, 64)):
        assert error(compiled(x), model(x)) < 0.02


def test_weights_made_under_inference_mode():
    with torch.inference_mode():
        model, x = pair(), torch.randn(8, 64)
        compiled = torch.compile(model, backend=int8_backend)
        compiled(x)
        model.load_state_dict(pair().state_dict())
        assert error(compiled(x), model(x)) < 0.02


def test_a_deleted_model_frees_its_codes(made):
    compiled = torch.compile(pair(), backend=int8_backend)
    compiled(torch.randn(8, 64))
    assert [codes() is None for codes in made] == [False, False]
    del compiled
    gc.collect()
    assert [codes() is None for codes in made] == [True, True]


def lora():
    return peft.get_peft_model(
        pair(), peft.LoraConfig(r=4, lora_alpha=16, target_modules=["0"], init_lora_weights=False)
    )


def test_peft_merge_and_unmerge():
    compiled, x = Definition(model := lora().eval()), torch.randn(8, 64)
    expected = model(x)
    for step in (lambda: None, model.merge_adapter, model.unmerge_adapter, model.merge_adapter):
        step()
        assert error(compiled(x), expected) < 0.02


def test_merging_and_unloading_returns_to_the_first_graph_with_new_weights():
    compiled, x = Definition(model := pair().requires_grad_(False)), torch.randn(8, 64)
    before = compiled(x)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["0"], init_lora_weights=False)
    peft.get_peft_model(model, config).merge_and_unload()
    assert error(compiled(x), model(x)) < 0.02 < error(before, model(x))


def test_swapping_an_adapter_does_not_recompile():
    from peft.utils.hotswap import hotswap_adapter_from_state_dict

    compiled, x = Definition(model := lora().eval()), torch.randn(8, 64)
    before = compiled(x)
    other = {name: value for name, value in lora().state_dict().items() if "lora_" in name}
    hotswap_adapter_from_state_dict(model, other, "default", model.peft_config["default"])
    assert error(compiled(x), model(x)) < 0.02 < error(before, model(x))
    assert sorted(map(str, compiled.reasons)) == ["None", "None", "a LoRA adapter", "a LoRA adapter"]


def test_invalidate_needs_a_module():
    with pytest.raises(errors.ModelError, match=r"Pass the nn\.Module"):
        invalidate(lambda x: x)


def test_a_weight_at_an_odd_address():
    """A safetensors header of odd length puts mapped weights there."""
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(3, 64)
    for layer, room in zip(model, (1 << 15, 1 << 26), strict=True):  # One lies on the heap, and one far from it.
        place = torch.frombuffer(bytearray(room), dtype=torch.float32, count=64 * 64, offset=1)
        layer.weight = nn.Parameter(place.copy_(layer.weight.flatten()).view(64, 64))
    run = Definition(model)
    assert all(error(run(x), model(x)) < 0.02 for _ in range(3))
