"""`make test-vllm` runs these in an environment that has vLLM. Each starts an engine, in a process of its own."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

import quantpass as qp
from quantpass.tools import hub, samples
from quantpass.tools.cli import main

pytest.importorskip("vllm")
pytestmark = pytest.mark.real_sizes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_THIS_MACHINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TINY = {"vocab_size": 1100, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 256, "initializer_range": 0.05}


class Served(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor
    imported_quantpass: bool
    log: str


def run_engine(folder, ids, tmp_path, **settings):
    torch.save(ids[0].tolist(), path := tmp_path / "exchange.pt")
    command = [sys.executable, Path(__file__).with_name("engine.py"), folder, path, json.dumps(settings)]
    environment = os.environ | ON_THIS_MACHINE | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), path


def served(*args, **settings):
    done, path = run_engine(*args, **settings)
    assert done.returncode == 0, done.stdout[-6000:]
    return Served(*torch.load(path), done.stdout)


def divergences(answer, ids, floats, ours):
    """The KL of vLLM and of our own model from the float one, over vLLM's likeliest tokens and all others as one."""

    def with_the_rest(logprobs):
        return torch.cat([logprobs.exp(), 1 - logprobs.exp().sum(1, keepdim=True)], 1).clamp_min(1e-9)

    exact, own = (
        with_the_rest(model(ids).logits[0, :-1].double().log_softmax(1).gather(1, answer.tokens))
        for model in (floats, ours)
    )
    found = [float((exact * (exact / each).log()).sum(1).mean()) for each in (with_the_rest(answer.logprobs), own)]
    print("KL in vLLM {:.5f}, and our own {:.5f}".format(*found))
    return found


def assert_as_good_as_ours(*args):
    theirs, own = divergences(*args)
    assert own / 1.3 < theirs < 1.3 * own


@functools.cache
def smol():
    return samples.token_batches(hub.load_tokenizer(SMOL), None, 1, 512)[0], hub.load_model(SMOL, torch.float32)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def convert(options):
        folder = str(tmp_path_factory.mktemp("smol"))
        assert main(["convert", SMOL, folder, *options.split()]) == 0
        return folder

    return convert


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--dtype int8", {}),
        ("--dtype fp8", {}),
        ("--dtype int4", {}),
        ("--dtype int4", {"tensor_parallel_size": 3}),  # Two ranks cannot share its nine heads.
        ("--dtype int8", {"pipeline_parallel_size": 2, "enforce_eager": False}),  # Stages need vLLM's warm-up.
    ],
    ids=str,
)
def test_our_checkpoints(options, settings, converted, tmp_path):
    (ids, floats), folder = smol(), converted(options)
    answer = served(folder, ids, tmp_path, **settings)
    assert_as_good_as_ours(answer, ids, floats, hub.load_model(folder, torch.float32))
    assert "in float" not in answer.log


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_our_compressed_tensors_files_need_no_plugin(dtype, converted, tmp_path):
    (ids, floats), folder = smol(), converted(f"--dtype {dtype} --format compressed-tensors")
    answer = served(folder, ids, tmp_path, dtype="bfloat16")
    assert_as_good_as_ours(answer, ids, floats, hub.load_model(folder, torch.bfloat16))
    assert not answer.imported_quantpass


def test_a_float_model_is_quantized_while_it_loads(tmp_path):
    ids, floats = smol()
    answer = served(SMOL, ids, tmp_path, quantization="quantpass")
    assert_as_good_as_ours(answer, ids, floats, qp.quantize_(hub.load_model(SMOL, torch.float32)))
    assert "121 weights as int8 dynamic, rotated" in answer.log


def tiny(kind, tmp_path, recipe, **settings):
    """Writes the folders float/ and stored/, and returns a prompt and both models."""
    kind(kind.config_class(**TINY | settings)).save_pretrained(tmp_path / "float")
    floats, ours = (hub.load_model(str(tmp_path / "float"), torch.float32) for _ in range(2))
    ids = torch.randint(1100, (1, 200))
    qp.quantize_(ours, qp.calibrate(ours, [ids], recipe) if recipe.smooth else recipe).save_pretrained(
        tmp_path / "stored"
    )
    return ids, floats, ours


MIXED = {"skip": ["*.0.self_attn.k_proj", "*.1.mlp"], "overrides": {"*.up_proj": {"dtype": "int4"}}}


