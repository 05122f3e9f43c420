"""LoRA on a base that `quantize_` has stored."""

import copy

import blocks
import peft
import pytest
import torch
from grids import slow
from harness import FORMATS, Definition, error, store_as
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

from quantpass import QuantizedTensor, compile, errors, explain, int8_backend, quantize_

pytestmark = pytest.mark.by_definition
IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])


def adapted(base, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config).eval()


@pytest.fixture
def pair():
    floats = blocks.llama(num_hidden_layers=1)
    return adapted(quantize_(copy.deepcopy(floats))), adapted(floats)


def test_adapters_stay_float_and_swap_without_recompiling(pair, tmp_path):
    model, floats = pair
    reasons = {("lora" in layer.name, layer.reason) for layer in explain(model, IDS).layers}
    assert reasons == {(False, None), (True, "a LoRA adapter")}
    prepare_model_for_compiled_hotswap(model)
    run = Definition(model)
    before = run(IDS, use_cache=False).logits
    assert error(before, floats(IDS).logits) < 0.03

    other = adapted(floats.unload(), seed=1)
    other.save_pretrained(tmp_path)
    graphs = len(run.units)
    hotswap_adapter(model, tmp_path, "default", "cpu")
    assert error(run(IDS, use_cache=False).logits, other(IDS).logits) < 0.03 < error(before, other(IDS).logits)
    assert len(run.units) == graphs


def test_merging_keeps_the_base_quantized(pair):
    model, floats = pair
    merged = model.merge_and_unload()
    assert isinstance(merged.model.layers[0].mlp.down_proj.weight, QuantizedTensor)
    assert error(merged(IDS).logits, floats(IDS).logits) < 0.03 < error(merged(IDS).logits, floats.unload()(IDS).logits)


@torch.enable_grad()
def test_gradients_reach_the_adapters_uncompiled_and_are_refused_compiled(pair):
    for model in pair:
        model(IDS, labels=IDS).loss.backward()
    actual, expected = ([p.grad for p in model.parameters() if p.requires_grad] for model in pair)
    assert len(actual) == 6
    assert error(actual, expected) < 0.05
    with pytest.raises(errors.GradientError, match="does not support training"):
        Definition(pair[0])(IDS, use_cache=False).logits.sum().backward()


@pytest.mark.parametrize("compile", [compile, slow(lambda model: torch.compile(model, backend=int8_backend))])
def test_an_adapter_on_stored_experts_can_be_compiled(compile):
    targets = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
    base = quantize_(blocks.mixture(use_cache=False, num_hidden_layers=2))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval()
    weights, expected = list(model.parameters()), model(ids := torch.arange(12)[None]).logits
    compiled = compile(model)
    assert all(error(compiled(ids).logits, expected) < 0.02 for _ in range(2))
    assert {*map(id, weights)} == {*map(id, model.parameters())}


@pytest.mark.parametrize("rate", [3e-4, 1e-2], ids=["weak", "strong"])
@pytest.mark.parametrize("dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_trained_adapter_survives_merging_saving_and_loading(name, dora, rate, tmp_path):
    base, ids = store_as(name, blocks.llama(num_hidden_layers=1)), torch.randint(100, (4, 16))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", use_dora=dora))
    before, optimizer = model(ids, labels=ids).loss, torch.optim.Adam(model.parameters(), rate)
    for _ in range(8):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    gain = before - model(ids, labels=ids).loss
    model.merge_and_unload().save_pretrained(tmp_path)
    kept = before - type(base).from_pretrained(tmp_path)(ids, labels=ids).loss
    print(f"gain {gain:.4f}, kept {kept / gain:.3f}")
    assert kept > 0.95 * gain > 0


def test_preparing_for_kbit_training_turns_checkpointing_on(tmp_path):
    quantize_(model := blocks.llama(num_hidden_layers=1)).save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert peft.prepare_model_for_kbit_training(each).is_gradient_checkpointing
