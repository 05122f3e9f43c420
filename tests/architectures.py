"""Takes every language and vision architecture of transformers, built tiny, through each way to load and save.

`make sweep-architectures` runs it. Our ops run as plain PyTorch, since names and shapes are what is at stake.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import multiprocessing
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from harness import error, without_kernels
from transformers.models.auto import modeling_auto

import quantpass as qp
from quantpass.integrations.transformers import QuantpassConfig

KINDS = {
    "causal LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "vision and language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
SIZES = {
    64: "hidden_size d_model n_embd embedding_size emb_dim moe_intermediate_size shared_expert_intermediate_size "
    "word_embed_proj_dim projection_dim q_lora_rank kv_lora_rank out_hidden_size",
    128: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size d_inner",
    32: "head_dim d_kv d_head",
    2: "num_hidden_layers encoder_layers decoder_layers num_layers depth num_attention_heads num_key_value_heads "
    "num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    4: "num_local_experts num_experts n_routed_experts",
    1: "n_group topk_group first_k_dense_replace",
    300: "vocab_size vocab_size_per_layer_input",
}
MOST_PARAMETERS, SECONDS = 60e6, 90
UNBUILDABLE = "transformers cannot build, run and reload it tiny"


def shrunk(settings):
    """A config's dict, with small sizes."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    result, depth = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = shrunk(value)
        elif type(value) is int and name in sizes:
            value = min(value, sizes[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = value if value < 300 else 290
        elif isinstance(value, list) and len(value) == depth:  # one entry for each layer
            value = [value[0], value[-1]]
        result[name] = value
    if result.get("qk_rope_head_dim") and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def tiny(model_type, class_name):
    kind, default = getattr(transformers, class_name), transformers.AutoConfig.for_model(model_type)
    default = default if isinstance(default, kind.config_class) else kind.config_class()
    config = type(default).from_dict(shrunk(default.to_dict()))
    with torch.device("meta"):
        if kind(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    return kind(config).eval()


def inputs_for(model):
    if model.main_input_name != "pixel_values":
        return {"input_ids": torch.arange(5, 13)[None]}
    config = getattr(model.config, "vision_config", model.config)
    side = getattr(config, "image_size", 64)
    return {"pixel_values": torch.randn(1, 3, *(side if isinstance(side, list | tuple) else (side, side)))}


def output(model, inputs):
    for weight in model.parameters():  # A float product's last bit depends on the address in a mapped file.
        if not isinstance(weight, qp.QuantizedTensor):
            weight.data = weight.data.clone()
    torch.manual_seed(0)
    return model(**inputs)[0]


def check(model, inputs, folder):
    """`folder` holds the float model."""
    kind, expected = type(model), output(model, inputs)
    with torch.device("meta"):
        blank = kind(model.config)
    try:
        loaded = qp.load(blank, folder / "float")
    except qp.errors.CheckpointError as refusal:  # The documented way for a model that computes tensors itself.
        if "init_empty_weights" not in str(refusal):
            raise
        loaded = qp.load(kind(model.config), folder / "float")
    assert torch.equal(output(loaded.eval(), inputs), expected), "load gives other outputs"

    quantized = kind.from_pretrained(folder / "float", quantization_config=QuantpassConfig())
    actual = output(quantized, inputs)
    has_vanished = expected.abs().max() < torch.finfo(expected.dtype).tiny  # as in some deep, untrained nets
    assert has_vanished or error(actual, expected) < 0.3, "the quantized outputs are far from the float ones"
    quantized.save_pretrained(folder / "theirs")
    qp.save(quantized, folder / "ours")
    for name in ("theirs", "ours"):
        assert torch.equal(output(kind.from_pretrained(folder / name), inputs), actual), f"{name} reloads wrongly"
    assert torch.equal(output(qp.load(kind(model.config), folder / "ours").eval(), inputs), actual), "load differs"


@torch.no_grad()
def outcome(case):
    """A verdict, and its detail."""
    signal.alarm(SECONDS)
    with tempfile.TemporaryDirectory() as scratch, without_kernels(), contextlib.redirect_stdout(None):
        try:
            inputs = inputs_for(model := tiny(*case))
            model.save_pretrained(Path(scratch, "float"))
            again = type(model).from_pretrained(Path(scratch, "float"))
            assert torch.equal(output(again, inputs), output(model, inputs))
        except Exception as failure:
            return UNBUILDABLE, repr(failure)[:100]
        try:
            check(again, inputs, Path(scratch))
        except qp.errors.QuantpassError as refusal:
            return "refused with a clear error", str(refusal)
        except Exception as failure:
            return "FAILED", repr(failure)[:300]
    return "passed", ""


def prepare_worker():
    def too_slow(*args):
        raise TimeoutError

    signal.signal(signal.SIGALRM, too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (10 << 30, 10 << 30))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all)")
    wanted = parser.parse_args().types
    cases = [
        (kind, model_type, names if isinstance(names, str) else names[0])
        for kind, mapping in KINDS.items()
        for model_type, names in mapping.items()
        if model_type in wanted or not wanted
    ]
    counts = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context, initializer=prepare_worker) as pool:
        for case, (verdict, detail) in zip(cases, pool.map(outcome, [case[1:] for case in cases]), strict=True):
            counts[case[0], verdict] += 1
            if verdict != "passed":
                print(*case[1:], verdict, detail, sep=": ", flush=True)
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind}: {count} {verdict}")
    totals = collections.Counter(verdict for _, verdict in counts.elements() if verdict != UNBUILDABLE)
    sys.exit(bool(totals["FAILED"]) or totals["passed"] < 0.95 * totals.total())


if __name__ == "__main__":
    main()
