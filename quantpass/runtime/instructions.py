"""Turns formulas into instructions, for kernels that serve every formula. Each is one pass over a few vectors."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from quantpass.core import formulas

# Common activations take one pass.
_WHOLE = {
    formulas.SILU: "silu",
    "neg v0; exp v1; add 1.0 v2; truediv v0 v3": "silu",
    "add 3.0 v0; maximum v1 0.0; minimum v2 6.0; mul v0 v3; truediv v4 6.0": "hardswish",
}
_NAMES = [*sorted(formulas.STEPS), "hardswish", "silu"]  # as in kernels/image_output.h


class Instructions(NamedTuple):
    constants: list[list[int]]
    steps: list[list[int]]
    registers: int
    result: int


def float_bits(number: float) -> int:
    return struct.unpack("I", struct.pack("f", torch.tensor(number, dtype=torch.float32, device="cpu")))[0]


@functools.lru_cache(maxsize=1024)
def instructions_for(parts: Sequence[tuple[str, int]]) -> Instructions:
    """Each formula takes the last one's result, at first register 0, and the next so many registers."""
    steps, result = _steps(parts)
    inputs = 1 + sum(count for _, count in parts)
    constants = list(
        dict.fromkeys(each for _, *operands in steps.values() for each in operands if isinstance(each, str))
    )
    places: dict[Any, int] = {each: place for place, each in enumerate([*range(inputs), *constants])}
    last_read: dict[Any, float] = {each: number for number, (_, *operands) in steps.items() for each in operands}
    last_read |= dict.fromkeys([result, *constants], math.inf)
    written = []
    for number, (name, *operands) in steps.items():
        # A register serves again after its last reader, so that few of them crowd L1.
        taken = {place for each, place in places.items() if last_read.get(each, 0) > number}
        places[number] = min(set(range(len(taken) + 1)) - taken)
        written.append([_NAMES.index(name), *map(places.__getitem__, (number, *operands)), *[0] * (3 - len(operands))])
    filling = [[-1, places[each], float_bits(float(each)), 0, 0] for each in constants]
    return Instructions(filling, written, 1 + max(places.values()), places[result])


def _steps(parts: Sequence[tuple[str, int]]) -> tuple[dict[int, tuple[Any, ...]], int]:
    """The steps that the result needs, by their numbers, and the result's. A constant is its text."""
    inputs, numbers = 1 + sum(count for _, count in parts), dict[tuple[Any, ...], int]()

    def key(name: str, *operands: Any) -> tuple[Any, ...]:
        return name, *(sorted(operands, key=repr) if name in ("add", "mul") else operands)

    result, first = 0, 1
    for formula, count in parts:
        given = [result, *range(first, first := first + count)]
        computed = formulas.evaluate(
            formula, given, lambda *s: numbers.setdefault(key(*s), inputs + len(numbers)), repr
        )
        result = computed if formula else result
    steps = {number: step for step, number in numbers.items()}
    for formula, name in _WHOLE.items():
        for start in range(inputs + len(numbers)):
            if (end := formulas.evaluate(formula, [start], lambda *step: numbers.get(key(*step)), repr)) is not None:
                steps[end] = name, start
    needed = {result}
    for number in reversed(steps):
        needed.update(steps[number][1:] if number in needed else ())
    return {number: step for number, step in steps.items() if number in needed}, result
