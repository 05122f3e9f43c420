"""MXFP4, NVFP4, NF4 and FP4, and `from_pretrained` on other tools' folders. Each tool writes or decodes its own."""

import json
import sys

import blocks
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from harness import Definition, assert_same_state, error
from other_files import IDS, llama, write
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from quantpass import QuantizedTensor, Recipe, errors, explain, load, save
from quantpass.integrations.transformers import QuantpassConfig

pytestmark = pytest.mark.by_definition
Auto = transformers.AutoModelForCausalLM


def opened(folder, recipe=None, **settings):
    model, report = Auto.from_pretrained(
        folder, quantization_config=QuantpassConfig(recipe), output_loading_info=True, **settings
    )
    assert not any(report.values()), report
    return model


def version(folder):
    return json.loads(safe_open(next(folder.glob("*.safetensors")), "pt").metadata()["quantpass"])["version"]


def check(folder, expected, limit=0.0):
    """Both ways to open it give these weights, which run on our kernels, and are saved and offloaded as they are."""
    model = opened(folder, dtype=torch.float32)
    for name, values in expected.items():
        assert isinstance(weight := model.get_parameter(name), QuantizedTensor)
        assert error(weight.dequantize(), values.float()) <= limit
    assert all(
        layer.reason is None
        for layer in explain(model, IDS).layers
        if "_proj" in layer.name and layer.name + ".weight" in expected
    )
    assert error(Definition(blocks.logits(model))(IDS), model(IDS).logits) < 1e-5
    model.save_pretrained(folder / "ours")
    assert version(folder / "ours") == 5
    assert_same_state(Auto.from_pretrained(folder / "ours"), model)
    loaded = load(type(model)(model.config), folder).float()
    assert all(torch.equal(loaded.get_parameter(name).codes, model.get_parameter(name).codes) for name in expected)
    streamed = load(type(model)(model.config), folder / "ours", device="cpu", budget="700KB").eval()
    assert torch.equal(streamed(IDS).logits, model(IDS).logits)


def compressed(folder, preset):
    model, expected = llama(), {}
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, layer in ((name, each) for name, each in model.named_modules() if hasattr(each, "weight_scale")):
        if (whole := getattr(layer, "weight_global_scale", None)) is not None:
            whole.fill_(3000)
        layer.weight_scale.data = 2.0 ** torch.randint(-8, -5, layer.weight_scale.shape) * (
            1 if whole is None else 2560
        )
        zeros, settings = torch.zeros_like(layer.weight_scale), layer.quantization_scheme.weights
        expected[f"{name}.weight"] = fake_quantize(
            layer.weight, layer.weight_scale, zeros, settings, global_scale=whole
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


@pytest.mark.parametrize("preset", ["MXFP4A16", "NVFP4A16"])
def test_compressed_tensors(preset, tmp_path, monkeypatch):
    expected = compressed(tmp_path, preset)
    for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, name, None)
    check(tmp_path, expected, 1e-7 * (preset == "NVFP4A16"))  # Its scale is a product, which we round at another point.


def test_modelopt(tmp_path):
    """It has compressed-tensors' codes, with the inverse of their scale for the tensor, and a config of its own."""
    expected, tensors = compressed(tmp_path, "NVFP4A16"), {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        tensors[name.replace("_packed", "").replace("global_scale", "scale_2")] = (
            1 / tensor[0] if "global" in name else tensor
        )
    save_file(tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}, tmp_path / "model.safetensors")
    llama().config.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    )
    check(tmp_path, expected, 1e-7)


@pytest.mark.parametrize(("kind", "is_nested", "hidden"), [("nf4", True, 96), ("fp4", False, 128)])
def test_bitsandbytes(kind, is_nested, hidden, tmp_path):
    functions = pytest.importorskip("bitsandbytes.functional")
    model, expected = blocks.llama(hidden_size=128, intermediate_size=hidden, num_hidden_layers=1), {}
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name], state = functions.quantize_4bit(tensors[name], quant_type=kind, compress_statistics=is_nested)
        tensors |= {f"{name}.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
        expected[name] = functions.dequantize_4bit(tensors[name], state)
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    model.config.save_pretrained(tmp_path)
    check(tmp_path, expected, 2e-7)


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (model := blocks.mixture("GptOss", intermediate_size=96)).save_pretrained(tmp_path)
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors.pop(name).shape
        parts = (
            torch.randint(256, (experts, n, k // 32, 16)).byte(),
            torch.randint(118, 123, (experts, n, k // 32)).byte(),
        )
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = parts
        expected[name] = convert_moe_packed_tensors(*parts)
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    check(tmp_path, expected)


@pytest.mark.parametrize(
    ("scale", "message"), [(torch.full((4, 4), 255).byte(), "hold NaN"), (torch.ones(4, 4), "does not fit mxfp4")]
)
def test_bad_scales_are_refused(scale, message, tmp_path):
    write(tmp_path, {"w_blocks": torch.zeros(1, 4, 4, 16).byte(), "w_scales": scale[None]}, quant_method="mxfp4")
    with pytest.raises(errors.CheckpointError, match=message):
        load(blocks.Layers(None, w=torch.zeros(1, 128, 4)), tmp_path)


def test_int8_rows_are_for_those_who_ask(tmp_path):
    def modes(model):
        return [
            layer.weight.scheme.activations
            for layer in model.model.layers[0].mlp.children()
            if isinstance(layer, nn.Linear)
        ]

    compressed(tmp_path / "a16", "W4A16"), compressed(tmp_path / "a8", "W4A8")
    recipe = Recipe(activations="dynamic", overrides={"*.down_proj": {"activations": "float"}})
    plain, asked = opened(tmp_path / "a16"), opened(tmp_path / "a16", recipe)
    assert (modes(plain), modes(opened(tmp_path / "a8"))) == (["float"] * 3, ["dynamic"] * 3)
    assert modes(asked) == modes(load(llama(), tmp_path / "a16", recipe=recipe)) == ["dynamic", "dynamic", "float"]
    assert 0 < error(asked(IDS).logits, plain(IDS).logits) < 0.03
    save(asked, tmp_path / "ours")
    assert version(tmp_path / "ours") == 5
    assert_same_state(load(llama(), tmp_path / "ours"), asked)
    with pytest.raises(errors.RecipeError, match="only for another tool's weights"):
        load(llama(), tmp_path / "ours", recipe=recipe)


def test_diffusers(tmp_path):
    from quantpass.integrations import diffusers

    (model := blocks.flux()).save_pretrained(tmp_path)
    tensors, name = load_file(path := next(tmp_path.glob("*.safetensors"))), "transformer_blocks.0.ff.net.2.weight"
    codes = (tensors.pop(name) * 1000).to(torch.float8_e4m3fn)
    save_file(tensors | {name: codes, f"{name}_scale_inv": torch.full((1, 4), 1e-3)}, path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded, inputs = (
        type(model).from_pretrained(tmp_path, quantization_config=diffusers.QuantpassConfig()),
        blocks.flux_inputs(),
    )
    assert torch.equal(loaded.get_parameter(name).dequantize(), codes.float() * 1e-3)
    assert [layer.name + ".weight" for layer in explain(loaded, *inputs).layers if layer.scheme] == [name]
    assert error(loaded(*inputs).sample, model(*inputs).sample) < 0.02
    loaded.save_pretrained(tmp_path / "ours")
    assert_same_state(type(model).from_pretrained(tmp_path / "ours"), loaded)
