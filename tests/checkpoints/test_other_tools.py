"""compressed-tensors and torchao, with files that the real packages write and read."""

import copy
import json
import re

import blocks
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from grids import slow
from harness import Definition, assert_same_state, error, on_target
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from quantpass import QuantizedTensor, Recipe, calibrate, errors, explain, load, quantize_, save

pytestmark = pytest.mark.by_definition
IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
INPUTS = {
    "dynamic": INT8 | {"strategy": "token", "dynamic": True},
    "static": INT8 | {"strategy": "tensor", "dynamic": False},
    "float": None,
}
FOR_VLLM = {"rotate": False, "skip": ["lm_head"]}


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def write_compressed(folder, inputs, **weights):
    model = blocks.llama()
    group = {"targets": ["Linear"], "weights": INT8 | {"strategy": "channel"} | weights, "input_activations": inputs}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.copy_(module.weight.abs().amax(1, keepdim=True) / 127.5)
            for name, value in (("input_scale", 0.04), ("weight_zero_point", 0), ("input_zero_point", 0)):
                getattr(module, name, torch.empty(0)).fill_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("activations", INPUTS)
def test_reading_compressed_tensors(tmp_path, activations):
    write_compressed(tmp_path, INPUTS[activations])
    model, reference = load(blocks.on_meta(blocks.llama), tmp_path), theirs(tmp_path)
    expected = reference(IDS).logits
    weight = model.model.layers[0].mlp.down_proj.weight
    assert (weight.scheme.activations, weight.codes.min()) == (activations, -128)
    # Their dynamic scales are absmax / 127.5, so those codes differ a little.
    bound = 0.01 if activations == "dynamic" else 1e-3
    assert error(model(IDS).logits, expected) < bound
    assert error(Definition(model)(IDS, use_cache=False).logits, expected) < bound
    assert [layer.name for layer in explain(model, IDS).layers if layer.reason] == ["lm_head"]

    for format in ("quantpass", "compressed-tensors"):
        save(model, tmp_path / format, format=format)
        assert torch.equal(load(blocks.llama(), tmp_path / format)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("activations", INPUTS)
def test_fp8_goes_both_ways(tmp_path, activations):
    write_compressed(tmp_path, INPUTS[activations] and INPUTS[activations] | {"type": "float"}, type="float")
    model = load(blocks.on_meta(blocks.llama), tmp_path)
    assert model.model.layers[0].mlp.down_proj.weight.scheme[:2] == ("fp8", activations)
    assert error(model(IDS).logits, theirs(tmp_path)(IDS).logits) < 1e-3
    save(model, tmp_path / "ours", format="compressed-tensors")
    assert error(theirs(tmp_path / "ours")(IDS).logits, model(IDS).logits) < 1e-3


def test_a_static_scale_does_not_hide_a_nan(tmp_path):
    write_compressed(tmp_path, INPUTS["static"])
    x = torch.randn(6, 64)
    x[1, 3], x[4, 0] = torch.nan, torch.inf
    layer = load(blocks.llama(), tmp_path).model.layers[0].self_attn.q_proj
    for run in (layer, on_target("sm_90", layer, x)):
        assert run(x).isnan().all(1).tolist() == [False, True, False, False, True, False]


@pytest.mark.parametrize(
    "fields",
    [{}, {"activations": "float"}, {"weight_scale": "tensor"}, {"overrides": {"*.mlp": {"activations": "float"}}}],
)
def test_transformers_reads_what_we_write(tmp_path, fields):
    model = quantize_(blocks.llama(tied=False), Recipe(**FOR_VLLM, **fields))
    save(model, tmp_path, max_shard_size="30KB", format="compressed-tensors")
    QuantizationConfig.model_validate(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    assert error(theirs(tmp_path)(IDS).logits, model(IDS).logits) < (1e-5 if "activations" in fields else 0.01)


@pytest.mark.parametrize("fields", [slow({}), {"activations": "static"}, slow({"weight_scale": "tensor"})])
def test_smoothing_is_folded_into_what_transformers_reads(tmp_path, fields):
    original, ids = blocks.with_outliers(blocks.llama(tied=False, attention_bias=True)), torch.randint(1100, (16, 40))
    model = quantize_(copy.deepcopy(original), calibrate(original, [ids], Recipe(smooth=0.5, **FOR_VLLM, **fields)))
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=r"2 layer\(s\), such as model.layers.0.self_attn.o_proj"):
        save(model, tmp_path / "folded", format="compressed-tensors")
    read, expected = theirs(tmp_path / "folded"), original(ids).logits
    gains = [each.model.layers[0].input_layernorm.weight for each in (read, original)]
    torch.testing.assert_close(gains[0], gains[1] * model.model.layers[0].self_attn.q_proj.weight.pre_scale)
    assert error(read(ids).logits, expected) < 1.5 * error(Definition(blocks.logits(model))(ids), expected)
    assert_same_state(model, before)

    save(model, tmp_path / "ours")
    with pytest.raises(errors.CheckpointError, match="only its calibrated recipe tells"):
        save(load(original, tmp_path / "ours"), tmp_path / "again", format="compressed-tensors")


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (blocks.llama, {"skip": ["lm_head"]}, r"cannot hold rotate.*Recipe\(rotate=False\)"),
        (blocks.llama, {"rotate": False}, "Add 'lm_head' to the recipe's skip"),
        (blocks.gpt2, FOR_VLLM, "a Conv1D"),
        (blocks.llama, {"rotate": False, "skip": ["lm_head", "*.k_proj"]}, "vLLM fuses .*q_proj with .*k_proj"),
        (blocks.llama, FOR_VLLM | {"activation_scale": "tensor"}, "vLLM has no such scheme"),
        (blocks.llama, {"skip": "*"}, "No nn.Linear is quantized"),
    ],
)
def test_what_compressed_tensors_cannot_hold(tmp_path, make, fields, message):
    with pytest.raises(errors.CheckpointError, match=message):
        save(quantize_(make(), Recipe(**fields)), tmp_path, format="compressed-tensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("place", "field", "value"),
    [
        ("weights", "actorder", "group"),
        ("input_activations", "dynamic", "local"),
        ("weights", "new_idea", 1),
        (None, "new_idea", 1),
    ],
)
def test_a_field_that_we_do_not_understand_is_refused(tmp_path, place, field, value):
    save(quantize_(pair(), Recipe(rotate=False)), tmp_path, format="compressed-tensors")
    config = json.loads((path := tmp_path / "config.json").read_text())
    whole = config["quantization_config"]
    (whole["config_groups"]["group_0"][place] if place else whole)[field] = value
    path.write_text(json.dumps(config))
    with pytest.raises(errors.CheckpointError, match=f"{field}={value}"):
        load(pair(), tmp_path)


