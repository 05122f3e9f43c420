import pytest
import torch
import transformers
from blocks import Layers
from harness import error
from torch import nn

from quantpass import Recipe, errors
from quantpass.testing import emit


def test_a_whole_language_model_runs_without_a_gpu():
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=600, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(600, (2, 5))
    program = emit(model, (ids,), kwargs={"use_cache": False}, target="sm_80")
    assert program.calls.count("_codes") == 5
    assert 1e-4 < error(program.run(ids, use_cache=False).logits, model(ids).logits) < 0.03


@pytest.mark.parametrize("target", ["cpu", "sm_89"])
def test_library_calls_are_launches_too(target):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, bias=False)), torch.randn(8, 64)
    program = emit(model, x, target=target, recipe=Recipe(skip=["1"]))
    assert len(program.kernels) == len(program.calls.splitlines()) == 3
    quantize, _, library = program.kernels
    assert (library.name, library.source, library.ptx, library.spill_bytes) == ("extern_kernels.mm", "", "", 0)
    assert (".target sm_89" in quantize.ptx) == (target == "sm_89")
    assert error(program.run(x), model(x)) < 0.02


def test_spills_are_counted(monkeypatch):
    from quantpass.lowering.triton import tiles

    too_large = tiles.Tile(256, 256, 64, stages=2)
    monkeypatch.setitem(tiles.ARCHITECTURES[80].gemms, "int8", {"huge": tiles.Tiled(4, *[too_large] * 3)})
    assert emit(nn.Linear(256, 256), torch.randn(256, 256), target="sm_80").kernels[1].spill_bytes > 0


def test_emitting_leaves_torch_and_triton_as_they_were():
    tl = pytest.importorskip("triton.language")

    def state():
        modules = (tl, tl.core, tl.tensor, torch.cuda)
        return [{k: v for k, v in vars(m).items() if callable(v)} for m in modules], torch.is_autocast_enabled("cuda")

    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    program = emit(layer, x, target="sm_90")
    before = state()
    emit(layer, x, target="sm_80").run(x)
    assert state() == before
    assert "wgmma" not in program.kernels[1].ptx  # Compiling still works after interpreting.


def test_bad_input():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    with pytest.raises(errors.OptionError, match=r"Use one of cpu, sm_75, sm_80, .*sm_120, cuda"):
        emit(layer, x, target="sm_70")
    with pytest.raises(errors.RecipeError, match="matches nothing"):
        emit(layer, x, target="cpu", recipe=Recipe(skip="head"))
    with pytest.raises(errors.ModelError, match="on the CPU"):
        emit(layer, x.to("meta"), target="cpu")
    with pytest.raises(errors.ModelError, match="one graph"):
        emit(Layers(lambda m, x: x if x.sum() > 0 else -x), x, target="sm_90")
    with pytest.raises(errors.ModelError, match="mark_dynamic"):
        emit(layer, x, target="sm_90").run(x[:3])
