"""Times each kind of request to a model that `qp.compile` has warmed up once, beside the other ways to serve it."""

import argparse
import copy
import functools
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch._dynamo.utils import counters

import quantpass as qp
from benchmarks import hardware
from benchmarks.peers import ctranslate, llama_cpp
from benchmarks.peers.cases import SMOL
from quantpass.model.members import sharing_copy
from quantpass.tools import hub, samples, timing
from quantpass.tools.evaluate import TokenError

OURS, STORED, INT8_CACHE = "qp.compile", "uncompiled int8", "qp.compile, int8 cache"
_NEW, _PROMPT, _STEPS, _LONG = 32, 64, 32, 4096
_GREEDY = {"do_sample": False, "min_new_tokens": _NEW, "max_new_tokens": _NEW}
# A title, how many tokens a call writes, and each way to make the call.
Case = tuple[str, int, dict[str, Callable[[], Any]]]


class Chat:
    """SmolLM2, in each form that a case needs."""

    def __init__(self, folder: Path, text: Path | None) -> None:
        self.folder, self.floats, self.tokenizer = folder, hub.load_model(SMOL, torch.float32), hub.load_tokenizer(SMOL)
        self.ids = samples.token_batches(self.tokenizer, text, 1, _LONG + _STEPS)[0]
        self.stored = qp.quantize_(sharing_copy(self.floats))

    @functools.cache  # noqa: B019
    def compiled(self, kv_cache: str | None = None) -> Any:
        return qp.compile(copy.deepcopy(self.stored), kv_cache=kv_cache, example_inputs=self.ids[:, :8])

    def decoding(self, model: Any, cached: int, cache: Any = None) -> Callable[[], Any]:
        reader = model if cache is None else self.stored
        cache = reader(self.ids[:, :cached], past_key_values=cache, logits_to_keep=1).past_key_values
        steps = [token.clone() for token in self.ids[:, cached : cached + _STEPS].split(1, 1)]
        return lambda: [*(model(token, past_key_values=cache) for token in steps), cache.crop(-_STEPS)]

    def llama_cpp(self, cached: int, *cache_types: str) -> dict[str, Callable[[], Any]]:
        if not importlib.util.find_spec("llama_cpp"):
            return {}
        if not (path := self.folder / "q8_0.gguf").exists():
            llama_cpp.write_gguf(self.floats, path)
        ids, runs = self.ids[0].tolist(), dict[str, Callable[[], Any]]()
        for kind in cache_types:
            step, keep = llama_cpp.opened(
                path, torch.get_num_threads(), cached + 64, self.floats.config.vocab_size, kind
            )
            for start in range(0, cached, 512):
                step(ids[start : min(cached, start + 512)])
            runs[f"llama.cpp Q8_0, {kind} cache"] = functools.partial(
                lambda step, keep: [*(step([token]) for token in ids[cached : cached + _STEPS]), keep(cached)],
                step,
                keep,
            )
        return runs


def _in_bf16(floats: Any) -> dict[str, Any]:
    return {"bf16": copy.deepcopy(floats).bfloat16()} if hardware.HAS_BF16 else {}


def decode(chat: Chat) -> Iterator[Case]:
    whole, prompt = copy.deepcopy(chat.stored), chat.ids[:, :_PROMPT]
    whole.forward = torch.compile(whole.forward, backend=qp.int8_backend, dynamic=False)
    static = transformers.StaticCache(whole.config, 256)
    runs = {OURS: chat.decoding(chat.compiled(), _PROMPT), "the backend": chat.decoding(whole, _PROMPT, static)}
    yield f"decode at {_PROMPT} tokens", _STEPS, runs | chat.llama_cpp(_PROMPT, "F16")
    request = {"do_sample": False, "min_new_tokens": 128, "max_new_tokens": 128}
    runs = {OURS: functools.partial(chat.compiled().generate, prompt, **request)}
    runs["the backend"] = functools.partial(whole.generate, prompt, cache_implementation="static", **request)
    yield f"generate 128 after {_PROMPT}", 128, runs


def context(chat: Chat) -> Iterator[Case]:
    runs = {INT8_CACHE: chat.decoding(chat.compiled("int8"), _LONG), OURS: chat.decoding(chat.compiled(), _LONG)}
    runs[f"itself at {_PROMPT} tokens"] = chat.decoding(chat.compiled("int8"), _PROMPT)
    yield f"decode at {_LONG:,} tokens", _STEPS, runs | chat.llama_cpp(_LONG, "F16", "Q8_0")