def test_a_width_that_we_cannot_read(tmp_path):
    write_compressed(tmp_path, None, num_bits=1)
    with pytest.raises(errors.CheckpointError, match="int 1-bit"):
        load(blocks.llama(), tmp_path)


def test_weight_only_int8_always_has_row_scales_for_vllm(tmp_path):
    model = quantize_(pair(), Recipe(activations="float", weight_scale="tensor", rotate=False))
    save(model, tmp_path, format="compressed-tensors")
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    assert groups["group_0"]["weights"]["strategy"] == "channel"
    assert torch.equal(load(pair(), tmp_path)[1].weight, model[1].weight)


def test_float_experts_and_their_router_are_not_claimed(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=100, num_key_value_heads=2, num_local_experts=2, **sizes)
    save(quantize_(transformers.MixtralForCausalLM(config), Recipe(**FOR_VLLM)), tmp_path, format="compressed-tensors")
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert written["config_groups"]["group_0"]["targets"] == [f"model.layers.0.self_attn.{x}_proj" for x in "qkvo"]
    patterns = [entry[3:] for entry in written["ignore"] if entry.startswith("re:")]
    for on_disk in ("block_sparse_moe.experts.1.w2", "block_sparse_moe.gate", "mlp.gate"):
        assert any(re.match(pattern, f"model.layers.0.{on_disk}") for pattern in patterns)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = blocks.trained(nn.LayerNorm(64)), nn.Linear(64, 64)

    def forward(self, x, features=False):
        return self.norm(x) if features else self.layer(self.norm(x))


def classifier():
    return transformers.LlamaForSequenceClassification(blocks.llama(num_hidden_layers=1, num_labels=32).config).eval()


