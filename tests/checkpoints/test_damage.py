"""Files that are damaged, or that change under a loaded model, give a clear error or the right weights."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import blocks
import pytest
import torch
import transformers
from harness import assert_same_state
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import quantpass.integrations.transformers  # noqa: F401
from quantpass import Recipe, calibrate, errors, load, quantize_, save
from quantpass.checkpoints import checksums
from quantpass.recipe import recipe_fields

pytestmark = pytest.mark.by_definition
ROUNDS = 6000 if os.environ.get("HYPOTHESIS_PROFILE") == "sweep" else 300
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    float("inf"),
    float("nan"),
    "",
    "x",
    "\0",
    [],
    [[]],
    {},
    {"a": 1},
    [2**40] * 2,
]


def small():
    return nn.Sequential(nn.LayerNorm(70), nn.Linear(70, 64), nn.Linear(64, 8))


@contextlib.contextmanager
def capped(seconds=20, more_bytes=1 << 30):
    """A reader that hangs or allocates by what a file claims fails the test, with no error of ours."""

    def stop(*signalled):
        pytest.fail("the reader ran past its cap on time")

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    resource.setrlimit(resource.RLIMIT_AS, (used + more_bytes, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def damaged_bytes(data, draw):
    start = draw.randrange(min(len(data), draw.choice([8, 1500, len(data)])))
    head, rest = data[:start], data[start:]
    return head + draw.choice(
        [
            bytes([rest[0] ^ 1 << draw.randrange(8)]) + rest[1:],
            draw.randbytes(8) + rest[8:],
            bytes(len(rest)),
            b"",
            rest[1:],
            rest[:9] + rest,
        ]
    )


def damaged_value(value, draw):
    """With one part of a JSON value dropped, or replaced by something else."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.1:
        return draw.choice(ODD_VALUES)
    copy, key = value.copy(), draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged_value(value[key], draw)
    return copy


def refusals(paths, damage, check):
    """How many of the seeded damages are refused. `check` asserts that the others did no harm."""
    refused = 0
    for seed in range(ROUNDS):
        whole = (path := (draw := random.Random(seed)).choice(paths)).read_bytes()
        damage(path, draw)
        try:
            with capped():
                check()
        except errors.QuantpassError:
            refused += 1
        except BaseException as error:
            error.add_note(f"seed {seed}, {path.name}")
            raise
        path.unlink()
        path.write_bytes(whole)
    return refused


def damage_bytes(path, draw):
    path.write_bytes(damaged_bytes(path.read_bytes(), draw))


def damage_json(path, draw):
    path.write_text(json.dumps(damaged_value(json.loads(path.read_text()), draw)))


@pytest.mark.parametrize("budget", [None, "1MB"])
@pytest.mark.parametrize("format", ["quantpass", "compressed-tensors"])
def test_damaged_bytes_of_a_checkpoint(tmp_path, format, budget):
    recipe = Recipe(activations="static", rotate=False, smooth=0.5 if format == "quantpass" else None)
    model = quantize_(model := small(), calibrate(model, [torch.randn(9, 70)], recipe))
    save(model, tmp_path, max_shard_size=6000, format=format)
    paths = sorted(tmp_path.glob("model*"))

    def check():
        loaded = load(small(), tmp_path, device="cpu", budget=budget)
        assert all(torch.equal(a, b) for a, b in zip(loaded.parameters(), model.parameters(), strict=True))
        assert [layer.weight.scheme for layer in loaded[1:]] == [layer.weight.scheme for layer in model[1:]]

    assert refusals(paths, damage_bytes, check) > 0.9 * ROUNDS


def test_a_description_of_any_structure_in_a_file_without_checksums(tmp_path):
    """Nothing can tell that such a file was changed, but what loads must be a whole model."""

    def damage(path, draw):
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["quantpass"])
        text = "[" * 200_000 if draw.random() < 0.01 else json.dumps(damaged_value(description, draw))
        save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, {"quantpass": text})

    def check():
        assert all(weight.dequantize().isfinite().all() for weight in load(small(), tmp_path).parameters())

    save(quantize_(small()), tmp_path)
    assert refusals(list(tmp_path.glob("*.safetensors")), damage, check) > ROUNDS / 2


def test_an_index_or_a_config_of_any_structure(tmp_path):
    save(model := quantize_(small(), Recipe(rotate=False)), tmp_path, max_shard_size=6000, format="compressed-tensors")

    def check():
        assert all(
            torch.equal(a, b) for a, b in zip(load(small(), tmp_path).parameters(), model.parameters(), strict=True)
        )

    assert refusals(sorted(tmp_path.glob("*.json")), damage_json, check) > ROUNDS / 3


@pytest.mark.parametrize("damage", [damage_bytes, damage_json])
def test_a_damaged_recipe(tmp_path, damage):
    """People edit the settings, so a change that leaves them valid is no damage. Any change to the statistics is."""
    recipe = calibrate(
        small(), [torch.randn(9, 70)], Recipe(activations="static", smooth=0.5, overrides={"2": {"rotate": False}})
    )
    recipe.save(path := tmp_path / "recipe.json")

    def check():
        read = Recipe.load(path)
        assert read.calibration is None or read.calibration.digest == recipe.calibration.digest
        assert Recipe(**recipe_fields(read), calibration=read.calibration) == read

    assert refusals([path] if damage is damage_json else sorted(tmp_path.iterdir()), damage, check) > ROUNDS / 2


def test_a_tail_of_zeros_is_found_by_every_reader(tmp_path):
    save(quantize_(blocks.llama()), tmp_path)
    data = (shard := next(tmp_path.glob("*.safetensors"))).read_bytes()
    shard.write_bytes(data[:-100] + bytes(100))
    for read in (lambda folder: load(blocks.llama(), folder), transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(errors.CheckpointError, match=f"does not match its checksum.*{checksums.KEY}"):
            read(tmp_path)


@pytest.mark.parametrize("reader", ["load", "budget", "from_pretrained"])
def test_a_shard_that_changes_under_a_loaded_model(tmp_path, reader):
    old, new, ids = quantize_(blocks.llama()), quantize_(blocks.llama()), torch.arange(6)[None]
    new.model.norm.weight.fill_(2)
    save(old, folder := tmp_path / "old")
    save(new, tmp_path / "new")
    (shard,), (other,) = ((tmp_path / name).glob("*.safetensors") for name in ("old", "new"))
    if reader == "from_pretrained":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:
        model = load(blocks.llama(), folder, device="cpu", budget="120KB" if reader == "budget" else None)
    os.utime(shard, (0, 0))  # That changes nothing that counts.
    assert torch.equal(model(ids).logits, old(ids).logits)
    for change in (lambda: shutil.copyfile(other, shard), lambda: os.truncate(shard, 0)):
        change()
        if reader == "budget":
            with pytest.raises(errors.OffloadError, match="cut short or overwritten"):
                model(ids)
        else:
            assert_same_state(model, old)


def test_floats_under_a_budget_are_checked_for_nan(tmp_path):
    (model := small())[1].weight[3, 3] = torch.nan
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(errors.CheckpointError, match=r"1\.weight in .* holds NaN"):
        load(small(), tmp_path, device="cpu", budget="1MB")
