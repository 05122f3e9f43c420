"""Pointwise functions as text, so that an op can carry one: a gate's activation, for instance.

A formula is a list of steps. Its values are numbered: first the inputs, then the result of each step.
The last value is the result. So SiLU is "sigmoid v0; mul v0 v1", and the empty formula is the identity.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SILU = "sigmoid v0; mul v0 v1"

# The steps, by the names of Inductor's scalar ops, each with the ATen op of the same meaning.
_SAME_NAME = (
    "abs add erf exp expm1 ge gt le log log1p lt maximum minimum mul neg reciprocal relu sigmoid sub tanh where"
)
STEPS = {name: getattr(torch.ops.aten, name) for name in _SAME_NAME.split()} | {"truediv": torch.ops.aten.div}


def evaluate(formula: str, inputs: Sequence[Any], apply: Callable[..., Any], constant: Callable[[float], Any]) -> Any:
    """The formula's result, with `apply(name, *operands)` for each step and `constant(number)` for each number."""
    values = list(inputs)
    for name, *operands in map(str.split, filter(None, formula.split(";"))):
        if name not in STEPS:
            raise ValueError(f"{name!r} in {formula!r} is not one of {', '.join(STEPS)}")
        values.append(apply(name, *(values[int(o[1:])] if o[0] == "v" else constant(float(o)) for o in operands)))
    return values[-1]


def on_tensors(formula: str, *inputs: Tensor) -> Tensor:
    """The definition of a formula, on fp32 tensors."""
    return evaluate(formula, inputs, lambda name, *args: STEPS[name](*args), lambda x: inputs[0].new_full((), x))
