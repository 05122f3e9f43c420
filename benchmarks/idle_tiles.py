"""Builds kernels that leave out the work that AMX would do. What remains is the same on any processor."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from quantpass.core import cpp

_INNER_LOOP = "group < line + 16"  # of the vector instruction sets


@contextlib.contextmanager
def without_multiplies() -> Iterator[None]:
    """For the graphs that are compiled meanwhile. Their results mean nothing."""
    assert _INNER_LOOP in cpp.headers(cpp.GEMM), "the kernels' inner loop has changed"
    read, idle = cpp.kernel_file, Path(__file__).with_suffix(".h").read_text()

    def kernel_file(name: str) -> str:
        return idle if name == "isa_amx.h" else read(name).replace(_INNER_LOOP, "false")

    # The graph caches know only the files' own text.
    with (
        mock.patch.object(cpp, "kernel_file", kernel_file),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
