"""Runs one case in this process, and prints its figures as JSON. Each clock starts after the imports."""

import contextlib
import copy
import functools
import json
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch._dynamo.utils import counters
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, pipeline  # noqa: F401

import quantpass as qp
from quantpass.tools import cli, timing

EMBEDDER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
_WORDS = ["rain", "falls", "on", "the", "distant", "hills", "while", "a", "dog", "sleeps"]
Figures = dict[str, float]


def _texts(count: int, words: Callable[[], int]) -> list[str]:
    return [" ".join(random.choices(_WORDS, k=words())) for _ in range(count)]


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _compile_whole(embedder: Any, **settings: Any) -> Any:
    embedder[0].auto_model.forward = torch.compile(embedder[0].auto_model.forward, **settings)
    return embedder


def embeddings(backend: str) -> Figures:
    """50 requests of mixed batch and length. The wait is all that they take beyond a second round of them."""
    model = SentenceTransformer(EMBEDDER, device="cpu")
    requests = [_texts(random.choice([1, 1, 2, 5, 16]), lambda: random.randint(1, 90)) for _ in range(50)]
    if backend == "in-place":
        warm_up = timing.seconds(lambda: qp.compile(model, example_inputs=[QUESTION]))
    else:
        warm_up = timing.seconds(lambda: _compile_whole(model, backend=backend))
    before = _graphs()
    first, second = (timing.seconds(lambda: list(map(model.encode, requests))) for _ in range(2))
    return {"warm-up": warm_up, "wait": warm_up + first - second, "later graphs": _graphs() - before}


def speed(_: str) -> Figures:
    """The time of `encode`, over that of the whole model compiled for just that shape."""
    model, figures = SentenceTransformer(EMBEDDER, device="cpu"), {}
    fixed = _compile_whole(copy.deepcopy(model), backend="quantpass", dynamic=False)
    qp.compile(model, example_inputs=[QUESTION])
    for batch, words in [(1, 14), (1, 126), (8, 62), (32, 62)]:
        texts = _texts(batch, functools.partial(int, words))
        times = timing.interleaved(
            {name: functools.partial(each.encode, texts) for name, each in [("ours", model), ("fixed", fixed)]}, 40
        )
        figures[f"{batch} x {words + 2}"] = timing.speedup(times["ours"], times["fixed"])
    return figures


def uncompiled(folder: str) -> Figures:
    """Opens a converted folder with `pipeline`, and asks one question."""
    request = [{"role": "user", "content": QUESTION}]
    return {"seconds": timing.seconds(lambda: pipeline("text-generation", folder)(request, do_sample=False))}


def command(folder: str) -> Figures:
    return {"seconds": timing.seconds(lambda: cli.main(["generate", folder, QUESTION, "--max-tokens", "1"]))}


def chat(backend: str) -> Figures:
    """Turns that grow to about 1,500 tokens. The whole model compiles too slowly for more than the first."""
    tokenizer, model = AutoTokenizer.from_pretrained(CHAT), AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")
    settings: dict[str, Any] = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}
    if backend == "in-place":
        qp.compile(model)
    else:
        model.forward, settings["cache_implementation"] = torch.compile(model.forward, backend=backend), "static"
    messages, turns, graphs, tokens = [], [], [], 0
    for text in _texts(10 if backend == "in-place" else 1, lambda: 108):
        messages.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        answers: list[Any] = []
        turns.append(timing.seconds(lambda: answers.append(model.generate(**inputs, **settings)[0])))  # noqa: B023
        messages.append({"role": "assistant", "content": tokenizer.decode(answers[0][-32:])})
        tokens = len(answers[0])
        graphs.append(_graphs())
    return {
        "first answer": turns[0],
        "last answer": turns[-1],
        "tokens": tokens,
        "later graphs": graphs[-1] - graphs[0],
    }


def images(_: str) -> Figures:
    model = AutoModel.from_pretrained("microsoft/resnet-50")
    first = timing.seconds(lambda: qp.compile(model)(torch.randn(1, 3, 224, 224)))
    before = _graphs()
    other = timing.seconds(lambda: model(torch.randn(3, 3, 160, 192)))
    return {"first answer": first, "another size": other, "later graphs": _graphs() - before}


def stored(_: str) -> Figures:
    """The time of a stored BERT at 4 x 128, over its time under our backend."""
    model = qp.quantize_(AutoModel.from_pretrained("google-bert/bert-base-uncased"))
    ways = {
        "ours": torch.compile(model, backend="quantpass"),
        "plain torch.compile": torch.compile(model),
        "uncompiled": model,
    }
    ids = torch.randint(1000, 9000, (4, 128))
    times = timing.interleaved({name: functools.partial(way, ids) for name, way in ways.items()}, 12)
    return {name: timing.speedup(times[name], times["ours"]) for name in list(ways)[1:]}


if __name__ == "__main__":
    random.seed(0)
    cases = {case.__name__: case for case in (embeddings, speed, uncompiled, command, chat, images, stored)}
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        found = cases[sys.argv[1]](sys.argv[2])
    print(json.dumps(found))
