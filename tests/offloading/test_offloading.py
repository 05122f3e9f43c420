import concurrent.futures
import copy
import errno
import gc
import io
import multiprocessing
import os
import weakref

import blocks
import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import Definition, assert_same_state, error
from offloads import COMPUTE, budgets, minimum, offloaded_copy, same_bits, slow_copies, stager_of
from torch import nn

from quantpass import Backend, Recipe, errors, explain, int8_backend, load, offload, quantize_, save
from quantpass.offloading.tensor import offload_record


def llama_logits():
    inner = blocks.llama(num_hidden_layers=1)
    return blocks.Layers(lambda m, ids: m.inner(ids, use_cache=False).logits, inner=inner)


def chain(count=5):
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(count)))


MODELS = {
    "llama": (llama_logits, lambda: (torch.randint(1100, (1, 7)),)),
    "flux": (blocks.flux, blocks.flux_inputs),
    "lumina": (blocks.lumina, blocks.lumina_inputs),
}


@pytest.mark.parametrize("device", COMPUTE)
@pytest.mark.parametrize("name", MODELS)
def test_uncompiled_float_models_give_the_same_bits(tmp_path, name, device):
    model, inputs = MODELS[name][0]().to(device), [x.to(device) for x in MODELS[name][1]()]
    expected = model(*inputs)
    for budget, folder in zip(budgets(model), (tmp_path, None, tmp_path), strict=True):
        offloaded = offloaded_copy(model, budget, device, folder)
        assert all(same_bits(offloaded(*inputs), expected) for _ in range(3))
        with torch.inference_mode():
            assert same_bits(offloaded(*inputs), model(*inputs))


@pytest.mark.parametrize("name", ["llama", slow("flux"), slow("lumina")])
def test_the_passes_keep_the_bits_at_any_budget(monkeypatch, name):
    slow_copies(monkeypatch)
    model, inputs = quantize_(MODELS[name][0]()), MODELS[name][1]()
    expected = Definition(model)(*inputs)
    for budget in budgets(model)[::2]:
        run = Definition(offloaded_copy(model, budget))
        assert all(same_bits(run(*inputs), expected) for _ in range(3))
        assert run.reasons
        assert not any(run.reasons)


@pytest.mark.parametrize("device", COMPUTE)
@pytest.mark.parametrize("kind", ["stored", slow("float"), slow("left in float")])
def test_compiled_models_give_the_same_bits(tmp_path, kind, device):
    model, ids = llama_logits().to(device), torch.randint(1100, (1, 7), device=device)
    model = quantize_(model) if kind == "stored" else model
    backend = Backend(Recipe(skip="*" if kind == "left in float" else ()))
    expected = torch.compile(model, backend=backend)(ids)
    for budget, folder in zip(budgets(model), (tmp_path, None, None), strict=True):
        offloaded = offloaded_copy(model, budget, device, folder)
        fast, stager = torch.compile(offloaded, backend=backend), stager_of(offloaded)
        assert all(same_bits(fast(ids), expected) for _ in range(3))
        assert len(stager._transport.memory) + stager.kept <= budget
    before = stager.moved_bytes
    fast(ids)
    assert stager.moved_bytes == before, "a budget that holds everything copies once"


@pytest.mark.parametrize("device", COMPUTE)
def test_uncompiled_stored_weights_and_plain_inductor(device):
    model, x = quantize_(blocks.llama_mlp(128, 128)).to(device), torch.randn(9, 128, device=device)
    offloaded = offloaded_copy(model, device=device)
    assert all(same_bits(offloaded(x), model(x)) for _ in range(3))
    assert error(torch.compile(offloaded)(x), model(x)) < 0.01


