"""The whole job, on a pretrained model."""

import pytest
import torch
import transformers
from blocks import Layers
from grids import slow
from harness import error, on_target

from quantpass import int8_backend
from quantpass.core.report import decibels

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.real_sizes
@pytest.mark.parametrize(
    ("target", "depth"),
    [
        ("sm_90", 2),
        slow("sm_90", 6),
        pytest.param("cuda", 2, marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("cuda", 6, marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_a_gpu_is_as_accurate_as_the_cpu(target, depth):
    try:
        encoder, tokenizer = (
            kind.from_pretrained(NAME) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
        )
    except OSError:
        pytest.skip(f"cannot download {NAME}")
    del encoder.encoder.layer[depth:]
    text = "The committee met on Tuesday, and agreed that the old bridge should be repaired before the winter floods."
    model = Layers(lambda m, ids: m.encoder(ids).last_hidden_state, encoder=encoder.eval())
    ids = tokenizer(text, return_tensors="pt").input_ids
    runs = (torch.compile(model, backend=int8_backend), on_target(target, model, ids))
    cpu, gpu = (decibels(error(run(ids), model(ids))) for run in runs)
    print(f"{cpu:.2f} dB on the CPU, {gpu:.2f} dB on {target}")
    assert 25 < cpu < 40
    assert abs(cpu - gpu) < 1
