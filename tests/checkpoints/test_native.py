import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import blocks
import pytest
import torch
from harness import assert_same_state
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from quantpass import Recipe, errors, load, quantize_, save, stored
from quantpass.checkpoints import checksums, writer
from quantpass.core import files, numerics
from quantpass.core.sizes import parse_size
from quantpass.offloading.sources import File
from quantpass.offloading.tensor import offload_record

pytestmark = pytest.mark.by_definition
INDEX = "model.safetensors.index.json"
IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])


def weight_map(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def small():
    return nn.Sequential(nn.Linear(70, 64), nn.BatchNorm1d(64), nn.Linear(64, 8))


@pytest.mark.parametrize("make", [blocks.llama, blocks.gpt2, lambda: blocks.llama(tied=False).bfloat16()])
def test_a_round_trip_onto_meta_makes_no_float_weight(make, tmp_path, monkeypatch):
    recipe = Recipe(skip=["*.o_proj", "*.c_fc"][make is blocks.gpt2], overrides={"*.mlp": {"activations": "float"}})
    model = quantize_(make(), recipe)
    save(model, tmp_path, max_shard_size="20KB")
    homes = weight_map(tmp_path)
    assert any(homes[name] != homes[name.removesuffix(".scales")] for name in homes if name.endswith(".scales"))
    assert ("lm_head.weight" in homes) != model.config.tie_word_embeddings, "a tied weight is stored once"

    with monkeypatch.context() as patch:
        patch.delattr(numerics, "dequantize_weight")
        loaded = load(blocks.on_meta(make).float(), tmp_path)
    assert_same_state(loaded, model)
    assert getattr(loaded, stored.RECIPE) == recipe


@pytest.mark.on_kernels
def test_a_new_process_gives_the_same_bits(tmp_path):
    model = quantize_(blocks.llama())
    save(model, tmp_path, max_shard_size="20KB")
    torch.save((IDS, model(IDS).logits), tmp_path / "case.pt")
    program = """
import sys, torch, quantpass, transformers
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(sys.argv[1]))
ids, logits = torch.load(sys.argv[1] + "/case.pt")
print(torch.equal(quantpass.load(model, sys.argv[1]).eval()(ids).logits, logits))
from transformers.quantizers import auto
del auto.AUTO_QUANTIZER_MAPPING["quantpass"], auto.AUTO_QUANTIZATION_CONFIG_MAPPING["quantpass"]
for kind in (transformers.AutoModelForCausalLM, transformers.AutoModel):
    try:
        kind.from_pretrained(sys.argv[1])
    except RuntimeError:
        print("refused without the integration")
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["True", *["refused without the integration"] * 2], result.stderr


def version_1_model():
    def forward(m, ids):
        return m.head(m.flipped(m.plain(m.table(ids))) * m.gain)

    from transformers.pytorch_utils import Conv1D

    members = {"plain": nn.Linear(20, 70), "flipped": Conv1D(20, 70), "head": nn.Linear(20, 320, bias=False)}
    model = blocks.Layers(forward, table=nn.Embedding(320, 20), **members)
    model.head.weight = model.table.weight
    model.register_buffer("gain", torch.rand(20), persistent=False)
    return model


RELEASED = {
    "version_1": ["int8 dynamic, one weight scale", "int8 weight-only, rotated", "int8 dynamic, rotated"],
    "version_1_fp8": ["fp8 static, one activation scale", "fp8 weight-only", "fp8 dynamic, rotated"],
}


@pytest.mark.parametrize("name", RELEASED)
def test_version_1_opens(name):
    """Releases wrote these files. They must never be made again."""
    folder = Path(__file__).with_name(name)
    model, expected = load(blocks.on_meta(version_1_model), folder), load_file(folder / "expected.safetensors")
    assert model.head.weight is model.table.weight
    assert [str(layer.weight.scheme) for layer in (model.plain, model.flipped, model.head)] == RELEASED[name]
    assert torch.equal(model.table.weight, expected["table"])
    torch.testing.assert_close(model(expected["ids"]), expected["output"], atol=1e-4, rtol=1e-4)


def test_a_loaded_model_never_writes_to_its_files(tmp_path):
    save(quantize_(small()), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    model = load(small(), tmp_path)
    for parameter in model.parameters():
        parameter.mul_(2)
    assert {path: path.read_bytes() for path in before} == before
    save(model, tmp_path)  # over the files that it came from
    assert_same_state(load(small(), tmp_path), model)
    assert set(before).isdisjoint(tmp_path.iterdir())


def test_float_models_and_shared_parts(tmp_path):
    save(model := small(), tmp_path / "floats")
    assert_same_state(load(blocks.on_meta(small), tmp_path / "floats"), model)
    twins = quantize_(nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8)))
    twins[1].weight.copy_(twins[0].weight)
    save(twins, tmp_path)
    assert torch.equal(load(twins, tmp_path, device="cpu")[1].weight, twins[0].weight)


def shard_of(folder, name):
    return folder / weight_map(folder)[name]


def edit_shard(folder, name, change):
    path = shard_of(folder, name)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors, metadata)
    metadata.pop(checksums.KEY, None)  # as in a file from before there were any
    save_file(tensors, path, metadata)


def edit_description(folder, old, new):
    for name in weight_map(folder):
        edit_shard(folder, name, lambda _, meta: meta.update(quantpass=meta["quantpass"].replace(old, new)))


def point_index_at(file):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"0.weight": file}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(path := shard_of(f, "2.weight"), path.stat().st_size - 1), r"\d\.safetensors is cut"),
        (lambda f: shard_of(f, "2.weight").unlink(), r"\d\.safetensors is missing"),
        (lambda f: edit_description(f, '"version":1', '"version":9'), "format version 9.*Upgrade"),
        (lambda f: edit_description(f, '"dynamic"', '"other"'), "unknown scheme"),
        (lambda f: edit_description(f, "[8,64]", "[8,640]"), r"codes of 2\.weight"),
        (lambda f: edit_shard(f, "2.bias", lambda t, _: t["2.bias"].fill_(torch.inf)), r"2\.bias in .* holds NaN"),
        (lambda f: edit_shard(f, n := "0.weight.scales", lambda t, _: t[n].fill_(torch.nan)), r"scales of 0\.weight"),
        (lambda f: edit_shard(f, n := "0.weight.scales", lambda t, _: t.update({n: t[n][:3]})), "not 64 floats"),
        (lambda f: edit_shard(f, "2.bias", lambda t, _: t.pop("2.bias")), r"lists 2\.bias"),
        (point_index_at("../model.safetensors"), "only .safetensors files in its own folder"),
        (point_index_at("/tmp/model.safetensors"), "its own folder"),
        (point_index_at("..\\model.safetensors"), "its own folder"),
        (
            lambda f: os.truncate(f / INDEX, files.MAX_JSON_BYTES + 1),
            "index.json is not a JSON object of at most 32 MiB",
        ),
        (lambda f: (f / INDEX).write_text("{"), "index.json as JSON"),
        (lambda f: (f / INDEX).unlink(), "neither model.safetensors nor its index"),
        (shutil.rmtree, "There is no folder"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_model_is_untouched(tmp_path, damage, message):
    save(quantize_(small()), folder := tmp_path / "checkpoint", max_shard_size=1000)
    damage(folder)
    model = small()
    before = [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]
    with pytest.raises(errors.CheckpointError, match=message):
        load(model, folder)
    assert [id(tensor) for tensor in model.state_dict(keep_vars=True).values()] == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Sequential(*small()[:2], nn.Linear(64, 9)), r"2\.weight is \[8, 64\] there and \[9, 64\] here"),
        (lambda: nn.Sequential(*small(), nn.Linear(8, 8)), r"it lacks 3\.weight"),
        (lambda: small()[:2], r"no place for 2\.weight"),
    ],
)
def test_another_architecture(tmp_path, other, message):
    save(quantize_(small()), tmp_path)
    with pytest.raises(errors.CheckpointError, match=message):
        load(other(), tmp_path)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    save(first := quantize_(small()), tmp_path, max_shard_size=1000)
    files, written = set(tmp_path.iterdir()), []

    def until_full(*args):
        written.append(save_file(*args))
        if len(written) == 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "save_file", until_full)
    with pytest.raises(errors.CheckpointError, match=r"No space left.*still whole"):
        save(quantize_(small()), tmp_path, max_shard_size=1000)
    assert set(tmp_path.iterdir()) == files
    assert_same_state(load(small(), tmp_path), first)


def test_a_save_killed_at_its_last_step_leaves_the_earlier_checkpoint(tmp_path):
    save(first := quantize_(nn.Linear(64, 64)), tmp_path, max_shard_size=1000)
    program = """
import os, pathlib, signal, sys, torch, quantpass
replace = pathlib.Path.replace
pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), signal.SIGKILL) if a.suffix == ".json" else replace(a, b)
quantpass.save(quantpass.quantize_(torch.nn.Linear(64, 64)), sys.argv[1], max_shard_size=1000)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    assert_same_state(load(nn.Linear(64, 64), tmp_path), first)
    save(first, tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {INDEX, *weight_map(tmp_path).values()}
    assert not list(tmp_path.glob(".*/"))


@pytest.mark.parametrize(("text", "size"), [("5GB", 5 * 10**9), ("1.5 mb", 1_500_000), ("2KiB", 2048), (77, 77)])
def test_sizes(text, size):
    assert parse_size(text) == size


def test_bad_arguments_to_save(tmp_path):
    with pytest.raises(errors.OptionError, match="not a size"):
        save(small(), tmp_path, max_shard_size="big")
    with pytest.raises(errors.OptionError, match="'gguf' is unknown"):
        save(small(), tmp_path, format="gguf")
    with pytest.raises(errors.CheckpointError, match=r"0\.weight is on the meta device"):
        save(blocks.on_meta(small), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("earlier", [INDEX, "model.safetensors"])
def test_two_checkpoints_in_a_folder_are_refused(tmp_path, earlier):
    save(quantize_(small()), tmp_path)
    save_file(small().state_dict(), tmp_path / "model.safetensors")
    os.utime(tmp_path / earlier, (0, 0))
    with pytest.raises(errors.CheckpointError, match=r"two checkpoints.*Delete the one"):
        load(small(), tmp_path)


@pytest.mark.parametrize("prepare", [quantize_, lambda model: model], ids=["stored", "float"])
def test_weights_that_only_the_checkpoint_ties_are_separate(prepare, tmp_path):
    tied, untied = (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(2))
    tied[1].weight = tied[0].weight
    save(prepare(tied), tmp_path)
    load(untied, tmp_path)[1].weight.neg_()
    assert torch.equal(untied[0].weight, tied[0].weight)


def test_a_state_dict_that_is_not_the_attributes(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class Warm(nn.Module):
        temperature = 1.0

        def get_extra_state(self):
            return torch.tensor(self.temperature)

        def set_extra_state(self, state):
            self.temperature = float(state)

    saved, blank = (nn.Sequential(checkpoint_wrapper(nn.Linear(64, 64)), Warm()) for _ in range(2))
    saved[1].temperature = 5.0
    save(quantize_(saved), tmp_path)
    assert_same_state(load(blank, tmp_path), saved)
    assert blank[1].temperature == 5


def test_a_sparse_buffer_is_refused_by_name(tmp_path):
    (model := small()).register_buffer("edges", torch.eye(4).to_sparse())
    with pytest.raises(errors.CheckpointError, match="edges is sparse"):
        save(model, tmp_path)


@pytest.mark.parametrize("format", ["quantpass", "compressed-tensors"])
def test_a_sparse_buffer_that_the_model_makes_itself_is_left_to_it(tmp_path, format):
    saved, blank = small(), small()
    for model in (saved, blank):
        model.register_buffer("edges", torch.eye(4).to_sparse(), persistent=False)
    save(quantize_(saved, Recipe(rotate=False)), tmp_path, format=format)
    assert torch.equal(load(blank, tmp_path)[0].weight, saved[0].weight)
    assert blank.edges.is_sparse


def test_weights_that_only_the_checkpoint_ties_stay_in_its_files_under_a_budget(tmp_path):
    tied, untied = (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(2))
    tied[1].weight, tied[1].bias = tied[0].weight, tied[0].bias
    save(tied, tmp_path)
    load(untied, tmp_path, device="cpu", budget="1MB")[1].bias.neg_()
    assert all(isinstance(offload_record(layer.weight).source, File) for layer in untied)
    assert torch.equal(untied[0].bias, tied[0].bias)
