"""The zoo's pretrained models. Their inputs are made here, so agreement is with fp32, not with labels."""

import functools
import io
import itertools
import subprocess
import wave
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.zoo.trial import Generation, Trial
from quantpass.model.members import sharing_copy
from quantpass.tools import hub, samples
from quantpass.tools.models import load_workload
from quantpass.tools.workload import Request

_SUBJECTS = ("The film", "Her second novel", "This restaurant", "The new tram line", "Our hotel", "The concert")
_VERDICTS = (
    "was a delight from start to finish.",
    "left me bored and a little angry.",
    "is fine, though nothing special.",
    "promises much and delivers half of it.",
    "was better than its reviews.",
    "is slow, costly and oddly charming.",
    "would be hard to recommend.",
    "has not changed in ten years.",
)
SENTENCES = [" ".join(parts) for parts in itertools.product(_SUBJECTS, _VERDICTS)]


def encoder(name: str, head: bool = False) -> Trial:
    workload = load_workload(Request(name, 4, head=head)).unmasked()
    batch = workload.batches[0].kwargs

    def inputs(size: int) -> dict[str, Any]:
        return {key: x[size:].clone() if isinstance(x, Tensor) else x for key, x in batch.items()}

    return Trial(workload.model, inputs)


def sentiment(name: str) -> Trial:
    tokenizer = hub.load_tokenizer(name)

    def inputs(size: int) -> dict[str, Any]:
        return dict(tokenizer(SENTENCES[8 * size :], padding=True, return_tensors="pt", return_token_type_ids=False))

    def agreement(*models: Any) -> str:
        same = torch.eq(*(model(**inputs(0)).logits.argmax(1) for model in models))
        return f"{int(same.sum())} of {len(same)} predictions"

    return Trial(hub.load_model(name, torch.float32), inputs, agreement)


class Embeddings(Trial):
    """Through sentence-transformers' own `encode`."""

    def compiled(self, backend: Any) -> Any:
        model = sharing_copy(self.model)
        inner = model[0].auto_model
        inner.forward = torch.compile(inner.forward, backend=backend)  # `encode` goes round `inner.compile()`.
        return model

    def output(self, model: Any, size: int) -> Tensor:
        return model.encode(SENTENCES[8 * size :], batch_size=64, convert_to_tensor=True)

    def traced_inputs(self) -> dict[str, Any]:
        return {"input": self.model.preprocess(SENTENCES)}

    def neighbours(self, *models: Any) -> str:
        vectors = [self.output(model, 0) for model in models]
        same = torch.eq(*((rows @ rows.t()).fill_diagonal_(-1).argmax(1) for rows in vectors))
        return f"{int(same.sum())} of {len(same)} nearest neighbours"


def embeddings(name: str) -> Trial:
    from sentence_transformers import SentenceTransformer

    trial = Embeddings(SentenceTransformer(name, device="cpu").eval(), lambda size: {})
    trial.agreement = trial.neighbours
    return trial


def text_to_text(name: str, prefix: str, joined: int) -> Trial:
    tokenizer = hub.load_tokenizer(name)
    sentences = samples.built_in_text().split(". ") if joined > 1 else SENTENCES[::3]

    def inputs(size: int) -> dict[str, Any]:
        texts = [prefix + ". ".join(sentences[i : i + joined]) for i in range(4 * size, 4 * size + 4)]
        return dict(
            tokenizer(texts, padding="max_length", truncation=True, max_length=32 * joined, return_tensors="pt")
        )

    return Generation(hub.load_model(name, torch.float32), inputs)


def spoken(text: str) -> Any:
    """espeak-ng reads it aloud."""
    with wave.open(io.BytesIO(subprocess.run(["espeak-ng", "--stdout", text], capture_output=True).stdout)) as file:
        sound = torch.frombuffer(bytearray(file.readframes(1 << 20)), dtype=torch.int16) / 32768
        return F.interpolate(sound[None, None], scale_factor=16000 / file.getframerate(), mode="linear")[0, 0].numpy()


def speech(name: str) -> Trial:
    import transformers

    extractor, model = transformers.AutoFeatureExtractor.from_pretrained(name), hub.load_model(name, torch.float32)
    padding = {} if model.can_generate() else {"padding": "max_length", "max_length": 48_000, "truncation": True}

    @functools.cache
    def inputs(size: int) -> dict[str, Any]:
        sounds = [spoken(text) for text in SENTENCES[size::13]]
        return dict(extractor(sounds, sampling_rate=16000, return_tensors="pt", **padding))

    def agreement(*models: Any) -> str:
        texts = [[row for size in range(3) for row in each(**inputs(size)).logits.argmax(2)] for each in models]
        letters = [[[token for token in row.unique_consecutive().tolist() if token] for row in rows] for rows in texts]
        return f"{sum(a == b for a, b in zip(*letters, strict=True))} of {len(letters[0])} texts"

    if not model.can_generate():
        return Trial(model, inputs, agreement)
    model.generation_config.language = "en"
    return Generation(model, inputs)


def detection(name: str) -> Trial:
    def inputs(size: int) -> dict[str, Any]:
        picture = samples.read_pictures([], 3)[size]
        return dict(hub.load_image_processor(name)(picture, do_resize=False, return_tensors="pt"))

    def agreement(*models: Any) -> str:
        same = torch.eq(*(torch.cat([each(**inputs(size)).logits.argmax(2) for size in range(3)]) for each in models))
        return f"{int(same.sum())} of {same.numel()} classes"

    return Trial(hub.load_model(name, torch.float32), functools.cache(inputs), agreement)


_MADE_BY: list[tuple[Any, ...]] = [
    (text_to_text, "facebook/bart-large-cnn", "", 3),
    (text_to_text, "google-t5/t5-small", "translate English to German: ", 1),
    (speech, "openai/whisper-tiny"),
    (speech, "facebook/wav2vec2-base-960h"),
    (detection, "facebook/detr-resnet-50"),
    (encoder, "HuggingFaceTB/SmolLM2-135M-Instruct", True),
    (encoder, "openai-community/gpt2", True),
    (encoder, "google-bert/bert-base-uncased"),
    (encoder, "FacebookAI/roberta-base"),
    (sentiment, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    (embeddings, "sentence-transformers/all-MiniLM-L6-v2"),
    (encoder, "google/vit-base-patch16-224"),
    (encoder, "facebook/dinov2-small"),
    (encoder, "microsoft/resnet-50", True),
]
MODELS: dict[str, Callable[[], Trial]] = {
    name.split("/")[1]: functools.partial(make, name, *settings) for make, name, *settings in _MADE_BY
}