def requests(chat: Chat) -> Iterator[Case]:
    def both(request: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
        models = {OURS: chat.compiled(), STORED: chat.stored} | _in_bf16(chat.floats)
        return {label: functools.partial(request, model) for label, model in models.items()}

    prompts = chat.ids[0, : 8 * 16].view(8, 16)
    mask = (torch.arange(16) >= torch.arange(8)[:, None]).long()
    one = functools.partial(chat.compiled().generate, prompts[:1], attention_mask=mask[:1], **_GREEDY)
    batch = both(lambda model: model.generate(prompts, attention_mask=mask, pad_token_id=0, **_GREEDY))
    yield "a padded batch of 8", 8 * _NEW, batch | {"eight prompts, one at a time": lambda: [one() for _ in range(8)]}
    yield "4 beams", _NEW, both(lambda model: model.generate(prompts[:1], num_beams=4, **_GREEDY))
    yield (
        "a static cache",
        _NEW,
        both(lambda model: model.generate(prompts[:1], cache_implementation="static", **_GREEDY)),
    )

    def third_turn(model: Any, caches: dict[Any, Any] = {}) -> None:  # noqa: B006
        cache = caches[model] = caches.get(model) or model(chat.ids[:, :200], logits_to_keep=1).past_key_values
        model.generate(chat.ids[:, :224], past_key_values=cache, **_GREEDY)
        cache.crop(200 - cache.get_seq_length())

    yield "a turn of 24 tokens after 200", _NEW, both(third_turn)
    settings = transformers.GenerationConfig(max_new_tokens=_NEW, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    texts = [row[start:].tolist() for start, row in enumerate(prompts)]
    yield (
        "generate_batch of 8",
        8 * _NEW,
        both(lambda model: model.generate_batch(texts, settings, paging, progress_bar=False)),
    )

    passage = chat.ids[:, :96]
    copying = functools.partial(
        chat.compiled().generate, torch.cat([passage, passage, passage[:, :8]], 1), do_sample=False, max_new_tokens=80
    )
    yield (
        "copying a passage",
        80,
        {"prompt lookup": functools.partial(copying, prompt_lookup_num_tokens=10), OURS: copying},
    )


def encoder_decoders(chat: Chat) -> Iterator[Case]:
    for name in ("google/flan-t5-base", "openai/whisper-base"):
        floats = hub.load_model(name, torch.float32)
        if floats.main_input_name == "input_ids":
            x, more = samples.token_batches(hub.load_tokenizer(name), None, 1, _PROMPT)[0], {}
        else:
            x, more = torch.randn(1, 80, 3000), {"language": "en", "force_unique_generate_call": True}
        stored = qp.quantize_(sharing_copy(floats))
        models = {OURS: qp.compile(copy.deepcopy(stored), example_inputs=x), STORED: stored, "fp32": floats}
        models |= _in_bf16(floats)
        runs = {
            label: functools.partial(
                model.generate, x.to(model.dtype) if x.is_floating_point() else x, **_GREEDY, **more
            )
            for label, model in models.items()
        }
        peer = ctranslate.prepare(name, x, _NEW, chat.folder) if importlib.util.find_spec("ctranslate2") else {}
        yield name.partition("/")[2], _NEW, runs | peer


def cache_error(chat: Chat) -> str:
    ids, lines = chat.ids[:, :2048], []
    expected = chat.floats(ids).logits
    for name, model in ((OURS, chat.compiled()), (INT8_CACHE, chat.compiled("int8"))):
        output, error = model(ids), TokenError()
        error.add(ids, expected, output.logits)
        layers = [getattr(layer, "rows", layer) for layer in output.past_key_values.layers]
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
        lines.append(
            f"{name}, on 2,048 tokens: KL {error.means()['kl']:.4f} from fp32, and a cache of {size / 1e6:.1f} MB"
        )
    return "\n".join(lines)


GROUPS = {each.__name__: each for each in (decode, context, requests, encoder_decoders)}


@torch.no_grad()
def measure(chat: Chat, options: argparse.Namespace) -> Iterator[list[Any]]:
    for title, tokens, runs in (case for group in options.only for case in GROUPS[group](chat)):
        graphs = counters["stats"]["unique_graphs"]
        next(iter(runs.values()))()
        built = counters["stats"]["unique_graphs"] - graphs
        times = timing.interleaved(runs, options.rounds, lambda: time.sleep(0.05))  # The last one's threads still spin.
        for place, (name, own) in enumerate(times.items()):
            seconds, ratio = statistics.median(own), timing.speedup(own, next(iter(times.values())))
            yield [
                title,
                name,
                f"{1e3 * seconds:.0f} ms",
                f"{tokens / seconds:.0f}",
                f"{ratio:.2f}x",
                "" if place else built,
            ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--text", type=Path, metavar="FILE", help="a long text, in place of the built-in one repeated")
    options, headers = (
        parser.parse_args(),
        ["case", "", "time", "tokens a second", "over the first's time", "graphs built"],
    )
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        chat = Chat(Path(folder), options.text)
        print(tabulate(list(measure(chat, options)), headers, "github"))
        print(cache_error(chat) if "context" in options.only else "")


if __name__ == "__main__":
    main()
