"""llama.cpp, through llama-cpp-python's low-level calls."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.cases import CACHE_LENGTH, Job


def write_gguf(model: Any, path: Path, matrices: str = "Q8_0") -> None:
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
        kind = gguf.GGMLQuantizationType[matrices if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, [".weight"])), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(floats: Path, path: Path, kind: str) -> None:
    """With its own choice of types for the embedding and the head."""
    import llama_cpp as api

    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if failure := api.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(settings)):  # type: ignore[arg-type]
        raise RuntimeError(f"llama_model_quantize returned {failure}")


def opened(
    path: Path, threads: int, length: int, vocabulary: int, cache: str = "F16"
) -> tuple[Callable[..., np.ndarray], Callable[[int], Any]]:
    """A function that runs some more tokens and gives the last logits, and one that keeps only the first so many."""
    import llama_cpp as api

    api.llama_backend_init()
    settings = api.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx = length
    settings.type_k = settings.type_v = getattr(api, f"GGML_TYPE_{cache}")
    model: Any = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    context: Any = api.llama_init_from_model(model, settings)

    def step(tokens: Sequence[int]) -> np.ndarray:
        array = (api.llama_token * len(tokens))(*tokens)
        if failure := api.llama_decode(context, api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {failure}")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (vocabulary,)).copy()

    return step, lambda count: api.llama_memory_seq_rm(api.llama_get_memory(context), 0, count, -1)  # type: ignore[arg-type]


def prepare(job: Job, folder: Path, threads: int) -> Callable[[], Any]:
    if not (path := folder / "q8_0.gguf").exists():
        write_gguf(job.model, path)
    step, keep = opened(path, threads, max(CACHE_LENGTH, job.x.numel()), job.model.config.vocab_size)
    ids, case = job.x[0].tolist(), job.case

    def run() -> np.ndarray:
        keep(0)
        if case.kind != "generate":
            return np.stack([step(ids)] if case.kind == "prefill" else [step([token]) for token in ids])
        written = [int(step(ids).argmax())]
        while len(written) < (case.tokens or 0):
            written.append(int(step(written[-1:]).argmax()))
        return np.array(written)

    return run