def test_views_convolutions_and_attention():
    def forward(m, x):
        h = m.conv(x).flatten(2).mT + m.places[:, : x.shape[2] * x.shape[3]]
        return m.encoder(h) @ m.fused.chunk(2)[1].t(), m.fused.t()[0]

    conv = nn.Conv2d(3, 64, 3, padding=1).to(memory_format=torch.channels_last)
    encoder = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    model = blocks.Layers(forward, conv=conv, encoder=encoder, places=torch.randn(1, 50, 64), fused=torch.randn(80, 64))
    offloaded = offloaded_copy(model)
    runs = Definition(offloaded), Definition(model)
    for side in (3, 4, 5):
        x = torch.randn(2, 3, side, 4)
        torch.testing.assert_close(offloaded(x)[0], model(x)[0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(runs[0](x)[0], runs[1](x)[0], atol=0.2, rtol=0.05)
        assert torch.equal(runs[0](x)[1], model(x)[1])


def test_skipped_blocks_another_order_and_an_exception(monkeypatch):
    def forward(m, x, order):
        for index in order:
            x = m.layers[index](x)
        return x

    slow_copies(monkeypatch)
    model, x = blocks.Layers(forward, layers=chain(8)), torch.randn(3, 128)
    offloaded = offloaded_copy(model, minimum(model) * 2)
    for order in [range(8)] * 3 + [(0, 7), range(8), range(7, -1, -1), (3, 3, 3), (1, 2) * 3, range(8)]:
        assert same_bits(offloaded(x, order), model(x, order))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            offloaded(x[:, :5], order[1:])


def test_threads_take_turns():
    model, inputs = chain(), torch.randn(24, 3, 128)
    offloaded = offloaded_copy(model)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert same_bits(list(pool.map(offloaded, inputs)), list(map(model, inputs)))


def test_gradients_pass_through_uncompiled_float_weights():
    model, x = chain(3), torch.randn(3, 128, requires_grad=True)
    with torch.enable_grad():
        assert same_bits(*(torch.autograd.grad(each(x).sum(), x) for each in (offloaded_copy(model), model)))


@pytest.mark.parametrize("device", COMPUTE)
@pytest.mark.parametrize("stored", [True, slow(False)])
@pytest.mark.by_definition
def test_load_streams_from_the_checkpoint_and_leaves_it_alone(tmp_path, stored, device):
    model, ids = llama_logits(), torch.randint(1100, (1, 7), device=device)
    save(quantize_(model) if stored else model, tmp_path, max_shard_size="30KB")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    loaded = load(blocks.on_meta(llama_logits), tmp_path, device=device, budget=minimum(model))
    sources = {record.source.name for record in map(offload_record, loaded.parameters()) if record}
    assert len(sources) > 1
    assert sources <= set(map(str, files))
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()
    assert same_bits(Definition(loaded)(ids), Definition(model.to(device))(ids))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files

    save(loaded, tmp_path)  # over the files that it reads
    assert_same_state(load(blocks.on_meta(llama_logits), tmp_path, device=device), model)
    assert same_bits(Definition(loaded)(ids), Definition(model)(ids))


@pytest.mark.parametrize("device", COMPUTE)
def test_a_read_error_is_clear_and_the_next_call_works(tmp_path, device):
    model, x = chain(), torch.randn(3, 128, device=device)
    save(model, tmp_path)
    loaded, (path,) = load(chain(), tmp_path, device=device, budget=minimum(model)), tmp_path.glob("*.safetensors")
    whole, expected = path.read_bytes(), model.to(device)(x)
    for run in (loaded, Definition(loaded, Recipe(skip="*"))):
        assert all(same_bits(run(x), expected) for _ in range(3))
        os.truncate(path, len(whole) // 2)
        with pytest.raises(errors.OffloadError, match=rf"{path.name}: it was cut short"):
            [run(x) for _ in range(2)]
        path.write_bytes(whole)
        assert same_bits(run(x), expected)


def test_a_full_disk_leaves_the_model_as_it_was(monkeypatch, tmp_path):
    def write(descriptor, data, offset):
        if offset > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data[:50_000], offset)

    model, real = chain(), os.pwrite
    before = list(model.parameters())
    monkeypatch.setattr(os, "pwrite", write)
    with pytest.raises(errors.OffloadError, match=r"No space left.*another folder"):
        offload(model, "1MB", "cpu", tmp_path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert not list(tmp_path.iterdir())


def test_two_processes_share_a_folder(tmp_path):
    def child():
        torch.set_num_threads(1)
        other = chain()
        agree = same_bits(offloaded_copy(other, folder=tmp_path)(x), other(x)) and same_bits(offloaded(x), model(x))
        os._exit(0 if agree else 1)

    model, x = chain(), torch.randn(3, 128)
    offloaded = offloaded_copy(model, folder=tmp_path)
    offloaded(x)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert same_bits(offloaded(x), model(x))


def test_copies_moves_and_a_second_offload(tmp_path):
    model, x = chain(3), torch.randn(3, 128)
    offloaded = offloaded_copy(model, folder=tmp_path)
    torch.save(offloaded.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert same_bits(dict(torch.load(file)), dict(model.state_dict()))
    assert same_bits(copy.deepcopy(offloaded)(x), model(x))
    assert same_bits(offload(copy.deepcopy(offloaded), "1MB")(x), model(x))
    assert stager_of(offloaded) is stager_of(offloaded.to("cpu").float())
    assert same_bits(offloaded.double()(x.double()), model.double()(x.double()))


def test_a_deleted_model_frees_its_staging_memory():
    offloaded = offloaded_copy(chain())
    offloaded(torch.randn(3, 128))
    transport = weakref.ref(stager_of(offloaded)._transport)
    del offloaded
    gc.collect()
    assert transport() is None


@pytest.mark.parametrize("stored", [True, False])
def test_offloaded_weights_refuse_writes(stored):
    model = quantize_(chain(2)) if stored else chain(2)
    offloaded = offloaded_copy(model)
    for write in (lambda w: w.mul_(2), lambda w: w.copy_(torch.ones(128, 128)), lambda w: setattr(w, "data", w + 1)):
        with pytest.raises(errors.WeightError, match="offloaded weight cannot be changed"):
            write(offloaded[0].weight)
    assert torch.equal(offloaded[0].weight, model[0].weight)


def test_the_minimum_holds_a_gated_pair_from_two_modules():
    gate, up = (nn.Sequential(nn.Linear(64, 64)) for _ in range(2))
    model, x = quantize_(blocks.Layers(lambda m, x: F.silu(m.gate(x)) * m.up(x), gate=gate, up=up)), torch.randn(3, 64)
    assert same_bits(Definition(offloaded_copy(model))(x), Definition(model)(x))


def test_bad_input(tmp_path):
    model = chain(2)
    with pytest.raises(errors.OffloadError, match=r"minimum is \d+ bytes.*0\.weight with 1\.weight"):
        offload(model, minimum(model) - 1, "cpu")
    (file := tmp_path / "file").touch()
    for kind, match, call in [
        (errors.OptionError, "not a size", lambda: offload(model, "lots")),
        (errors.OptionError, "not a device", lambda: offload(model, "1MB", "gpu")),
        (errors.OptionError, "cannot be staged on meta", lambda: offload(model, "1MB", "meta")),
        (errors.OffloadError, "Cannot make a file", lambda: offload(model, "1MB", "cpu", file)),
        (errors.WeightError, "meta device.*budget=", lambda: offload(blocks.on_meta(chain), "1MB")),
        (errors.ModelError, "Pass an nn.Module", lambda: offload(F.linear, "1MB")),
        (errors.WeightError, "quantize_ before offload", lambda: quantize_(offloaded_copy(model))),
        (errors.OffloadError, "Raise the budget", lambda: torch.cat([m.weight for m in offloaded_copy(chain())])),
    ]:
        with pytest.raises(kind, match=match):
            call()


@pytest.mark.parametrize("stored", [True, False])
def test_explain_forecasts_what_a_step_moves(stored):
    model, x = quantize_(chain(12)) if stored else chain(12), torch.randn(300, 128)
    assert explain(model, x).offload is None
    offloaded = offloaded_copy(model, minimum(model) + 2 * 128 * 128)
    report, run, stager = explain(offloaded, x), Definition(offloaded), stager_of(offloaded)
    assert report.coverage == 1
    assert "moved each step.\nExpected stall" in str(report)
    for _ in range(4):
        before = stager.moved_bytes
        run(x)
    assert report.offload.moved_bytes == stager.moved_bytes - before > 0
    assert stager.kept < report.offload.resident_bytes <= report.offload.budget


@pytest.mark.parametrize("device", COMPUTE)
def test_the_profiler_shows_copies_and_waits(device):
    offloaded, x = offloaded_copy(chain(), device=device), torch.randn(3, 128, device=device)
    with torch.profiler.profile() as profile:
        offloaded(x)
    assert {"quantpass::copy", "quantpass::wait"} <= {event.name for event in profile.events()}


def test_cuda_graphs_are_turned_off_with_a_warning():
    model, x = quantize_(blocks.gelu_block(128)), torch.randn(9, 128)
    with pytest.warns(UserWarning, match="without Inductor's CUDA graphs"):
        actual = torch.compile(offloaded_copy(model), backend=int8_backend, mode="reduce-overhead")(x)
    assert same_bits(actual, torch.compile(model, backend=int8_backend)(x))


def test_resident_weights_are_aligned_under_an_odd_budget():
    model = quantize_(chain(12))
    model = offloaded_copy(model, 4 * minimum(model) + 1)
    for _ in range(3):
        model(torch.randn(1, 128))
    assert {offset % 256 for offset in stager_of(model)._ledger.homes.values()} == {0}
