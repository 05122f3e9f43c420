"""What AOTAutograd's cache keeps for a graph, so that a second process skips tracing, the passes and Inductor."""

import copy
from collections.abc import Sequence
from typing import Any

from torch._inductor.codecache import FxGraphCache
from torch._inductor.output_code import OutputCode

from quantpass.compiler.weight_program import RUNS, Run, WeightProgram
from quantpass.core import compat
from quantpass.graph.steps import Step


class CachedProgram(OutputCode):
    """Inductor's result, with the steps of the weight program. It holds no weights and no codes."""

    def __init__(self, steps: Sequence[Step], main: Any, handles: Sequence[int], written: Sequence[int]) -> None:
        self.steps, self.main, self.written = steps, main, written
        self._boxed_call = True  # It takes one list. torch's wrappers copy this only from the instance.
        self.program: Any = WeightProgram(steps, main, handles)

    def __call__(self, inputs: Any) -> Any:
        if (runs := RUNS.get()) is None or self.program.handles:
            return self.program(inputs)
        runs.append(Run(self.program, list(inputs), outputs := self.program(inputs), self.written))
        self.program.main = compat.without_bookkeeping(self.main)
        return outputs

    def prepare_for_serialization(self) -> None:
        """torch calls this on a shallow copy."""
        self.program, self.main = None, copy.copy(self.main)
        self.main.prepare_for_serialization()

    def post_compile(self, example_inputs: Any, constants: Any, settings: Any) -> None:
        """torch calls this on what it has read from the cache."""
        self.main, _ = FxGraphCache.cache_hit_post_compile(self.main, {}, constants)
        self.main.post_compile(example_inputs, constants, settings)
        self.program = WeightProgram(self.steps, self.main)
