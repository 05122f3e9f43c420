"""What each of the zoo's processes does."""

import json
import sys
import traceback
from typing import Any

import torch

from benchmarks.zoo import pretrained, untrained
from benchmarks.zoo.trial import measure

MODELS = pretrained.MODELS | untrained.MODELS
_LEAST_SQNR, _MOST_SQNR = 10, 90  # A wrong result is near 0 dB, and one that was never quantized above 100.


def run(name: str, rounds: int) -> dict[str, Any] | str:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        result = measure(MODELS[name](), rounds)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    print(name, json.dumps(result), file=sys.stderr, flush=True)
    return result if _LEAST_SQNR < result["sqnr"] < _MOST_SQNR else f"its output is at {result['sqnr']:.1f} dB"
