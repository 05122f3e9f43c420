"""llama.cpp with Q8_0 weights, through llama-cpp-python's low-level calls."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.cases import CACHE_LENGTH, Job


def write_gguf(model: Any, path: Path) -> None:
    """A transformers Llama, with no tokenizer: the benchmark gives it ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, and transformers halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, [".weight"])), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare(job: Job, folder: Path, threads: int) -> Callable[[], Any]:
    import llama_cpp as api

    if not (path := folder / "q8_0.gguf").exists():
        write_gguf(job.model, path)
    api.llama_backend_init()
    settings = api.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx = max(CACHE_LENGTH, job.x.numel())
    model: Any = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    context: Any = api.llama_init_from_model(model, settings)
    ids, case, vocabulary = job.x[0].tolist(), job.case, job.model.config.vocab_size

    def step(tokens: Sequence[int]) -> np.ndarray:
        array = (api.llama_token * len(tokens))(*tokens)
        if failure := api.llama_decode(context, api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {failure}")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (vocabulary,)).copy()

    def run() -> np.ndarray:
        api.llama_memory_clear(api.llama_get_memory(context), False)  # type: ignore[arg-type]
        if case.kind != "generate":
            return np.stack([step(ids)] if case.kind == "prefill" else [step([token]) for token in ids])
        written = [int(step(ids).argmax())]
        while len(written) < (case.tokens or 0):
            written.append(int(step(written[-1:]).argmax()))
        return np.array(written)

    return run
