"""Other tools' grouped formats. compressed-tensors and torchao write their own files, and the rest are packed here."""

import blocks
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from harness import Definition, assert_same_state, error
from other_files import IDS, K, llama, one_layer, write, write_packed
from safetensors.torch import save_file
from torch import nn
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from quantpass import QuantizedTensor, Recipe, errors, explain, load, quantize_, save

pytestmark = pytest.mark.by_definition


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "group_size": 128},
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 8, "group_size": 64, "symmetric": False},
        {"num_bits": 2, "group_size": 64},
        {"num_bits": 3, "group_size": 128},
        {"num_bits": 6, "group_size": 32, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    ],
    ids=str,
)
def test_compressed_tensors(weights, tmp_path):
    model, expected = llama().bfloat16(), {}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, layer in ((name, each) for name, each in model.named_modules() if hasattr(each, "weight_scale")):
        layer.weight_scale.uniform_(1, 2).mul_(0.04 / 2 ** (weights["num_bits"] - 1))
        zeros = getattr(layer, "weight_zero_point", torch.zeros_like(layer.weight_scale))
        zeros.copy_(torch.randint(-3, 4, zeros.shape) * (not weights.get("symmetric", True)))
        expected[name] = fake_quantize(layer.weight, layer.weight_scale, zeros, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = load(blocks.on_meta(llama), tmp_path)
    assert all(torch.equal(loaded.get_submodule(name).weight.dequantize(), each) for name, each in expected.items())
    assert [layer.name for layer in explain(loaded, IDS).layers if layer.reason] == ["lm_head"]
    save(loaded, tmp_path / "ours")
    assert_same_state(load(blocks.on_meta(llama), tmp_path / "ours"), loaded)


@pytest.mark.parametrize("group_size", [32, 128])
def test_transformers_reads_our_w4a16(group_size, tmp_path):
    model = quantize_(llama(), Recipe("int4", "float", rotate=False, skip=["lm_head"], group_size=group_size))
    save(model, tmp_path, format="compressed-tensors")
    for read in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), load(llama(), tmp_path)):
        assert error(read(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"desc_act": True, "group_size": 32},
        {"bits": 8, "group_size": -1},
        {"bits": 2},
        {"checkpoint_format": "gptq_v2", "group_size": 96},
        {"quant_method": "awq", "version": "GEMM"},
    ],
    ids=str,
)
@pytest.mark.on_kernels
def test_gptq_and_awq(config, tmp_path):
    weight, x = write_packed(tmp_path, **config), torch.randn(3, K)
    model = load(one_layer(), tmp_path)
    assert torch.equal(model[0].weight.dequantize(), weight)
    save(model, tmp_path / "ours")
    streamed = load(one_layer(), tmp_path / "ours", device="cpu", budget="20KB")
    for run in (model, compiled := Definition(model), streamed):
        assert error(run(x), x @ weight.t()) < 1e-5
    assert compiled.reasons == [None]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 16}, "bits=16"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "version=gemv"),
        ({"group_size": 16}, "groups of 16"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit=True"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo=NVFP4_AWQ"),
    ],
)
def test_anything_else_is_refused_by_name(config, message, tmp_path):
    write_packed(tmp_path, **config)
    with pytest.raises(errors.CheckpointError, match=message):
        load(one_layer(), tmp_path)


def test_block_fp8_experts_stay_quantized(tmp_path):
    from safetensors.torch import load_file

    def make():
        return blocks.mixture(hidden_size=128, intermediate_size=128)

    make().save_pretrained(tmp_path)
    tensors, floats = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], tensors[f"{name}_scale_inv"] = (
            torch.randn(128, 128).to(torch.float8_e4m3fn),
            torch.rand(2, 2) / 9,
        )
        floats[name] = tensors[name].float() * tensors[f"{name}_scale_inv"].kron(torch.ones(64, 64))
    write(tmp_path, tensors, quant_method="fp8", weight_block_size=[64, 64])
    model = load(blocks.on_meta(make), tmp_path)
    stack, prefix = model.model.layers[0].mlp.experts.gate_up_proj, "model.layers.0.block_sparse_moe.experts.3"
    assert isinstance(stack, QuantizedTensor)
    assert torch.equal(stack[3].dequantize(), torch.cat([floats[f"{prefix}.{half}.weight"] for half in ("w1", "w3")]))
    assert error(Definition(blocks.logits(model))(IDS), model(IDS).logits) < 1e-5


@pytest.mark.parametrize("granularity", [ao.PerRow(), ao.PerTensor(), ao.PerBlock([128, 128])], ids=str)
def test_torchaos_float8(granularity, tmp_path):
    theirs = ao.Float8Tensor.from_hp(torch.randn(256, 256), granularity=granularity)
    tensors, metadata = flatten_tensor_state_dict({"0.weight": theirs})
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    model = load(nn.Sequential(nn.Linear(256, 256, bias=False)), tmp_path)
    assert torch.equal(model[0].weight.dequantize(), theirs.dequantize())
