import contextlib
import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import peft
import pytest
import torch
from blocks import Layers
from harness import Definition, error
from safetensors.torch import load_file, save_file
from torch import nn
from torch._dynamo.utils import counters

from quantpass import Recipe, errors, int8_backend, invalidate, quantize_
from quantpass.core import numerics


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


def swap_data(model):
    model[0].weight.data, model[1].weight.data = model[1].weight.data, model[0].weight.data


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
        (lambda model: model[0].weight.data[:, 16:].neg_(), 1),
        (lambda model: model[0].weight.data[5, 7].fill_(9), 1),
        (lambda model: model[0].weight.detach().numpy()[5].fill(1), 1),
        (lambda model: model[0].weight.data.copy_(model[0].weight.data.roll(1, 1)), 1),
        (swap_data, 1),
        (lambda model: model[0].weight.data_ptr(), 0),
    ],
    ids=[
        "nothing",
        "in place",
        "through a view",
        "new data",
        "load",
        "assign",
        "invalidate",
        "dense",
        "optimizer",
        "negated",
        "one value",
        "numpy",
        "rolled",
        "swapped",
        "only read",
    ],
)
def test_the_next_call_uses_the_new_weights(made, change, requantized):
    model, x = pair(), torch.randn(8, 64)
    compiled = torch.compile(model, backend=int8_backend)
    for _ in range(3):
        compiled(x)
    change(model)
    assert error(compiled(x), model(x)) < 0.02
    assert (len(made), counters["stats"]["unique_graphs"]) == (2 + requantized, 1)


def mapped(tmp_path):
    save_file(pair().state_dict(), tmp_path / "floats")
    (model := pair()).load_state_dict(load_file(tmp_path / "floats"), assign=True)
    return model


def in_one_storage(tmp_path):
    model = pair()
    model[0].weight.data, model[1].weight.data = torch.randn(2, 64, 64)
    return model


@pytest.mark.parametrize("make", [mapped, in_one_storage, lambda path: pair().share_memory()])
def test_a_write_is_seen_wherever_the_weight_lies(tmp_path, made, make):
    compiled, x = Definition(model := make(tmp_path)), torch.randn(8, 64)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    for index in (1, 0, 1):
        [compiled(x) for _ in range(3)]
        model[index].weight.data[3 + len(made), 5] = 9
        assert error(compiled(x), model(x)) < 0.03
    assert len(made) == 5
    assert [weight.data_ptr() for weight in model.parameters()] == addresses, "no weight was moved"


def test_another_process_writes_to_shared_memory():
    compiled, x = Definition(model := pair().share_memory()), torch.randn(8, 64)
    array = model[0].weight.detach().numpy()  # Like another process, it writes with no word to this one's torch.
    [compiled(x) for _ in range(3)]
    array[5] = 1
    assert error(compiled(x), model(x)) < 0.03


def test_calls_that_read_a_tied_weight_compare_no_checksums(monkeypatch):
    model, ids = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64)), torch.arange(8)
    model[1].weight = model[0].weight
    compiled = torch.compile(model, backend=int8_backend)
    compiled(ids)
    with monkeypatch.context() as patch:
        patch.setattr("quantpass.compiler.weight_cache.checksum_of", None)
        assert all(error(compiled(ids), model(ids)) < 0.02 for _ in range(3))
    model[0].weight.data[3] = 1
    assert error(compiled(ids), model(ids)) < 0.02


def test_a_graph_that_writes_to_its_weight_afterwards():
    def forward(m, x):
        y = m.layer(x)
        m.layer.weight.mul_(-1)
        return y

    model, x = Layers(forward, layer=nn.Linear(64, 64, bias=False)), torch.randn(8, 64)
    compiled, first = torch.compile(model, backend=int8_backend), model.layer(x)
    assert all(error(compiled(x), sign * first) < 0.02 for sign in (1, -1, 1, -1))


def test_compiling_leaves_mallocs_threshold_alone():
    """glibc maps a large block by itself, until it has seen a larger one freed."""
    program = """
import ctypes, torch
from quantpass.compiler.weight_program import WeightProgram
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
WeightProgram([], print)
print(ctypes.c_size_t.from_address(libc.malloc(30 << 20) - 8).value & 2)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "2"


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


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_write_is_seen_by_a_call_that_comes_just_as_the_weight_is_marked(monkeypatch, is_interrupted):
    compiled, x, mark, answers = Definition(model := pair()), torch.randn(8, 64), torch._lazy_clone, []
    [compiled(x) for _ in range(3)]
    model[0].weight.data.neg_()
    other = threading.Thread(target=torch.no_grad()(lambda: answers.append(compiled(x))))

    def marking(tensor):
        mark(tensor)
        monkeypatch.setattr(torch, "_lazy_clone", mark)
        other.start()
        other.join(0.3)
        if is_interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(torch, "_lazy_clone", marking)
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        answers.append(compiled(x))
    other.join()
    assert max(error(answer, model(x)) for answer in (*answers, compiled(x))) < 0.02


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_that_began_before_a_call_and_ends_after_it(through_data):
    compiled, x = Definition(model := pair()), torch.randn(8, 64)
    target = model[0].weight.data if through_data else model[0].weight
    pointer, values = target.data_ptr(), torch.randn(64, 64)
    [compiled(x) for _ in range(3)]
    ctypes.memmove(pointer, values.data_ptr(), values.nbytes)
    torch.autograd.graph.increment_version(target)  # as an op in place does when it ends
    del target
    assert error(compiled(x), model(x)) < 0.02


def test_invalidate_covers_a_folded_norm():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, bias=False), nn.BatchNorm2d(64, affine=False)).eval()
    compiled, x, array = Definition(quantize_(model)), torch.randn(2, 64, 5, 5), model[1].running_var.numpy()
    [compiled(x) for _ in range(3)]
    array *= 4
    invalidate(model)
    assert error(compiled(x), model(x)) < 0.02


def test_assigning_the_same_states_again_and_again_keeps_one_set_of_codes_for_each(made):
    compiled, x, states = Definition(model := pair()), torch.randn(8, 64), [pair().state_dict() for _ in range(2)]
    for turn in range(20):
        model.load_state_dict(states[turn % 2], assign=True)
        assert error(compiled(x), model(x)) < 0.02
    gc.collect()
    assert sum(codes() is not None for codes in made) <= 4


def test_codes_go_with_the_last_graph_that_uses_them(made):
    model, x = pair(), torch.randn(8, 64)
    for recipe in (Recipe(), Recipe("fp8")):
        torch._dynamo.reset()
        (compiled := Definition(model, recipe))(x)
    gc.collect()
    assert [codes() is not None for codes in made] == [False, False, True, True]
    assert error(compiled(x), model(x)) < 0.1
