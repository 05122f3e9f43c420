"""Marks the cases of a grid that only `make test-all` runs. Each grid keeps a case in `make test`."""

import pytest


def slow(*values, unless=False, id=None):
    return pytest.param(*values, id=id, marks=() if unless else pytest.mark.slow)


# For a test that is mostly not about kernels. It takes a parameter called `way`.
WAYS = [pytest.param("definition", marks=pytest.mark.by_definition), slow("kernels")]


def crossed(rows, columns):
    """Each row with each column. The quick cases pair them in turn, so that every row and column has one."""
    rows = list(rows)
    quick = {(turn % len(rows), turn % len(columns)) for turn in range(max(len(rows), len(columns)))}
    return [
        slow(row, column, unless=(i, j) in quick, id=f"{_name(row)}-{_name(column)}")
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]


def _name(value):
    return getattr(value, "__name__", str(value)).removeprefix("torch.")
