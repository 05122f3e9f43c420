"""diffusers' and accelerate's offloading, on stored weights."""

import copy

import accelerate
import blocks
import pytest
import rehearsal
import torch
from diffusers import DiffusionPipeline
from diffusers.hooks import apply_group_offloading
from harness import error
from offloads import COMPUTE, same_bits
from torch import nn

import quantpass.integrations.diffusers  # noqa: F401
from quantpass import QuantizedTensor, Recipe, errors, int8_backend, quantize_, save

pytestmark = pytest.mark.by_definition
STREAMS = [
    pytest.param("cpu", {}, id="cpu"),
    pytest.param("cuda", {}, id="cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", {"use_stream": True}, id="stream", marks=pytest.mark.gpu),
    pytest.param("cuda", {"use_stream": True, "record_stream": True}, id="record", marks=pytest.mark.gpu),
]


def stack(recipe=None):
    return quantize_(
        blocks.Layers(lambda m, x: m.body(x), body=nn.Sequential(*(blocks.gelu_block(128) for _ in "abc"))), recipe
    )


def group_offloaded(model, device, level, **settings):
    model = copy.deepcopy(model)
    apply_group_offloading(model, torch.device(device), offload_type=level, num_blocks_per_group=1, **settings)
    return model


@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize(("device", "settings"), STREAMS)
def test_group_offload(tmp_path, device, settings, level, disk):
    model, x = stack(), torch.randn(9, 128, device=device)
    offloaded = group_offloaded(model, device, level, offload_to_disk_path=str(tmp_path) if disk else None, **settings)
    if disk and device == "cuda":
        rehearsal.needs_a_card("safetensors reads straight to the card")
    assert all(same_bits(offloaded(x), model.to(device)(x)) for _ in range(3))
    weight = offloaded.body[2].linear.weight
    assert isinstance(weight, QuantizedTensor)
    assert weight.is_cpu
    assert weight.codes.is_cpu
    assert bool(list(tmp_path.iterdir())) == disk


def test_group_offload_to_a_folder_that_another_recipe_used(tmp_path):
    group_offloaded(stack(Recipe(rotate=False)), "cpu", "leaf_level", offload_to_disk_path=str(tmp_path))
    torch.manual_seed(0)  # The same floats, since diffusers reuses the files of groups that hold only those.
    model, x = stack(), torch.randn(9, 128)
    assert same_bits(group_offloaded(model, "cpu", "leaf_level", offload_to_disk_path=str(tmp_path))(x), model(x))


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_the_blanks_that_group_offload_leaves_are_not_taken_for_weights(tmp_path, level):
    offloaded = group_offloaded(stack(), "cpu", level, offload_to_disk_path=str(tmp_path))
    for call in (quantize_, lambda model: save(model, tmp_path / "saved")):
        with pytest.raises(errors.WeightError, match="left blanks"):
            call(offloaded)


def test_pinning_and_stream_records_reach_every_part(monkeypatch):
    seen, weight = [], stack().body[0].linear.weight
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda part: seen.append(part.clone()) or seen[-1])
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda part: any(part is other for other in seen))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda part, stream: stream.append(part))
    assert not weight.is_pinned()
    weight.data = weight.data.pin_memory()
    weight.data.record_stream(recorded := [])
    assert weight.is_pinned()
    assert list(map(id, recorded)) == list(map(id, seen)) == [id(weight.codes), id(weight.scales)]


@pytest.mark.gpu
@pytest.mark.slow
def test_group_offload_of_compiled_flux_blocks_on_a_stream():
    model, inputs = quantize_(blocks.flux(2)), [x.cuda() for x in blocks.flux_inputs()]
    offloaded = copy.deepcopy(model)
    offloaded.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True, record_stream=True)
    offloaded.compile_repeated_blocks(backend=int8_backend)
    expected = model.cuda()(*inputs).sample
    assert all(error(offloaded(*inputs).sample, expected) < 0.02 for _ in range(3))


@pytest.mark.parametrize("device", COMPUTE)
def test_accelerate_cpu_offload(device):
    model, x = stack(), torch.randn(9, 128, device=device)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device(device))
    assert all(same_bits(offloaded(x), model.to(device)(x)) for _ in range(2))
    assert offloaded.body[0].linear.weight.codes.is_meta


@pytest.mark.parametrize("device", COMPUTE)
def test_model_cpu_offload(device):
    class Pipeline(DiffusionPipeline):
        model_cpu_offload_seq = "first->second"

        def __init__(self, first, second):
            self.register_modules(first=first, second=second)

    model, x = stack(), torch.randn(9, 128, device=device)
    model.dtype, model.device = x.dtype, x.device  # A pipeline asks its parts for these.
    pipeline = Pipeline(copy.deepcopy(model), copy.deepcopy(model))
    pipeline.enable_model_cpu_offload(device=device)
    assert same_bits(pipeline.second(pipeline.first(x)), model.to(device)(model(x)))
    assert pipeline.first.body[0].linear.weight.codes.is_cpu


def test_accelerate_disk_offload_is_refused(tmp_path):
    model, x = stack(), torch.randn(9, 128)
    with pytest.raises(errors.WeightError, match=r"quantpass\.offload"):
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))(x)
