"""Other tools' folders, with the spellings and the habits that published ones have."""

import json

import blocks
import pytest
import torch
from harness import Definition, error
from other_files import IDS, K, N, llama, one_layer, words, write, write_packed
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantpass import QuantizedTensor, errors, load, save
from quantpass.tools import hub

pytestmark = pytest.mark.by_definition
E4M3 = torch.float8_e4m3fn


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


def gptq_parts(layer, k, n):
    """With the [K, N] values."""
    codes, zeros = torch.randint(16, (k, n)), torch.full((k // 64, n), 7)
    parts = {"qweight": words(codes.t(), 4).t(), "qzeros": words(zeros, 4), "scales": torch.full(zeros.shape, 1 / 256)}
    return {f"{layer}.{name}": part for name, part in parts.items()}, (codes - 8) / 256


def edit(folder, tensors, **config):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize(
    "weights",
    [{"strategy": "channel", "actorder": "static"}, {"group_size": -1}, {"strategy": "channel", "group_size": -1}],
    ids=str,
)
def test_spellings_of_plain_int8(weights, tmp_path):
    codes, scales = torch.randint(-127, 128, (N, K), dtype=torch.int8), torch.rand(N, 1)
    write(tmp_path, {"0.weight": codes, "0.weight_scale": scales}, **compressed(**weights))
    assert torch.equal(load(one_layer(), tmp_path)[0].weight.dequantize(), codes * scales)


@pytest.mark.parametrize("place", ["compression_config", "text_config", "quantize_config.json", "nowhere"])
def test_codes_are_never_taken_for_floats_wherever_the_settings_lie(place, tmp_path):
    llama().save_pretrained(tmp_path)
    tensors, layer = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj"
    if place.endswith(".json"):
        del tensors[f"{layer}.weight"]
        parts, values = gptq_parts(layer, 128, 256)
        edit(tmp_path, tensors | parts)
        (tmp_path / place).write_text(json.dumps({"bits": 4, "group_size": 64}))
    else:
        values, settings = torch.randint(-127, 128, (128, 256)) / 512, compressed(strategy="channel")
        parts = {f"{layer}.weight": (values.t() * 512).char(), f"{layer}.weight_scale": torch.full((256, 1), 1 / 512)}
        config = {"compression_config": settings, "text_config": {"quantization_config": settings}, "nowhere": 0}
        edit(tmp_path, tensors | parts, **{place: config[place]})
    ways = [lambda: load(llama(), tmp_path), lambda: hub.load_model(str(tmp_path), "auto")]
    for opened in ways[:1] if place == "text_config" else ways:  # transformers' Llama has no such part.
        if place == "nowhere":
            with pytest.raises(errors.CheckpointError, match="does not say how that was quantized"):
                opened()
        else:
            save(opened(), tmp_path / "ours")
            assert "compressed" not in (tmp_path / "ours/config.json").read_text()
            assert torch.equal(load(llama(), tmp_path / "ours").get_submodule(layer).weight.dequantize(), values.t())


@pytest.mark.parametrize("block", [None, [N, 64]])
def test_fp8_scales_are_read_in_their_own_type(block, tmp_path):
    codes, shape = torch.randn(N, K).to(E4M3), (1, 3) if block else ()
    tensors = {"0.weight": codes, "0.weight_scale_inv": torch.full(shape, 127 - 4, dtype=torch.uint8)}
    write(tmp_path, tensors, quant_method="fp8", weight_block_size=block, scale_fmt="ue8m0")
    assert torch.equal(load(one_layer(), tmp_path)[0].weight.dequantize(), codes.float() / 16)
    write(tmp_path, tensors, quant_method="fp8", weight_block_size=block)
    with pytest.raises(errors.CheckpointError, match=r"scales of 0\.weight are torch\.uint8"):
        load(one_layer(), tmp_path)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
@pytest.mark.parametrize("block", [None, [N, K]])
def test_codes_that_mean_nan_are_refused(block, byte, tmp_path):
    (codes := torch.randn(N, K).to(E4M3)).view(torch.uint8)[5, 7] = byte
    tensors = {"0.weight": codes, "0.weight_scale_inv": torch.ones(1, 1)}
    write(tmp_path, tensors, quant_method="fp8", weight_block_size=block)
    with pytest.raises(errors.CheckpointError, match="NaN"):
        load(one_layer(), tmp_path)


def test_gptqmodels_fp8_scales_divide(tmp_path):
    tensors = {"0.weight": (codes := torch.randn(N, K).to(E4M3)), "0.weight_scale_inv": torch.full((N,), 512.0)}
    write(tmp_path, tensors, quant_method="fp8", weight_scale_semantics="inverse")
    assert torch.equal(load(one_layer(), tmp_path)[0].weight.dequantize(), codes.float() / 512)


def test_3_bit_gptq(tmp_path):
    def packed(codes):
        bits = ((codes[..., None] >> torch.arange(3)) & 1).flatten(-2)
        return words(bits, 1)

    codes, zeros = torch.randint(8, (64, 128)), torch.randint(8, (2, 64))
    tensors = {"0.qweight": packed(codes).t(), "0.qzeros": packed((zeros - 1) % 8), "0.scales": torch.ones(2, 64)}
    write(tmp_path, tensors, quant_method="gptq", bits=3, group_size=64)
    weight = load(nn.Sequential(nn.Linear(128, 64, bias=False)), tmp_path)[0].weight
    assert torch.equal(weight.dequantize(), (codes - zeros.t().repeat_interleave(64, 1)).float())


def test_a_static_scale_may_be_called_activation_scale(tmp_path):
    tensors = {"0.weight": torch.randn(N, K).to(E4M3), "0.weight_scale_inv": torch.tensor(0.5)}
    write(tmp_path, tensors | {"0.activation_scale": torch.tensor(0.25)}, quant_method="fp8")
    assert load(one_layer(), tmp_path)[0].weight.input_scale == 0.25


@pytest.mark.parametrize("n", [128, 384])
def test_gptq_of_a_conv1d_with_an_fp16_bias(n, tmp_path):
    (parts, values), bias, x = gptq_parts("0", 128, n), torch.randn(n).half(), torch.randn(3, 128)
    write(tmp_path, parts | {"0.bias": bias, "1.weight": torch.ones(n)}, quant_method="gptq", group_size=64)
    model = load(nn.Sequential(Conv1D(n, 128), nn.PReLU(n)), tmp_path)
    assert error((compiled := Definition(model))(x), x @ values + bias) < 1e-5
    assert compiled.reasons == [None]


def test_a_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    write_packed(tmp_path, checkpoint_format="gptq_v2")
    tensors = load_file(tmp_path / "model.safetensors") | {"0.qzeros": words(torch.randint(3, (K // 64, N)), 4)}
    edit(tmp_path, tensors)
    expected = load(one_layer(), tmp_path)[0].weight.dequantize()
    write(tmp_path, tensors | {"0.qzeros": tensors["0.qzeros"] - 0x11111111}, quant_method="gptq", group_size=64)
    assert torch.equal(load(one_layer(), tmp_path)[0].weight.dequantize(), expected)


@pytest.mark.on_kernels
def test_awq_divides_an_activation(tmp_path):
    weight, divisors, x = write_packed(tmp_path, "awq"), torch.rand(K) + 0.5, torch.randn(3, K)
    edit(tmp_path, load_file(tmp_path / "model.safetensors") | {"act.scales": divisors})
    assert error(load(one_layer(), tmp_path)(x), x / divisors @ weight.t()) < 1e-5


def test_buffers_that_transformers_no_longer_saves_are_dropped(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    edit(tmp_path, load_file(tmp_path / "model.safetensors") | old)
    assert torch.equal(load(llama(), tmp_path)(IDS).logits, model(IDS).logits)


def mixture():
    return blocks.mixture(hidden_size=128, intermediate_size=192)


@pytest.mark.parametrize("block", [None, [64, 64]])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_that_are_one_stack(block, is_transposed, tmp_path):
    model, name = mixture(), "model.layers.0.mlp.experts.gate_up_proj"
    model.model.layers[0].mlp.experts.is_transposed = is_transposed
    codes = torch.randn_like(model.get_parameter(name)).to(E4M3)
    scales = torch.rand(len(codes), *((6, 2) if block else (1, 1)))
    write(
        tmp_path,
        model.state_dict() | {name: codes, f"{name}_scale_inv": scales},
        quant_method="fp8",
        weight_block_size=block,
    )
    stack = load(model, tmp_path).get_parameter(name)
    assert torch.equal(stack.dequantize(), codes.float() * (scales.kron(torch.ones(1, 64, 64)) if block else scales))
    assert stack.whole_layout().is_transposed == (is_transposed and bool(block))


def test_static_experts_stay_quantized_and_sorted_ones_say_that_they_do_not(tmp_path):
    mixture().save_pretrained(tmp_path)
    floats = load_file(tmp_path / "model.safetensors")
    layers = [name.removesuffix(".weight") for name in floats if ".experts." in name]
    static, ordered = dict(floats), dict(floats)
    for layer in layers:
        n, k = ordered.pop(f"{layer}.weight").shape
        static |= {f"{layer}.weight": torch.randn(n, k).to(E4M3)}
        static |= {f"{layer}.{scale}": torch.rand(()) for scale in ("weight_scale", "input_scale")}
        ordered |= gptq_parts(layer, k, n)[0] | {f"{layer}.g_idx": torch.randperm(k).int() // 64}
    write(tmp_path, static, quant_method="fp8", activation_scheme="static")
    experts = load(mixture(), tmp_path).model.layers[0].mlp.experts
    assert all(isinstance(stack, QuantizedTensor) for stack in experts.parameters())
    down = next(layer for layer in layers if layer.endswith("experts.0.w2"))
    assert torch.equal(experts.down_proj[0], static[f"{down}.weight"].float() * static[f"{down}.weight_scale"])
    write(tmp_path, ordered, quant_method="gptq", group_size=64, desc_act=True)
    with pytest.warns(UserWarning, match="loaded as floats.*act-order"):
        load(mixture(), tmp_path)
