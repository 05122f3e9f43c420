"""What people do with a model that bitsandbytes has quantized, they can do with ours."""

import subprocess
import sys

import blocks
import peft
import pytest
import torch
import transformers
from grids import slow
from harness import error
from torch import nn

import quantpass as qp
from quantpass import QuantizedTensor, Recipe, errors
from quantpass.integrations import diffusers as for_diffusers
from quantpass.integrations import loading_on_import
from quantpass.integrations import transformers as for_transformers

pytestmark = pytest.mark.by_definition
IDS = torch.tensor([[3, 14, 15, 92, 6, 5], [2, 7, 18, 28, 1, 8]])
LIBRARIES = {
    "transformers": (lambda: blocks.llama(tied=False, pad_token_id=0), for_transformers.QuantpassConfig),
    "diffusers": (blocks.flux, for_diffusers.QuantpassConfig),
}


def opener(library, folder, is_converted=False):
    """A float model, and a function that opens its quantized form."""
    make, config = LIBRARIES[library]
    (floats := make()).save_pretrained(folder)
    if is_converted:
        qp.save(qp.quantize_(type(floats).from_pretrained(folder)), folder := folder / "int8")
    settings = {} if is_converted else {"quantization_config": config()}
    return floats, lambda kind=None, **more: (kind or type(floats)).from_pretrained(folder, **settings, **more)


def is_stored(layer):
    return isinstance(layer.weight, QuantizedTensor)


@pytest.mark.parametrize("library", LIBRARIES)
def test_dequantize_gives_a_float_model_that_saves_as_one(tmp_path, library):
    model = opener(library, tmp_path / "float")[1]()
    values = [weight + 0 for weight in model.parameters()]
    model.dequantize().save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()
    for each in (model, type(model).from_pretrained(tmp_path / "again")):
        assert all(type(weight) is nn.Parameter for weight in each.parameters())
        assert all(map(torch.equal, each.parameters(), values))


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_footprint_and_the_device_map_count_codes(tmp_path, library, is_converted):
    floats, opened = opener(library, tmp_path, is_converted)
    size = floats.get_memory_footprint()
    model = opened(device_map="auto", max_memory={"cpu": int(0.7 * size)})
    assert all(isinstance(weight, QuantizedTensor) for weight in model.parameters() if weight.dim() == 2)
    assert 0.25 < model.get_memory_footprint() / size < 0.33
    with pytest.raises(errors.OptionError, match=r"does not fit.*quantpass\.offload"):
        opened(device_map="auto", max_memory={"cpu": size // 6}, offload_folder=tmp_path / "spill")


def test_trainer_trains_adapters_and_a_copy_of_the_head_and_resumes(tmp_path):
    opened = opener("transformers", tmp_path / "float")[1]

    def trainer(steps):
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
        settings = {"max_steps": steps, "save_steps": 2, "learning_rate": 1e-4, "use_cpu": True, "report_to": []}
        data = [{"input_ids": row, "labels": row} for row in IDS]
        arguments = transformers.TrainingArguments(tmp_path / "run", disable_tqdm=True, **settings)
        return transformers.Trainer(peft.get_peft_model(opened(), config), arguments, train_dataset=data)

    with torch.enable_grad():
        trainer(2).train()
        (resumed := trainer(3)).train(resume_from_checkpoint=True)
    head = resumed.model.base_model.model.lm_head
    assert (is_stored(head.original_module), is_stored(head.modules_to_save["default"])) == (True, False)
    assert 1e-4 < (head.modules_to_save["default"].weight - head.original_module.weight).abs().max() < 1e-3
    assert all(weight.any() for name, weight in resumed.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_head_that_the_checkpoint_lacks_stays_float_even_when_compiled(tmp_path, is_converted):
    model = opener("transformers", tmp_path, is_converted)[1](
        transformers.LlamaForSequenceClassification, num_labels=64
    )
    assert (is_stored(model.score), model.score.weight.requires_grad) == (False, True)
    assert [layer.name for layer in qp.explain(model, IDS, use_cache=False).layers if layer.reason] == ["score"]


@pytest.mark.parametrize("is_converted", [False, True])
def test_mismatched_sizes_are_refused_unless_ignored(tmp_path, is_converted):
    opened = opener("transformers", tmp_path, is_converted)[1]
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        opened(vocab_size=1200)
    model = opened(vocab_size=1200, ignore_mismatched_sizes=True)
    assert (is_stored(model.lm_head), is_stored(model.model.layers[0].mlp.up_proj)) == (False, True)
    assert model(IDS).logits.shape[-1] == 1200
    assert 0.01 < model.lm_head.weight.std() < 0.03


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [1000, 1103])
def test_a_resized_vocabulary_stays_stored_and_keeps_its_rows(tied, size):
    model = qp.quantize_(blocks.llama(tied))
    expected = model(IDS).logits
    model.resize_token_embeddings(size)
    assert [is_stored(layer) for layer in (model.lm_head, model.model.embed_tokens)] == [True, True]
    assert model.lm_head.weight.shape == (size, 64)
    assert torch.equal(model(IDS).logits[..., :1000], expected[..., :1000])


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [(Recipe(), 1e-5), (Recipe(overrides={"*.to_k": {"rotate": False}}), 0.02), (Recipe(skip="*.to_k"), 0.02)],
)
def test_fused_projections_are_stored_unless_some_were_skipped(recipe, bound):
    model, inputs = qp.quantize_(blocks.flux(), recipe), blocks.flux_inputs()
    expected = model(*inputs).sample
    model.fuse_qkv_projections()
    assert error(model(*inputs).sample, expected) < bound
    assert is_stored(model.transformer_blocks[0].attn.to_added_qkv)
    floats = {
        layer.name.rpartition(".")[2]: layer.reason for layer in qp.explain(model, *inputs).layers if layer.reason
    }
    assert floats == ({"to_qkv": "skipped by the recipe"} if recipe.skip else {})


@pytest.mark.parametrize("imports", ["import quantpass; LIBRARIES", slow("LIBRARIES; import quantpass")])
def test_importing_quantpass_is_enough_in_either_order(tmp_path, imports):
    qp.save(qp.quantize_(blocks.llama()), tmp_path / "llama")
    qp.save(qp.quantize_(blocks.flux()), tmp_path / "flux")
    program = imports.replace(
        "LIBRARIES", "from transformers import LlamaForCausalLM; from diffusers import FluxTransformer2DModel"
    )
    program += """
from diffusers.hooks import apply_group_offloading
llama, flux = LlamaForCausalLM.from_pretrained("llama"), FluxTransformer2DModel.from_pretrained("flux")
apply_group_offloading(flux, "cpu", offload_type="leaf_level", offload_to_disk_path="disk")
print(type(llama.lm_head.weight).__name__, type(flux.proj_out.weight).__name__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split() == ["QuantizedTensor"] * 2, result.stderr


def test_an_old_library_is_named_and_its_import_goes_on(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.8.1")
    with pytest.warns(UserWarning, match=r"will not work.*transformers>=5\.9, and this is 5\.8\.1"):
        loading_on_import._integrate("transformers.modeling_utils")
