"""What is timed. A job is a float model with its inputs, and the function that a round calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.peers.networks import network
from quantpass.tools import hub, samples
from quantpass.tools.models import load_workload
from quantpass.tools.workload import Request

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_NETWORKS = {
    "MobileNetV3": "mobilenetv3_large_100",
    "EfficientNet": "efficientnet_b0",
    "ConvNeXt": "convnext_tiny",
}
CACHE_LENGTH, PROMPT = 256, 64
PRETRAINED, CONVOLVING = ("encode", "classify"), ("classify", "convolve")
ONE_CALL = (*PRETRAINED, "convolve")


class Case(NamedTuple):
    model: str
    kind: str  # encode, classify, convolve, prefill, decode or generate
    batch: int
    tokens: int | None
    is_padded: bool = False  # Its texts then have from half of `tokens` to all.


CASES = {
    "BERT 4 x 128": Case("google-bert/bert-base-uncased", "encode", 4, 128),
    "BERT 1 x 32": Case("google-bert/bert-base-uncased", "encode", 1, 32),
    "MiniLM 32 x 64": Case("sentence-transformers/all-MiniLM-L6-v2", "encode", 32, 64),
    "MiniLM padded": Case("sentence-transformers/all-MiniLM-L6-v2", "encode", 32, 64, is_padded=True),
    "BERT padded": Case("google-bert/bert-base-uncased", "encode", 4, 128, is_padded=True),
    "ViT batch 8": Case("google/vit-base-patch16-224", "encode", 8, None),
    "ViT batch 32": Case("google/vit-base-patch16-224", "encode", 32, None),
    **{
        f"ResNet-{depth} batch {batch}": Case(name, "classify", batch, None)
        for depth, name in ((50, "microsoft/resnet-50"), (18, "microsoft/resnet-18"))
        for batch in (1, 16)
    },
    **{
        f"{title} batch {batch}": Case(name, "convolve", batch, None)
        for title, name in _SMALL_NETWORKS.items()
        for batch in (1, 16)
    },
    "UNet step": Case("unet", "convolve", 1, None),
    "VAE decoder": Case("decoder", "convolve", 1, None),
    "Conv1d": Case("conv1d", "convolve", 1, None),
    "SmolLM2 prefill 512": Case(SMOL, "prefill", 1, 512),
    "SmolLM2 prefill 4096": Case(SMOL, "prefill", 1, 4096),
    "SmolLM2 decode 64": Case(SMOL, "decode", 1, 64),
    "SmolLM2 generate 128": Case(SMOL, "generate", 1, 128),
}


class Encoder(nn.Module):
    def __init__(self, inner: nn.Module, is_padded: bool) -> None:
        super().__init__()
        self.inner, self.is_padded = inner, is_padded

    def forward(self, x: Tensor) -> Tensor:
        output = self.inner(x, attention_mask=x != 0) if self.is_padded else self.inner(x)
        return output.logits if "logits" in output else output.last_hidden_state


@dataclasses.dataclass
class Job:
    case: Case
    model: Any
    x: Tensor

    @classmethod
    def of(cls, case: Case) -> "Job":
        if case.kind == "convolve":
            return cls(case, *network(case.model, case.batch))
        if case.kind in PRETRAINED:
            workload = load_workload(
                Request(case.model, case.batch, case.tokens, head=case.kind == "classify")
            ).unmasked()
            x = workload.batches[0].kwargs[workload.model.main_input_name]  # type: ignore[index]
            if case.is_padded:
                x = x * (torch.arange(x.shape[1]) < torch.linspace(1, 0.5, len(x))[:, None] * x.shape[1])
            return cls(case, Encoder(workload.model, case.is_padded).eval(), x)
        tokens = PROMPT if case.kind == "generate" else case.tokens or 0
        ids = samples.token_batches(hub.load_tokenizer(case.model), None, 1, tokens)[0]
        return cls(case, hub.load_model(case.model, torch.float32), ids)

    def under(self, compiler: Callable[[Any], Any], is_static: bool = True) -> Callable[[], Tensor]:
        """Prefill gives the last logits, decode those of each step from an empty cache, and generate its tokens."""
        import transformers

        model, x, count = self.model, self.x, self.case.tokens
        if self.case.kind == "generate":
            model.forward, model.generation_config.eos_token_id = compiler(model.forward), None
            limits = {"max_new_tokens": count, "cache_implementation": "static" if is_static else None}
            return lambda: model.generate(x, attention_mask=torch.ones_like(x), do_sample=False, **limits)[0, PROMPT:]
        run = compiler(model)
        if self.case.kind in ONE_CALL:
            return lambda: run(x)
        if self.case.kind == "prefill":
            return lambda: run(x, logits_to_keep=1).logits[0]
        cache, steps = transformers.StaticCache(model.config, CACHE_LENGTH), [ids.clone() for ids in x.split(1, 1)]
        config = model.config
        cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, torch.device("cpu"))

        def decode() -> Tensor:
            cache.reset()
            own = cache if is_static else transformers.DynamicCache(config=config)
            return torch.cat([run(ids, past_key_values=own).logits[0] for ids in steps])

        return decode
