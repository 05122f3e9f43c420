"""One model of the zoo, and what is measured on it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from quantpass import explain, int8_backend
from quantpass.core.batches import Batch, first_output
from quantpass.model.members import sharing_copy
from quantpass.tools import timing
from quantpass.tools.evaluate import sqnr


@dataclasses.dataclass
class Trial:
    model: Any
    inputs: Callable[[int], dict[str, Any]]  # keywords, in the first, second or third size
    # Takes the float model and the compiled one, and says how their task results agree.
    agreement: Callable[[Any, Any], str] | None = None

    def compiled(self, backend: Any) -> Any:
        return torch.compile(self.model, backend=backend)

    def output(self, model: Any, size: int) -> Tensor:
        return first_output(model, Batch((), self.seeded(size)))

    def traced_inputs(self) -> dict[str, Any]:
        return self.seeded(0)

    def seeded(self, size: int) -> dict[str, Any]:
        torch.manual_seed(size)
        return self.inputs(size)


class Generation(Trial):
    """An encoder and a decoder through `generate`, with a static cache. The output is the first step's logits."""

    def compiled(self, backend: Any) -> Any:
        model = sharing_copy(self.model)
        model.get_encoder().compile(backend=backend)
        model.forward = torch.compile(model.forward, backend=backend)
        return model

    def generated(self, model: Any, size: int) -> Any:
        settings = {"do_sample": False, "num_beams": 1, "max_new_tokens": 24, "min_length": 0}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(**self.seeded(size), **settings, **outputs, cache_implementation="static")

    def output(self, model: Any, size: int) -> Tensor:
        return self.generated(model, size).logits[0]

    def traced_inputs(self) -> dict[str, Any]:
        inputs = self.seeded(0)
        start = torch.zeros(len(inputs[self.model.main_input_name]), 8, dtype=torch.long)
        return inputs | {"decoder_input_ids": start, "use_cache": False}

    def same_text(self, floats: Any, ours: Any) -> str:
        texts = [
            [row for size in range(3) for row in self.generated(model, size).sequences.tolist()]
            for model in (floats, ours)
        ]
        ends = {self.model.generation_config.pad_token_id}
        same = [[t for t in a if t not in ends] == [t for t in b if t not in ends] for a, b in zip(*texts, strict=True)]
        return f"{sum(same)} of {len(same)} greedy texts"


@torch.no_grad()
def measure(trial: Trial, rounds: int) -> dict[str, Any]:
    timing.start_compiler()
    report = explain(trial.model, **trial.traced_inputs())
    models = {"plain": trial.compiled("inductor"), "ours": trial.compiled(int8_backend)}
    runs = {name: functools.partial(trial.output, model, 0) for name, model in models.items()}
    first = {name: timing.seconds(run) for name, run in runs.items()}
    times, graphs = timing.interleaved(runs, rounds), counters["stats"]["unique_graphs"]
    lowest = min(sqnr(trial.output(trial.model, size), trial.output(models["ours"], size)) for size in range(3))
    recompiles = counters["stats"]["unique_graphs"] - graphs
    judge = trial.same_text if isinstance(trial, Generation) else trial.agreement
    return {
        "coverage": report.coverage,
        "reasons": sorted({layer.reason for layer in report.layers if layer.reason}),
        "sqnr": lowest,
        "speed": timing.speedup(times["plain"], times["ours"]),
        "first_call": first,
        "recompiles": recompiles,
        "agreement": judge(trial.model, models["ours"]) if judge else "",
    }
