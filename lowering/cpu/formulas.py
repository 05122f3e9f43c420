"""Writes the formulas of core/formulas.py as C++, with the steps in kernels/formulas.h."""

import math

from quantpass.core import formulas


def as_lambda(formula: str, inputs: int = 1, is_coarse: bool = False) -> str:
    """A function of `inputs` vectors or batches. With `is_coarse`, its result is about to be rounded to int8."""
    names, lines = [f"v{i}" for i in range(inputs)], list[str]()

    def step(name: str, *operands: str) -> str:
        function = "coarse_erf" if is_coarse and name == "erf" else f"each<qp::step::{name}>"
        lines.append(f"const auto v{inputs + len(lines)} = qp::{function}({', '.join(operands)}); ")
        return f"v{inputs + len(lines) - 1}"

    result = formulas.evaluate(formula, names, step, _constant)
    return f"[]({', '.join(f'const auto& {name}' for name in names)}) QP_LAMBDA {{ {''.join(lines)}return {result}; }}"


def _constant(number: float) -> str:
    text = repr(number) if math.isfinite(number) else repr(number).replace("inf", "INFINITY").upper()
    return f"qp::splat(float({text}))"