@pytest.mark.parametrize("is_stored", [True, False])
def test_merged_layers_may_differ_on_two_ranks(is_stored, tmp_path):
    models = tiny(transformers.Qwen2ForCausalLM, tmp_path, qp.Recipe(**MIXED))
    config = {"quantization_config": {"quant_method": "quantpass", "recipe": MIXED}}
    folder, settings = ("stored", {}) if is_stored else ("float", {"hf_overrides": config})
    answer = served(tmp_path / folder, models[0], tmp_path, tensor_parallel_size=2, **settings)
    assert_as_good_as_ours(answer, *models)
    assert "model.layers.0.self_attn.qkv_proj, model.layers.1.mlp.down_proj" in answer.log


def test_smoothing_and_static_scales_on_two_ranks(tmp_path):
    models = tiny(transformers.LlamaForCausalLM, tmp_path, qp.Recipe(smooth=0.5, activations="static"))
    assert_as_good_as_ours(served(tmp_path / "stored", models[0], tmp_path, tensor_parallel_size=2), *models)


def test_transposed_weights(tmp_path):
    name, folder = "openai-community/gpt2", str(tmp_path / "gpt2")
    ids = samples.token_batches(hub.load_tokenizer(name), None, 1, 512)[0]
    assert main(["convert", name, folder]) == 0
    models = (hub.load_model(each, torch.float32) for each in (name, folder))
    assert_as_good_as_ours(served(folder, ids, tmp_path), ids, *models)


# With every expert chosen, no near tie in the router can make the two runs differ.
EXPERTS = {
    "mixtral": (transformers.MixtralForCausalLM, {"num_local_experts": 4, "num_experts_per_tok": 4}),
    "qwen": (transformers.Qwen2MoeForCausalLM, {"num_experts": 4, "num_experts_per_tok": 2}),
}
EXPERTS["qwen"][1].update(moe_intermediate_size=128, shared_expert_intermediate_size=128)


@pytest.mark.parametrize(
    ("family", "folder", "settings"),
    [
        ("mixtral", "stored", {"tensor_parallel_size": 2}),
        ("qwen", "float", {"quantization": "quantpass"}),
        ("qwen", "stored", {"enforce_eager": False}),
    ],
    ids=str,
)
def test_experts(family, folder, settings, tmp_path):
    kind, sizes = EXPERTS[family]
    models = tiny(kind, tmp_path, qp.Recipe(dtype="int4" if folder == "stored" else "int8"), **sizes)
    answer = served(tmp_path / folder, models[0], tmp_path, **settings)
    assert_as_good_as_ours(answer, *models)
    assert "w13_weight" not in answer.log
    if "enforce_eager" in settings:
        assert "qp::expert_mm<" in compiled_code(tmp_path)


def compiled_code(tmp_path):
    return "".join(path.read_text() for path in (tmp_path / "cache").rglob("*.py"))


def test_vllms_compiled_model_runs_our_kernels_and_is_cached_by_its_schemes(tmp_path):
    path, config = tmp_path / "stored" / "config.json", None
    for count, recipe in enumerate([qp.Recipe(), qp.Recipe(dtype="int4")], 1):
        models = tiny(transformers.LlamaForCausalLM, tmp_path, recipe, tie_word_embeddings=True)
        path.write_text(config := config or path.read_text())  # Only the weights tell the two apart.
        assert_as_good_as_ours(served(tmp_path / "stored", models[0], tmp_path, enforce_eager=False), *models)
        assert len(list(tmp_path.glob("cache/torch_compile_cache/torch_aot_compile/*"))) == count
        assert "qp::gemm<" in compiled_code(tmp_path)
        assert "extern_kernels.mm" not in compiled_code(tmp_path)


MERGED_NAME = {"quantization_config": {"quant_method": "quantpass", "recipe": {"skip": ["*.qkv_proj"]}}}


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        (
            {"intermediate_size": 192},
            {"tensor_parallel_size": 2},
            "96 of the 192 inputs of model.layers.0.mlp.down_proj",
        ),
        ({}, {"load_format": "dummy"}, "cannot go with --load-format dummy"),
        ({}, {"hf_overrides": MERGED_NAME}, "'*.qkv_proj' matches nothing"),
    ],
)
def test_refusals_name_their_cause(sizes, settings, message, tmp_path):
    ids, *_ = tiny(transformers.LlamaForCausalLM, tmp_path, qp.Recipe(), **sizes)
    done, _ = run_engine(tmp_path / ("float" if "hf_overrides" in settings else "stored"), ids, tmp_path, **settings)
    assert done.returncode != 0
    assert message in done.stdout