@pytest.mark.parametrize(
    ("make", "x", "norm"), [(Features, torch.randn(40, 64), "norm"), (classifier, IDS, "model.norm")]
)
@pytest.mark.filterwarnings("ignore:.*quantized again")
def test_a_norm_that_an_option_returns_is_not_folded_into(tmp_path, make, x, norm):
    model = make()
    gain = model.get_submodule(norm).weight.clone()
    recipe = calibrate(model, [x], Recipe(smooth=0.5, rotate=False))
    assert any(layer and f"{norm}.weight" in layer.input.producers for layer in recipe.calibration.layers.values())
    save(quantize_(model, recipe), tmp_path, format="compressed-tensors")
    assert torch.equal(load(make(), tmp_path).get_submodule(norm).weight, gain)


def pair():
    return nn.Sequential(nn.Linear(64, 72), nn.Linear(72, 64))


def write_torchao(folder, config):
    ao.quantize_(model := pair(), config)
    tensors, metadata = flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, folder / "model.safetensors", metadata)
    return model


@pytest.mark.parametrize(
    ("kind", "activations"), [(ao.Int8DynamicActivationInt8WeightConfig, "dynamic"), (ao.Int8WeightOnlyConfig, "float")]
)
def test_reading_torchao(tmp_path, kind, activations):
    reference, x = write_torchao(tmp_path, kind(version=2, set_inductor_config=False)), torch.randn(20, 64)
    model = load(blocks.on_meta(pair), tmp_path)
    assert isinstance(model[1].weight, QuantizedTensor)
    assert model[1].weight.scheme.activations == activations
    assert torch.equal(model[1].weight, reference[1].weight.dequantize())
    assert error(model(x), reference(x)) < (0.015 if activations == "dynamic" else 1e-5)


def test_torchao_that_we_cannot_read(tmp_path):
    write_torchao(tmp_path, ao.Int8WeightOnlyConfig(version=2, granularity=ao.PerGroup(8), set_inductor_config=False))
    with pytest.raises(errors.CheckpointError, match=r"0\.weight.*not by row"):
        load(pair(), tmp_path)


def test_torchao_with_asymmetric_activations(tmp_path):
    kind = ao.Int8DynamicActivationInt8WeightConfig
    write_torchao(tmp_path, kind(act_mapping_type=ao.MappingType.ASYMMETRIC, version=2, set_inductor_config=False))
    with pytest.raises(errors.CheckpointError, match="ASYMMETRIC"):
        load(pair(), tmp_path)


def test_a_buffer_that_nothing_can_supply(tmp_path):
    def with_table():
        (model := pair()).register_buffer("table", torch.ones(3), persistent=False)
        return model

    save_file(pair().state_dict(), tmp_path / "model.safetensors")
    assert load(with_table(), tmp_path).table.tolist() == [1, 1, 1]
    with pytest.raises(errors.CheckpointError, match=r"buffer table .*init_empty_weights"):
        load(blocks.on_meta(with_table), tmp_path)


@pytest.mark.parametrize("bias", [False, True], ids=["by the config", "by the other tensors"])
def test_a_plain_bf16_module_keeps_its_dtype_in_compressed_tensors(bias, tmp_path):
    saved, blank = (nn.Sequential(nn.Linear(64, 64, bias)).bfloat16() for _ in range(2))
    save(quantize_(saved, Recipe(rotate=False)), tmp_path, format="compressed-tensors")
    if bias:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    assert_same_state(load(blank, tmp_path), saved)


def test_a_table_of_another_dtype_does_not_set_the_layers(tmp_path):
    saved, blank = (nn.Sequential(nn.Embedding(9, 64).bfloat16(), nn.Linear(64, 64, False)) for _ in range(2))
    save(quantize_(saved, Recipe(rotate=False, skip="0")), tmp_path, format="compressed-tensors")
    assert_same_state(load(blank, tmp_path), saved)


def test_16_bit_scales_tell_the_dtype_where_the_config_does_not(tmp_path):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64, False))
    save(quantize_(model, Recipe(rotate=False)), tmp_path, format="compressed-tensors")
    (path,), config = tmp_path.glob("*.safetensors"), json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    save_file({key: t.bfloat16() if "scale" in key else t.clone() for key, t in load_file(path).items()}, path)
    assert load(model, tmp_path)[1].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "pair",
    [
        ("query", "value"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("w1", "w3"),
    ],
)
def test_layers_that_vllm_fuses_must_be_treated_alike(tmp_path, pair):
    model = quantize_(nn.ModuleDict({name: nn.Linear(64, 64) for name in pair}), Recipe(rotate=False, skip=pair[1]))
    with pytest.raises(errors.CheckpointError, match="vLLM fuses {} with {}".format(*pair)):
        save(model, tmp_path, format="compressed-tensors")
